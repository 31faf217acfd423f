//! `history`: who changed what on this master, and with what result.

mod cluster;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::failure::Failure;
use super::output::{Exit, Report, WARNING, paint, paint_diff, table, word};
use super::run_result;
use crate::journal::damage::DamagedRun;
use crate::journal::run::Run;
use crate::journal::store::Scan;
use crate::observe::master::Master;
use crate::plan::diff;
use crate::protocol::run::event::Event;
use crate::protocol::run::state::State;

pub async fn history(master: &Master, id: Option<&str>, all: bool) -> Result<Report, Failure> {
    if all {
        return cluster::history(master, id).await;
    }
    let (Scan { runs, damaged, pruned }, busy) = (master.store.scan(Some)?, master.store.is_busy());
    let running_id =
        runs.iter().rfind(|run| run.state.is_open()).filter(|_| busy).map(|run| &run.start.run);
    let alive = |run: &Run| running_id == Some(&run.start.run);
    if let Some(id) = id {
        if let Some(run) = damaged.iter().find(|run| run.id == id) {
            return Err(crate::host::Error::from(run).into());
        }
        let none = |failure: Failure| match failure.exit {
            Exit::Usage => failure,
            exit => Failure::new(
                exit,
                format!(
                    "{id} is not a run of this master, and the other masters' runs cannot be read\n{}",
                    failure.message
                ),
            ),
        };
        return match runs.iter().find(|run| run.start.run == id) {
            Some(run) => detail(run, alive(run)),
            None => cluster::history(master, Some(id)).await.map_err(none),
        };
    }
    let row = |run: &Run| {
        let (start, break_glass_note) =
            (&run.start, if run.state.unlocked { " (break-glass)" } else { "" });
        let (action, name) = (start.goal.action().into(), run.name().into());
        [
            start.run.clone(),
            start.user.clone(),
            action,
            name,
            run_result::outcome_with_step(run, alive(run)) + break_glass_note,
        ]
    };
    let mut text = match &runs.iter().map(row).collect::<Vec<_>>()[..] {
        [] if !damaged.is_empty() => String::new(),
        [] => format!("no runs on {}\n", master.settings.node),
        rows => table(["RUN", "BY", "ACTION", "CHANGE", "OUTCOME"], rows),
    };
    let pruned: u64 = pruned.outcomes.values().sum();
    if pruned > 0 {
        text += &format!("older runs that are no longer kept: {pruned}\n");
    }
    text.extend(damaged.iter().map(damaged_run_warning));
    let json = json!({
        "node": master.settings.node,
        "runs": Vec::from_iter(runs.iter().map(|run| run_result::summary(run, alive(run)))),
        "damaged": damaged_runs_json(&damaged),
        "pruned": pruned,
    });
    Ok(Report::new("History", json, text))
}

pub fn damaged_run_warning(run: &DamagedRun) -> String {
    format!("{}\n  {}\n", paint(WARNING, run), run.advice().replace('\n', "\n  "))
}

pub fn damaged_runs_json(runs: &[DamagedRun]) -> Value {
    let entry = |run: &DamagedRun| {
        let (change, reason) = (run.goal().map(|goal| goal.name()), run.damage.to_string());
        json!({"run": run.id, "change": change, "ended": run.ended, "reason": reason})
    };
    runs.iter().map(entry).collect()
}

fn detail(run: &Run, alive: bool) -> Result<Report, Failure> {
    let (start, state) = (&run.start, &run.state);
    let summary = run_result::summary(run, alive);
    let mut json = json!(summary);
    let mut text = format!(
        "run {}: {} by {} at {:.0}: {}\njournal and backups: {}\n",
        start.run,
        start.goal.title(),
        start.user,
        start.at,
        run_result::outcome_with_step(run, alive),
        run.directory.display()
    );
    if let Some(reason) = summary.break_glass {
        text += &format!("made without the lock: {reason}\n");
    } else if let Some(reason) = &start.options.reason {
        text += &format!("reason: {reason}\n");
    }
    if !summary.accepted.is_empty() {
        text += &format!("checks accepted: {}\n", crate::list(&summary.accepted));
    }
    text.extend(
        start.rollout_position.iter().map(|part| format!("part of rollout {}\n", part.rollout)),
    );
    text.extend(summary.snapshot.map(|path| format!("snapshot of etcd: {}\n", path.display())));
    let done = run.load_edits()?;
    let diffs = diff::masked(&done.files, &done.side_files, &done.permissions);
    text.extend(diffs.iter().map(|(_, diff)| format!("\n{}", paint_diff(diff))));
    json["files"] = diffs.iter().map(|(path, diff)| json!({"path": path, "diff": diff})).collect();

    let steps = steps(run);
    let row = |step: &Value| {
        let result = step["failure"]
            .as_str()
            .map_or("ok".into(), |why| why.lines().next().unwrap_or(why).to_owned());
        [
            word(&step["step"]),
            format!("{:.1}s", step["seconds"].as_f64().unwrap_or_default()),
            result,
        ]
    };
    text += &format!(
        "\n{}",
        table(["STEP", "TOOK", "RESULT"], &steps.iter().map(row).collect::<Vec<_>>())
    );
    text.extend(
        [&state.fault, &state.cleanup_fault]
            .into_iter()
            .flatten()
            .map(|fault| format!("\n{}\n", fault.message)),
    );
    text.extend(
        state
            .outcomes
            .iter()
            .map(|f| format!("\n{}: {} ({})\n", f.outcome, word(f.result), f.detail)),
    );
    json["steps"] = steps.into();
    Ok(Report::new("Run", json, text))
}

/// The steps that finished or failed, with their durations.
fn steps(run: &Run) -> Vec<Value> {
    let (mut state, mut began, mut steps) =
        (State::new(&run.start), Timestamp::UNIX_EPOCH, Vec::new());
    for record in &run.records {
        let ended = match &record.event {
            Event::Began { .. } => {
                began = record.at;
                None
            }
            Event::Done { step } => Some((step, None)),
            Event::Failed { step, fault } => Some((step, Some(&fault.message))),
            _ => None,
        };
        steps.extend(ended.map(|(step, failure)| {
            let seconds = record.at.duration_since(began).as_millis() as f64 / 1000.0;
            json!({
                "step": step.label(state.direction),
                "began": began,
                "seconds": seconds,
                "failure": failure,
            })
        }));
        state.apply(record);
    }
    steps
}
