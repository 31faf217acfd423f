//! A rollout as people and scripts see it.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use crate::agent::shared_failure;
use crate::cli::lock::warnings;
use crate::cli::output::{BAD, Exit, GOOD, Report, STRONG, WARY, paint, paint_diff, table};
use crate::observe::master::Master;
use crate::protocol::records::{Board, Failure, Lock};
use crate::protocol::restore;
use crate::protocol::rollout::{End, Mark, Pause, Phase, Plans, Rollout, Seat, Sighted, plans_of};
use crate::{alike, list};

#[derive(Debug, PartialEq, Serialize)]
pub struct Row {
    pub node: String,
    pub state: &'static str,
    pub detail: String,
}

pub fn headline(rollout: &Rollout) -> String {
    let pass = match rollout
        .passes
        .get(rollout.pass)
        .filter(|_| rollout.passes.len() > 1 && rollout.is_active())
    {
        Some(pass) => {
            format!(", pass {} of {} ({})", rollout.pass + 1, rollout.passes.len(), pass.name)
        }
        None => String::new(),
    };
    let pause = match rollout.pause.as_ref().filter(|_| rollout.is_active()) {
        Some(Pause::By(user)) => format!(" (pause asked for by {user})"),
        Some(Pause::Canary) => " after the canary".into(),
        Some(Pause::Failure) | None => String::new(),
    };
    format!(
        "rollout {} of {}, by {}{pass}: {}{pause}",
        rollout.id,
        rollout.title(),
        rollout.by,
        rollout.state()
    )
}

pub fn rows(rollout: &Rollout, board: &Board) -> Vec<Row> {
    let row = |seat: &Seat| {
        let step = match &board.lock {
            Lock::Held(holder) if seat.mark == Mark::Running && holder.who.node == seat.node => {
                Some(holder.step.clone())
            }
            _ => None,
        };
        let absent = (rollout.is_active() && !board.has_agent(&seat.node))
            .then(|| "its agent is gone".into());
        let election = election(rollout, seat);
        let detail = seat.note.clone().or(absent).or(election).or(step).unwrap_or_default();
        Row { node: seat.node.clone(), state: standing(rollout, seat), detail }
    };
    let mut rows: Vec<_> = rollout.seats.iter().map(row).collect();
    rows.sort_by(|a, b| a.node.cmp(&b.node));
    rows
}

fn standing(rollout: &Rollout, seat: &Seat) -> &'static str {
    match (seat.mark, rollout.phase) {
        _ if rollout.fault.as_deref() == Some(restore::INTERRUPTED) => "unknown",
        (Mark::Stuck, _) => "needs-person",
        (Mark::Failed, _) => "failed",
        (Mark::Running, _) if rollout.backing || rollout.reverts => "reverting",
        (_, Phase::Lead(component)) if rollout.is_unchanged(seat, component) => "waiting",
        (Mark::Running, _) => "changing",
        (Mark::Due, Phase::Review) => "planning",
        (Mark::Due, Phase::Change) => "waiting",
        (Mark::Due, Phase::Verify) => "verifying",
        (_, Phase::Review | Phase::Ended(End::Planned)) if seat.review.plan.is_some() => "ready",
        _ if !seat.changed.is_empty() && rollout.reverts => "reverted",
        _ if !seat.changed.is_empty() => "changed",
        _ if seat.touched && rollout.backing => "rolled-back",
        _ => "unchanged",
    }
}

fn election(rollout: &Rollout, seat: &Seat) -> Option<String> {
    let Phase::Lead(component) = rollout.phase else { return None };
    match seat.mark {
        Mark::Running => Some(format!("ending its {component}, so that a changed one can lead")),
        Mark::Due if rollout.is_unchanged(seat, component) => {
            Some(format!("until a changed {component} has led"))
        }
        _ => None,
    }
}

