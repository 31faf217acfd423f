//! Reports a run's result: what happened, what state things are in, and what to do next.

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::failure::Failure;
use super::output::{Exit, GOOD, Report, paint, word};
use crate::agent::shared_failure;
use crate::journal::run::Run;
use crate::observe::master::Master;
use crate::operations::request::ExecutionResult;
use crate::protocol::run::event::{Direction, Event, Fault, Observed, OutcomeResult, Step};
use crate::protocol::run::goal::{Goal, JobAction};
use crate::protocol::run::state::{Outcome, Phase};

/// The run's outcome as one word, for scripts. `alive` is whether a process is executing the run.
pub fn outcome(run: &Run, alive: bool) -> String {
    match run.state.phase {
        Phase::Ended(outcome) => word(outcome),
        Phase::At(_) if alive => "running".into(),
        _ if run.state.is_stuck() => "needs-person".into(),
        _ => "interrupted".into(),
    }
}

/// Like `outcome`, plus the current step if the run is at one.
pub fn outcome_with_step(run: &Run, alive: bool) -> String {
    match run.state.phase {
        Phase::At(step) => {
            format!("{} at step {}", outcome(run, alive), step.label(run.state.direction))
        }
        _ => outcome(run, alive),
    }
}

/// A run's JSON output. Every key is always present.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary<'a> {
    run: Option<&'a str>,
    node: &'a str,
    user: Option<&'a str>,
    action: Option<&'a str>,
    change: Option<&'a str>,
    started: Option<Timestamp>,
    ended: Option<Timestamp>,
    outcome: String,
    changed: bool,
    step: Option<String>,
    failure: Option<&'a str>,
    rollback_failure: Option<&'a str>,
    pub break_glass: Option<&'a str>,
    reason: Option<&'a str>,
    pub accepted: Vec<crate::change::Guard>,
    pending_masters: Option<&'a [String]>,
    rollout: Option<&'a str>,
    pub snapshot: Option<&'a std::path::Path>,
    verify: Vec<Value>,
}

pub fn summary(run: &Run, alive: bool) -> Summary<'_> {
    let (start, state) = (&run.start, &run.state);
    let released = Event::Done { step: Step::Release };
    let finding =
        |f: &OutcomeResult| json!({"outcome": f.outcome, "result": f.result, "detail": f.detail});
    Summary {
        run: Some(&start.run),
        node: &start.node,
        user: Some(&start.user),
        action: Some(start.goal.action()),
        change: Some(run.name()),
        started: Some(start.at),
        ended: run.records.iter().rfind(|record| record.event == released).map(|record| record.at),
        outcome: outcome(run, alive),
        changed: state.phase == Phase::Ended(Outcome::Applied),
        step: if let Phase::At(step) = state.phase {
            Some(step.label(state.direction))
        } else {
            None
        },
        failure: state.fault.as_ref().map(|fault| fault.message.as_str()),
        rollback_failure: state.cleanup_fault.as_ref().map(|fault| fault.message.as_str()),
        accepted: start.options.accept.iter().copied().collect(),
        break_glass: start.options.break_glass.as_deref().filter(|_| state.unlocked),
        reason: start.options.reason.as_deref(),
        pending_masters: None,
        rollout: start.rollout_position.as_ref().map(|part| part.rollout.as_str()),
        snapshot: state.snapshot.as_deref(),
        verify: state.outcomes.iter().map(finding).collect(),
    }
}

/// The report for a command that needed no run.
pub fn unchanged(master: &Master, goal: Option<&Goal>, text: String) -> Report {
    let summary = Summary {
        node: &master.settings.node,
        action: goal.map(Goal::action),
        change: goal.map(Goal::name),
        outcome: word(Outcome::Unchanged),
        ..Summary::default()
    };
    Report::new("Run", json!(summary), text)
}

/// Like `report`, plus advice on what the run's failure means for the other masters.
pub async fn report_ended(
    master: &Master,
    ending: ExecutionResult,
    aim: Direction,
) -> Result<Report, Failure> {
    let run = master.store.run(&ending.run)?;
    let mut elsewhere = Vec::new();
    if run.state.fault.as_ref().is_some_and(Fault::is_shared)
        && !run.state.unlocked
        && let Ok(cluster_state) = master.cluster_state().await
    {
        elsewhere =
            shared_failure::advice(master, &cluster_state, |failure| failure.who.run == ending.run)
                .await;
    }
    Ok(describe(&run, ending.masters_without_change, aim, &elsewhere.join("\n")))
}

/// `aim` is the direction that the operator asked for: a requested rollback is a success.
pub fn report(run: &Run, lacking: Option<Vec<String>>, aim: Direction) -> Report {
    describe(run, lacking, aim, "")
}

