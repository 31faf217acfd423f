//! `apply`, `revert` and `recover`: the commands that change this master.

use std::time::{Duration, Instant};

use serde_json::json;

use super::args::{RecoverArgs, RunArgs};
use super::failure::{Exit, Failure};
use super::operator::{self, Operator};
use super::output::{Report, tell};
use super::plan::{self, Review};
use super::progress::Progress;
use super::verdict;
use crate::change::Change;
use crate::cluster::records::Write;
use crate::host::process;
use crate::run::driver::drive;
use crate::run::event::{Direction, Event, Finding, Goal, Seen, Step};
use crate::run::journal::Run;
use crate::run::master::Master;
use crate::run::outcomes;
use crate::run::report::Voice;
use crate::run::state::{Outcome, Phase};
use crate::run::steps::Live;
use crate::run::store::Turn;
use crate::{cause, yaml};

/// What the operator asked for, before it is looked up in the history.
pub enum Wish {
    Apply(Change),
    Revert(String),
}

impl Wish {
    pub fn goal(&self, master: &Master) -> Result<Goal, Failure> {
        let name = match self {
            Self::Apply(change) => return Ok(Goal::Apply(change.clone())),
            Self::Revert(name) => name,
        };
        let mut runs = master.store.runs()?;
        // A run that a corrective change took over may have left its edit in place.
        runs.retain(|run| {
            matches!(run.start.goal, Goal::Apply(_))
                && matches!(run.state.phase, Phase::Ended(Outcome::Applied | Outcome::Superseded))
        });
        let named = || {
            runs.iter()
                .rev()
                .filter(|run| [&run.start.run, &run.start.goal.change().name].contains(&name))
        };
        // A later run that only restarted has no old bytes to go back to.
        let edited = named()
            .find(|run| run.state.planned.as_ref().is_some_and(|plan| !plan.files.is_empty()));
        match (edited, named().next()) {
            (Some(run), _) => Ok(Goal::Revert {
                run: run.start.run.clone(),
                change: run.start.goal.change().clone(),
            }),
            (None, Some(_)) => Err(Failure::new(
                Exit::Refused,
                format!("the file already had {name}, so there is no backup to go back to"),
            )),
            (None, None) => {
                let near = yaml::nearest(
                    name,
                    runs.iter().map(|run| run.start.goal.change().name.as_str()),
                );
                let hint = near.map_or("See `quorate history`.".into(), |near| {
                    format!("Did you mean `{near}`?")
                });
                Err(Failure::new(
                    Exit::Usage,
                    format!("`{name}` has not been applied on this master\n{hint}"),
                ))
            }
        }
    }
}

struct Desk<'a> {
    master: &'a Master,
    operator: Operator,
    lock_wait: Duration,
    progress: Progress,
}

pub async fn change(
    master: &Master,
    wish: Wish,
    options: RunArgs,
    verify_wait: Option<Duration>,
) -> Result<Report, Failure> {
    if options.dry_run {
        return plan::plan(master, &wish, &options.permits, false).await;
    }
    let desk = Desk::new(master, options.waiting.yes, options.waiting.lock_wait)?;
    // With nothing to do, not even the state directory is made.
    let mut turn = if master.store.exists() { Some(desk.await_turn().await?) } else { None };
    let stuck = desk.clear_interrupted().await?;
    if let Some(run) = stuck.as_ref().filter(|run| run.state.phase != Phase::NeedsPerson) {
        return Ok(verdict::report(run, None, Direction::Forward));
    }

    let mut review =
        Review::new(master, wish.goal(master)?, &options.permits, stuck.as_ref()).await?;
    if review.proposal.plan.is_empty() {
        return Ok(match &stuck {
            Some(run) => verdict::report(run, None, Direction::Forward),
            None => verdict::unchanged(master, &review.goal, review.text(master)),
        });
    }
    tell(&(review.text(master) + "\n"));
    if let Some(fault) = review.refusal() {
        return Err(fault.into());
    }
    desk.operator.confirm(&format!("Change {}?", master.settings.node)).await?;
    if desk.operator.is_asked() {
        review.consent.expect = Some(review.proposal.digest.clone());
    }
    if turn.is_none() {
        turn = Some(desk.await_turn().await?);
        if master.store.open_run()?.is_some() {
            return Err(Failure::new(
                Exit::Refused,
                "another run began on this master meanwhile; see `quorate status`",
            ));
        }
    }
    let run = master.store.begin(
        &master.settings.node,
        &operator::name(),
        review.goal,
        review.consent,
        stuck.as_ref(),
    )?;
    desk.see_through(run, turn, Direction::Forward, verify_wait).await
}

pub async fn recover(master: &Master, options: RecoverArgs) -> Result<Report, Failure> {
    let desk = Desk::new(master, options.waiting.yes, options.waiting.lock_wait)?;
    let turn = desk.await_turn().await?;
    let Some(mut run) = master.store.open_run()? else { return acknowledge(master).await };
    let direction = match (options.finish, options.undo) {
        (true, _) => Direction::Forward,
        (_, true) => Direction::Undo,
        _ => run.state.natural_direction(),
    };
    if run.state.phase == Phase::At(Step::Release) && direction != run.state.direction {
        let message = format!(
            "run {} has only the lock left to release\nRun `quorate recover` with no direction.",
            run.start.run
        );
        return Err(Failure::new(Exit::Refused, message));
    }
    desk.resume(&mut run, direction).await?;
    desk.see_through(run, Some(turn), direction, None).await
}