pub fn grid(rows: &[Row]) -> String {
    let cells = |row: &Row| {
        let style = match row.state {
            "changed" | "reverted" | "ready" | "unchanged" => GOOD,
            "needs-person" | "failed" => BAD,
            _ => WARY,
        };
        [
            row.node.clone(),
            paint(style, row.state),
            row.detail.lines().next().unwrap_or_default().into(),
        ]
    };
    table(["MASTER", "STATE", "DETAIL"], &rows.iter().map(cells).collect::<Vec<_>>())
}

/// By master. One that could not plan has none.
pub async fn plans(master: &Master, rollout: &Rollout) -> BTreeMap<String, Plans> {
    let mut plans = BTreeMap::new();
    for seat in &rollout.seats {
        let paper =
            async { master.ledger().await?.paper(&rollout.id, &plans_of(&seat.node)).await };
        // The footprints have digests of secrets, and are not for showing.
        let shown = paper.await.map(|paper| Plans { footprints: BTreeMap::new(), ..paper });
        plans.extend(shown.ok().map(|paper| (seat.node.clone(), paper)));
    }
    plans
}

/// Each diff and warning once, with the masters that it is for.
pub fn fold(rollout: &Rollout, plans: &BTreeMap<String, Plans>) -> String {
    let mut text = String::new();
    for (index, pass) in rollout.passes.iter().enumerate() {
        let label = match (rollout.passes.len(), pass.irreversible) {
            (_, true) => format!(", pass {} ({}), which can never be undone", index + 1, pass.name),
            (1, _) => String::new(),
            _ => format!(", pass {} ({})", index + 1, pass.name),
        };
        let diffs = plans.iter().filter_map(|(node, plans)| Some((node, plans.diffs.get(index)?)));
        for (diff, nodes) in alike(diffs) {
            let diff = if diff.is_empty() { "nothing to do\n".into() } else { paint_diff(diff) };
            text +=
                &format!("{}\n{diff}\n", paint(STRONG, format_args!("on {}{label}:", list(nodes))));
        }
    }
    for (warning, nodes) in alike(
        plans.iter().flat_map(|(node, plans)| plans.warnings.iter().map(move |text| (node, text))),
    ) {
        text += &format!(
            "{} on {}: {}\n",
            paint(WARY, "warn"),
            list(nodes),
            warning.replace('\n', "\n    ")
        );
    }
    text
}

pub fn none(board: &Board) -> Report {
    let (state, text) = match board.known_rollouts() {
        Ok(_) => ("none", "there has been no rollout"),
        Err(_) => ("unreadable", "the rollouts are not known"),
    };
    let json = json!({
        "id": null,
        "state": state,
        "masters": [],
        "rejected": board.rejected,
        "etcdRestored": board.restored,
    });
    Report::new("Rollout", json, format!("{text}\n{}", warnings(board)))
}

/// Exits 0, however it stands.
pub async fn status(master: &Master, rollout: &Rollout, board: &Board) -> Report {
    let report = describe(master, rollout, board).await;
    report.adding(
        &[&rollout.fault, &rollout.later_fault]
            .into_iter()
            .flatten()
            .map(|fault| format!("{fault}\n"))
            .collect::<String>(),
    )
}

