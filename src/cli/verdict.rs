//! How a run came out: what happened, what state things are in, and what to do next.

use serde_json::{Value, json};

use super::failure::{Exit, Failure};
use super::output::{GOOD, Report, paint, word};
use crate::run::event::{Cause, Direction, Event, Fault, Goal, Seen, Step};
use crate::run::journal::Run;
use crate::run::master::Master;
use crate::run::state::{Outcome, Phase};

/// One word for scripts. `alive` is whether a process is driving the run.
pub fn outcome(run: &Run, alive: bool) -> String {
    match run.state.phase {
        Phase::Ended(outcome) => word(outcome),
        Phase::NeedsPerson => "needs-person".into(),
        Phase::At(_) if alive => "running".into(),
        Phase::At(Step::Release) if run.state.later_fault.is_some() => "needs-person".into(),
        Phase::At(_) => "interrupted".into(),
    }
}

/// The same, with the step.
pub fn standing(run: &Run, alive: bool) -> String {
    match run.state.phase {
        Phase::At(step) => {
            format!("{} at step {}", outcome(run, alive), step.going(run.state.direction))
        }
        _ => outcome(run, alive),
    }
}

pub fn summary(run: &Run, alive: bool) -> Value {
    let (start, state) = (&run.start, &run.state);
    let message = |fault: &Option<Fault>| fault.as_ref().map(|fault| fault.message.clone());
    let released =
        run.records.iter().rfind(|record| record.event == Event::Done { step: Step::Release });
    json!({
        "run": start.run,
        "node": start.node,
        "user": start.user,
        "action": start.goal.action(),
        "change": start.goal.change().name,
        "started": start.at,
        "ended": released.map(|record| record.at),
        "outcome": outcome(run, alive),
        "changed": state.phase == Phase::Ended(Outcome::Applied),
        "step": if let Phase::At(step) = state.phase { Some(step.going(state.direction)) } else { None },
        "failure": message(&state.fault),
        "rollbackFailure": message(&state.later_fault),
        "breakGlass": start.consent.break_glass.as_ref().filter(|_| state.unlocked),
        "verify": state.outcomes,
    })
}

pub fn unchanged(master: &Master, goal: &Goal, text: String) -> Report {
    let json = json!({
        "run": null, "node": master.settings.node, "action": goal.action(), "change": goal.change().name,
        "outcome": Outcome::Unchanged, "changed": false,
    });
    Report::new("Run", json, text)
}

/// `aim` is the way that the command set out to go: a rollback that was asked for is a success.
pub fn report(run: &Run, lacking: Option<Vec<String>>, aim: Direction) -> Report {
    let (state, node, title) = (&run.state, &run.start.node, run.start.goal.title());
    let mut json = summary(run, false);
    json["pendingMasters"] = json!(lacking);
    let say = |text: String| Report::new("Run", json.clone(), text);
    let fail = |exit, lines: &[&str]| {
        let lines: Vec<_> = lines.iter().copied().filter(|line| !line.is_empty()).collect();
        say(String::new()).failing(exit, lines.join("\n"))
    };
    let message = |fault: &Option<Fault>| {
        fault.as_ref().map(|fault| fault.message.clone()).unwrap_or_default()
    };
    let (fault, later) = (message(&state.fault), message(&state.later_fault));

    match state.phase {
        Phase::Ended(Outcome::Applied) => applied(run, lacking, say),
        Phase::Ended(Outcome::Unchanged) => {
            say(format!("nothing to do: {node} already matches {title}\n"))
        }
        Phase::Ended(Outcome::RolledBack) if aim == Direction::Forward => {
            let shared = state.fault.as_ref().is_some_and(|fault| fault.cause == Cause::Broke)
                && !state.unlocked;
            let back = format!("{node} is back on its old configuration, and that was verified.");
            let refused = if shared {
                "Every master now refuses this change unless --retry is passed."
            } else {
                ""
            };
            fail(Exit::RolledBack, &[&fault, &back, refused])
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
                &[&headline, &fault, &later, "Run `quorate recover` here once etcd answers."],
            )
        }
        Phase::At(_) | Phase::NeedsPerson => {
            let headline = format!("{title} failed on {node}, and so did the rollback");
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
            let lock = if state.unlocked {
                ""
            } else {
                "The lock is kept, so no other master will be changed."
            };
            let next =
                "Fix the cause and run `quorate recover`, or apply a corrective change here.";
            fail(
                Exit::NeedsPerson,
                &[
                    &headline,
                    &labelled("the change", &fault),
                    &labelled("the rollback", &later),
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
    let verb = if matches!(start.goal, Goal::Apply(_)) { "applied" } else { "reverted" };
    let mut text = format!(
        "{} {} on {} (run {})\n",
        paint(GOOD, verb),
        start.goal.change().name,
        start.node,
        start.run
    );
    match lacking {
        Some(lacking) if !lacking.is_empty() => {
            text += &format!("  still to change: {}\n", lacking.join(", "))
        }
        Some(_) => text += "  every master has it\n",
        None if start.goal.outcomes().is_empty() => {}
        None => text += "  `verify` was not checked: the other masters could not be listed\n",
    }
    for finding in outcomes {
        text += &format!(
            "  {}: {} ({})\n",
            finding.outcome,
            word(finding.result).replace('-', " "),
            finding.detail
        );
    }
    match outcomes.iter().find(|finding| finding.result == Seen::NotSeen) {
        Some(missed) => say(text).failing(
            Exit::OutcomeNotSeen,
            format!("{}\nThe change stays, and the master is healthy.", missed.outcome),
        ),
        None => say(text),
    }
}
