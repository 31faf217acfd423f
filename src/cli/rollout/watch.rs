//! Follows a rollout by reading its record. Ending the watch never stops the rollout.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::args::ProgressFormat;
use super::result::{self, Row, headline};
use crate::cli::failure::Failure;
use crate::cli::output::{DIM, Exit, paint};
use crate::observe::master::Master;
use crate::ports::Env;
use crate::protocol::rollout::{Pause, Phase, Rollout, State};

const REFRESH_INTERVAL: Duration = Duration::from_millis(500);

pub struct Watch {
    env: Env,
    format: ProgressFormat,
    table: Option<ProgressBar>,
    /// Whether the diffs are still to be shown, once every master has planned.
    pub shows_plans: bool,
    began: Instant,
    heading: String,
    rows: Vec<Row>,
}

impl Watch {
    pub fn new(env: Env, form: ProgressFormat) -> Self {
        let can_redraw = form == ProgressFormat::Auto && env.terminal.can_redraw();
        let style = ProgressStyle::with_template("{msg}")
            .unwrap_or_else(|_| ProgressStyle::default_spinner());
        let table = can_redraw.then(|| ProgressBar::new_spinner().with_style(style));
        Self {
            env,
            format: form,
            table,
            shows_plans: false,
            began: Instant::now(),
            heading: String::new(),
            rows: Vec::new(),
        }
    }

    /// Returns when the rollout ends, halts or stops after the canary, but not on `rollout pause`.
    pub async fn until_stopped(&mut self, master: &Master, id: &str) -> Result<Rollout, Failure> {
        let (mut etcd_answered, mut changes, mut shown) = (true, None, None);
        loop {
            if changes.is_none() {
                changes = async { master.state_store().await?.watch().await }.await.ok();
            }
            let Ok(cluster_state) = master.cluster_state().await else {
                if std::mem::take(&mut etcd_answered) {
                    self.note("etcd does not answer; waiting for it");
                }
                sleep(REFRESH_INTERVAL).await;
                continue;
            };
            etcd_answered = true;
            let gone = || {
                Failure::new(
                    Exit::Error,
                    format!(
                        "the record of rollout {id} is gone from etcd, or fails its seal\n\
                         See `quorate status` on each master."
                    ),
                )
            };
            let rollout = cluster_state.rollouts.get(id).ok_or_else(gone)?;
            if (rollout.phase != Phase::Review || rollout.pass > 0)
                && std::mem::take(&mut self.shows_plans)
            {
                self.show_plans(master, rollout).await;
            }
            let at_canary =
                rollout.pause == Some(Pause::Canary) && rollout.state() == State::Paused;
            let has_stopped =
                matches!(rollout.phase, Phase::Ended(_)) || rollout.needs_person() || at_canary;
            // Show the final state at once. Rate-limit the rest, so brief steps get no line.
            if has_stopped || shown.is_none_or(|at: Instant| at.elapsed() >= REFRESH_INTERVAL) {
                self.show(rollout, result::rows(rollout, &cluster_state));
                shown = Some(Instant::now());
            }
            if has_stopped {
                self.table.iter().for_each(ProgressBar::finish_and_clear);
                return Ok(rollout.clone());
            }
            let broken = match &mut changes {
                Some(changes) => timeout(REFRESH_INTERVAL, changes.changed()).await == Ok(false),
                None => true,
            };
            if broken {
                changes = None;
                sleep(REFRESH_INTERVAL).await;
            }
        }
    }

    pub fn note(&self, text: &str) {
        self.emit("note", json!({"message": text}), &format!("{text}\n"));
    }

    async fn show_plans(&self, master: &Master, rollout: &Rollout) {
        let plans = result::plans(master, rollout).await;
        self.emit(
            "plans",
            json!({"rollout": rollout.id, "plans": plans}),
            &format!("\n{}", result::format_plans(rollout, &plans)),
        );
    }

    fn show(&mut self, rollout: &Rollout, rows: Vec<Row>) {
        let (heading, seconds) = (headline(rollout), self.began.elapsed().as_secs());
        let clock = paint(DIM, format_args!("{:3}:{:02}", seconds / 60, seconds % 60));
        if let Some(table) = &self.table {
            let hint =
                paint(DIM, "Ctrl-C only stops watching; `quorate status --follow` watches again.");
            return table.set_message(format!("{heading} {clock}\n{}{hint}", result::grid(&rows)));
        }
        if heading != self.heading {
            let event =
                json!({"rollout": rollout.id, "state": rollout.state(), "pass": rollout.pass + 1});
            self.emit("rollout", event, &format!("{clock}  {heading}\n"));
        }
        for row in rows.iter().filter(|row| !self.rows.contains(row)) {
            let event = json!({
                "rollout": rollout.id,
                "node": row.node,
                "state": row.state,
                "detail": row.detail,
            });
            let detail =
                row.detail.lines().next().map(|line| format!(" ({line})")).unwrap_or_default();
            self.emit(
                "master",
                event,
                &format!("{clock}    {}: {}{detail}\n", row.node, row.state),
            );
        }
        (self.heading, self.rows) = (heading, rows);
    }

    fn emit(&self, name: &str, mut event: serde_json::Value, text: &str) {
        (event["event"], event["at"]) = (name.into(), json!(self.env.now()));
        match (self.format, &self.table) {
            (ProgressFormat::Json, _) => self.env.terminal.tell(&format!("{event}\n")),
            (_, Some(table)) => table.suspend(|| self.env.terminal.tell(text)),
            (_, None) => self.env.terminal.tell(text),
        }
    }
}