/// With no open run this master will not act, which is all that a forced release waits to hear.
async fn acknowledge(master: &Master) -> Result<Report, Failure> {
    let node = &master.settings.node;
    let acknowledged = async {
        let up = |board: &crate::cluster::records::Board| {
            let marked = board.down.iter().any(|who| who.node == *node);
            (Vec::from_iter(marked.then(|| Write::Up { node: node.clone() })), marked)
        };
        master.ledger().await?.update(up).await
    };
    let text = match acknowledged.await {
        Ok(true) => format!("{node} has no open run, and no longer counts as down\n"),
        _ => format!("nothing to do: {node} has no open run\n"),
    };
    Ok(Report::new(
        "Run",
        json!({"node": node, "run": null, "outcome": Outcome::Unchanged, "changed": false}),
        text,
    ))
}

impl<'a> Desk<'a> {
    fn new(master: &'a Master, yes: bool, lock_wait: Duration) -> Result<Self, Failure> {
        Ok(Self {
            master,
            operator: Operator::attend(yes)?,
            lock_wait,
            progress: Progress::default(),
        })
    }

    async fn await_turn(&self) -> Result<Turn, Failure> {
        let began = Instant::now();
        let mut told = false;
        loop {
            if let Some(turn) = self.master.store.try_turn()? {
                return Ok(turn);
            }
            let busy =
                format!("another quorate command is at work on {}", self.master.settings.node);
            if began.elapsed() >= self.lock_wait || *self.operator.cancelled.borrow() {
                return Err(Failure::new(
                    Exit::LockBusy,
                    format!("{busy}\nNothing was changed. See `quorate status`."),
                ));
            }
            if !told && began.elapsed() > Duration::from_millis(500) {
                tell(&format!("waiting: {busy}\n"));
                told = true;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// Finishes or undoes what was interrupted. Returns the run that is still open after that.
    async fn clear_interrupted(&self) -> Result<Option<Run>, Failure> {
        let Some(mut run) = self.master.store.open_run()? else { return Ok(None) };
        if run.state.phase != Phase::NeedsPerson {
            let direction = run.state.natural_direction();
            self.resume(&mut run, direction).await?;
            self.drive(&mut run).await?;
            tell(&format!("run {}: {}\n\n", run.start.run, verdict::standing(&run, false)));
        }
        Ok(self.master.store.open_run()?)
    }

    async fn resume(&self, run: &mut Run, direction: Direction) -> Result<(), Failure> {
        tell(&format!(
            "run {} ({}): {}\n",
            run.start.run,
            run.start.goal.title(),
            verdict::standing(run, false)
        ));
        self.operator.confirm(direction.pick("Undo it?", "Finish it?")).await?;
        Ok(run.record(Event::Resumed {
            direction,
            boot: process::boot_id(),
            user: operator::name(),
        })?)
    }

    /// Returns the other masters that still lack the change, if that is known.
    async fn drive(&self, run: &mut Run) -> Result<Option<Vec<String>>, Failure> {
        let voice = Voice::new(&self.progress);
        let mut live =
            Live::new(self.master, &voice, run, self.lock_wait, self.operator.cancelled.clone());
        match drive(run, &mut live, &voice).await {
            Ok(()) => Ok(live.lacking),
            Err(error) if run.state.touched => {
                let advice = "The run stopped there, and the lock is kept. Make room, then run `quorate recover`.";
                Err(Failure::new(Exit::NeedsPerson, format!("{}\n{advice}", cause::chain(&error))))
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn see_through(
        &self,
        mut run: Run,
        turn: Option<Turn>,
        aim: Direction,
        verify_wait: Option<Duration>,
    ) -> Result<Report, Failure> {
        let lacking = self.drive(&mut run).await?;
        // An outcome may be a day away, and the next run need not wait for it.
        drop(turn);
        if run.state.phase == Phase::Ended(Outcome::Applied)
            && lacking.as_ref().is_some_and(Vec::is_empty)
        {
            self.check_outcomes(&mut run, verify_wait).await?;
        }
        Ok(verdict::report(&run, lacking, aim))
    }

    async fn check_outcomes(&self, run: &mut Run, limit: Option<Duration>) -> Result<(), Failure> {
        let (voice, mut findings) = (Voice::new(&self.progress), Vec::new());
        for outcome in run.start.goal.outcomes() {
            let title = outcomes::title(outcome);
            voice.begin(&run.start.run, "outcome", Some(format!("see that {title}")));
            let wait =
                outcomes::await_outcome(self.master, &voice, outcome, run.state.written_at, limit);
            let interrupted = Finding {
                outcome: title,
                result: Seen::NotSeen,
                detail: "the wait was interrupted".into(),
            };
            let finding = self.operator.unless_cancelled(wait).await.unwrap_or(interrupted);
            voice.end((finding.result == Seen::NotSeen).then_some(&finding.detail));
            findings.push(finding);
        }
        if !findings.is_empty() {
            run.record(Event::Outcomes { outcomes: findings })?;
        }
        Ok(())
    }
}