fn describe(run: &Run, lacking: Option<Vec<String>>, aim: Direction, elsewhere: &str) -> Report {
    let (state, node, title) = (&run.state, &run.start.node, run.start.goal.title());
    let summary = Summary { pending_masters: lacking.as_deref(), ..summary(run, false) };
    let (json, fault, later) = (
        json!(summary),
        summary.failure.unwrap_or_default(),
        summary.rollback_failure.unwrap_or_default(),
    );
    let say = |text: String| Report::new("Run", json.clone(), text);
    let fail = |exit, lines: &[&str]| {
        let lines: Vec<_> =
            lines.iter().copied().chain([elsewhere]).filter(|line| !line.is_empty()).collect();
        say(String::new()).with_error(exit, lines.join("\n"))
    };

    match state.phase {
        Phase::Ended(Outcome::Applied) => applied(run, lacking, say),
        Phase::Ended(Outcome::Unchanged) => {
            say(format!("nothing to do: {node} already matches {title}\n"))
        }
        Phase::Ended(Outcome::Failed) => {
            let left = format!("{node} is healthy, and keeps whatever {title} did.");
            if aim == Direction::Forward {
                fail(Exit::Error, &[fault, &left])
            } else {
                say(left + "\n")
            }
        }
        Phase::Ended(Outcome::RolledBack) if aim == Direction::Forward => {
            let shared = state.fault.as_ref().is_some_and(Fault::is_shared) && !state.unlocked;
            let back = format!("{node} is back on its old configuration, and that was verified.");
            let refused = if shared {
                "Every master now refuses this change unless --retry is passed."
            } else {
                ""
            };
            fail(Exit::RolledBack, &[fault, &back, refused])
        }
        Phase::Ended(outcome) => match state
            .fault
            .clone()
            .filter(|_| aim == Direction::Forward && outcome != Outcome::Undone)
        {
            Some(fault) => {
                let Failure { exit, message } = fault.into();
                fail(exit, &[&message])
            }
            None if matches!(run.start.goal.job_action(), Some(JobAction::Defragment { .. })) => {
                say(format!("ended {title} on {node}; whatever it had done stays\n"))
            }
            None => say(format!(
                "{} {title} on {node}; it has its old configuration\n",
                paint(GOOD, "undid")
            )),
        },
        Phase::At(Step::Release) => {
            let headline = format!(
                "{title} on {node} ended as {}, but the lock could not be released",
                word(state.outcome())
            );
            fail(
                Exit::NeedsPerson,
                &[&headline, fault, later, "Run `quorate recover` here once that is fixed."],
            )
        }
        Phase::At(_) | Phase::NeedsPerson => {
            let headline = match run.start.goal.is_reversible() {
                true => format!("{title} failed on {node}, and so did the rollback"),
                false => format!("{title} has left {node} unhealthy"),
            };
            let labelled = |label: &str, text: &str| {
                if text.is_empty() {
                    String::new()
                } else {
                    format!("{label}: {}", text.replace('\n', "\n  "))
                }
            };
            let agents = state
                .agents
                .as_ref()
                .map_or("", |_| "The host agents stay stopped, also across a reboot.");
            let lock = match (state.unlocked, state.lock_lost) {
                (true, _) => "",
                (_, true) => "This run no longer has the lock, which was released by force.",
                _ => "The lock is kept, so no other master will be changed.",
            };
            let next =
                "Fix the cause and run `quorate recover`, or apply a corrective change here.";
            fail(
                Exit::NeedsPerson,
                &[
                    &headline,
                    &labelled("the change", fault),
                    &labelled("the rollback", later),
                    lock,
                    agents,
                    next,
                ],
            )
        }
    }
}

fn applied(run: &Run, lacking: Option<Vec<String>>, say: impl Fn(String) -> Report) -> Report {
    let (start, outcomes) = (&run.start, &run.state.outcomes);
    let verb = match start.goal {
        Goal::Job { .. } => "ran",
        _ if start.goal.is_revert() => "reverted",
        _ => "applied",
    };
    let mut text =
        format!("{} {} on {} (run {})\n", paint(GOOD, verb), run.name(), start.node, start.run);
    match lacking {
        Some(lacking) if !lacking.is_empty() => {
            text += &format!("  still to change: {}\n", lacking.join(", "))
        }
        Some(_) => text += "  every master has it\n",
        None if start.goal.outcomes().len() == outcomes.len() => {}
        None => text += "  `verify` was not checked\n",
    }
    for finding in outcomes {
        text += &format!(
            "  {}: {} ({})\n",
            finding.outcome,
            word(finding.result).replace('-', " "),
            finding.detail
        );
    }
    match outcomes.iter().find(|finding| finding.result == Observed::NotSeen) {
        Some(missed) => say(text).with_error(
            Exit::OutcomeNotSeen,
            format!("{}\nThe change stays, and the master is healthy.", missed.outcome),
        ),
        None => say(text),
    }
}