async fn describe(master: &Master, rollout: &Rollout, board: &Board) -> Report {
    let (rows, plans) = (rows(rollout, board), plans(master, rollout).await);
    let mut text = if rollout.terms.dry_run { fold(rollout, &plans) } else { String::new() };
    text += &format!("{}\n{}", headline(rollout), grid(&rows));
    let sighted = || {
        rollout
            .seats
            .iter()
            .flat_map(|seat| seat.outcomes.iter().map(|sighted| (&seat.node, sighted)))
    };
    let line =
        |s: &Sighted| format!("{}: {} ({})", s.outcome, s.result.replace('-', " "), s.detail);
    let lines: Vec<_> = sighted().map(|(node, sighted)| (node, line(sighted))).collect();
    for (line, mut nodes) in alike(lines.iter().map(|(node, line)| (*node, line))) {
        nodes.sort();
        text += &format!("on {}: {line}\n", list(nodes));
    }
    if rollout.pause == Some(Pause::Canary) && rollout.is_active() {
        text += "Go on with `quorate rollout resume`, or go back with `quorate rollout abort`.\n";
    }
    let with_plans = |row: &Row| {
        let Plans { diffs, warnings, .. } = plans.get(&row.node).cloned().unwrap_or_default();
        json!({
            "node": row.node,
            "state": row.state,
            "detail": row.detail,
            "diffs": diffs,
            "warnings": warnings,
        })
    };
    let verify = |(node, s): (_, &Sighted)| {
        json!({
            "node": node,
            "outcome": s.outcome,
            "result": s.result,
            "detail": s.detail,
        })
    };
    let json = json!({
        "id": rollout.id,
        "change": rollout.change,
        "action": if rollout.reverts { "revert" } else { "apply" },
        "user": rollout.by,
        "reason": rollout.reason,
        "started": rollout.at,
        "state": rollout.state(),
        "pass": rollout.pass + 1,
        "passes": rollout.passes,
        "masters": rows.iter().map(with_plans).collect::<Vec<Value>>(),
        "failure": rollout.fault,
        "rollbackFailure": rollout.later_fault,
        "verify": sighted().map(verify).collect::<Vec<_>>(),
        "rejected": board.rejected,
        "etcdRestored": board.restored,
    });
    Report::new("Rollout", json, text + &warnings(board))
}

/// With the exit code that it has earned.
pub async fn ended(master: &Master, rollout: &Rollout) -> Report {
    let board = master.board().await.unwrap_or_default();
    let report = describe(master, rollout, &board).await;
    let is_lost = |seat: &Seat| seat.mark == Mark::Stuck && !board.has_agent(&seat.node);
    let aborted = rollout.aborted_by.iter().map(|user| format!("{user} aborted it"));
    let undoing =
        rollout.later_fault.iter().map(|fault| format!("the rollback failed too: {fault}"));
    let stuck = rollout.notes(Mark::Stuck);
    let causes: Vec<_> =
        rollout.fault.iter().cloned().chain(aborted).chain(undoing).chain(stuck).collect();
    let (exit, advice) = match rollout.phase {
        Phase::Ended(End::Refused) if rollout.locked_out && rollout.aborted_by.is_none() => {
            (Exit::LockBusy, "Nothing was changed.")
        }
        Phase::Ended(End::Refused) => (Exit::Refused, "Nothing was changed."),
        Phase::Ended(End::RolledBack) => (
            Exit::RolledBack,
            "Every master is back on its old configuration, and that was verified.",
        ),
        Phase::Ended(End::Abandoned) => (
            Exit::NeedsPerson,
            "It ended with some masters changed. Roll it out again to bring the others level.",
        ),
        _ if rollout.seats.iter().any(is_lost) => (
            Exit::NeedsPerson,
            "Start the agent there, and the rollout goes on by itself. If that master is gone for \
             good, run `quorate rollout abort --force`.",
        ),
        _ if rollout.is_busy() => (
            Exit::NeedsPerson,
            "Fix the cause and run `quorate recover` there. The rollout then goes on by itself.",
        ),
        _ if rollout.needs_person() => (
            Exit::NeedsPerson,
            "It has halted. Fix the cause and run `quorate rollout resume`, or \
             `quorate rollout abort`.",
        ),
        _ => {
            let mut sighted = rollout.seats.iter().flat_map(|seat| &seat.outcomes);
            return match sighted.find(|sighted| sighted.result == "not-seen") {
                Some(missed) => report.failing(
                    Exit::OutcomeNotSeen,
                    format!("{}\nThe change stays, and the masters are healthy.", missed.outcome),
                ),
                None => report,
            };
        }
    };
    let own = |failure: &Failure| failure.who.change == rollout.change && failure.at >= rollout.at;
    let elsewhere = if rollout.is_active() {
        Vec::new()
    } else {
        shared_failure::advice(master, &board, own).await
    };
    report.failing(exit, [causes, vec![advice.into()], elsewhere].concat().join("\n"))
}
