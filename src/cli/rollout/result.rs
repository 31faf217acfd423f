//! Formats a rollout as text and JSON, and chooses its exit code.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use crate::agent::shared_failure;
use crate::cli::lock::warnings;
use crate::cli::output::{BAD, BOLD, Exit, GOOD, Report, WARNING, paint, paint_diff, table};
use crate::list;
use crate::observe::master::Master;
use crate::protocol::records::{ClusterState, Failure, Lock};
use crate::protocol::restore_detection;
use crate::protocol::rollout::{
    End, NodePhase, NodeStatus, OutcomeReport, Pause, Phase, Plans, Rollout, plans_payload,
};
use crate::text::group_by_text;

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

pub fn rows(rollout: &Rollout, cluster_state: &ClusterState) -> Vec<Row> {
    let row = |status: &NodeStatus| {
        let step = match &cluster_state.lock {
            Lock::Held(holder)
                if status.phase == NodePhase::Running && holder.who.node == status.node =>
            {
                Some(holder.step.clone())
            }
            _ => None,
        };
        let absent = (rollout.is_active() && !cluster_state.has_agent(&status.node))
            .then(|| "its agent is gone".into());
        let election = election_detail(rollout, status);
        let detail = status.note.clone().or(absent).or(election).or(step).unwrap_or_default();
        Row { node: status.node.clone(), state: node_state(rollout, status), detail }
    };
    let mut rows: Vec<_> = rollout.nodes.iter().map(row).collect();
    rows.sort_by(|a, b| a.node.cmp(&b.node));
    rows
}

fn node_state(rollout: &Rollout, status: &NodeStatus) -> &'static str {
    match (status.phase, rollout.phase) {
        _ if rollout.fault.as_deref() == Some(restore_detection::INTERRUPTED) => "unknown",
        (NodePhase::Stuck, _) => "needs-person",
        (NodePhase::Failed, _) => "failed",
        (NodePhase::Running, _) if rollout.rolling_back || rollout.reverts => "reverting",
        (_, Phase::Lead(component)) if rollout.is_unchanged(status, component) => "waiting",
        (NodePhase::Running, _) => "changing",
        (NodePhase::Pending, Phase::Review) => "planning",
        (NodePhase::Pending, Phase::Change) => "waiting",
        (NodePhase::Pending, Phase::Verify) => "verifying",
        (_, Phase::Review | Phase::Ended(End::Planned)) if status.review.plan.is_some() => "ready",
        _ if !status.applied_passes.is_empty() && rollout.reverts => "reverted",
        _ if !status.applied_passes.is_empty() => "changed",
        _ if status.touched && rollout.rolling_back => "rolled-back",
        _ => "unchanged",
    }
}

fn election_detail(rollout: &Rollout, status: &NodeStatus) -> Option<String> {
    let Phase::Lead(component) = rollout.phase else { return None };
    match status.phase {
        NodePhase::Running => {
            Some(format!("ending its {component}, so that a changed one can lead"))
        }
        NodePhase::Pending if rollout.is_unchanged(status, component) => {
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
            _ => WARNING,
        };
        [
            row.node.clone(),
            paint(style, row.state),
            row.detail.lines().next().unwrap_or_default().into(),
        ]
    };
    table(["MASTER", "STATE", "DETAIL"], &rows.iter().map(cells).collect::<Vec<_>>())
}

/// Each master's plans, by name. A master that could not plan has no entry.
pub async fn plans(master: &Master, rollout: &Rollout) -> BTreeMap<String, Plans> {
    let mut plans = BTreeMap::new();
    for status in &rollout.nodes {
        let payload = async {
            master.state_store().await?.payload(&rollout.id, &plans_payload(&status.node)).await
        };
        // The footprints contain digests of secrets, so they must not be printed.
        let shown = payload.await.map(|payload| Plans { footprints: BTreeMap::new(), ..payload });
        plans.extend(shown.ok().map(|payload| (status.node.clone(), payload)));
    }
    plans
}

/// Prints each distinct diff and warning once, with the masters that it applies to.
pub fn format_plans(rollout: &Rollout, plans: &BTreeMap<String, Plans>) -> String {
    let mut text = String::new();
    for (index, pass) in rollout.passes.iter().enumerate() {
        let label = match (rollout.passes.len(), pass.irreversible) {
            (_, true) => format!(", pass {} ({}), which can never be undone", index + 1, pass.name),
            (1, _) => String::new(),
            _ => format!(", pass {} ({})", index + 1, pass.name),
        };
        let diffs = plans.iter().filter_map(|(node, plans)| Some((node, plans.diffs.get(index)?)));
        for (diff, nodes) in group_by_text(diffs) {
            let diff = if diff.is_empty() { "nothing to do\n".into() } else { paint_diff(diff) };
            text +=
                &format!("{}\n{diff}\n", paint(BOLD, format_args!("on {}{label}:", list(nodes))));
        }
    }
    for (warning, nodes) in group_by_text(
        plans.iter().flat_map(|(node, plans)| plans.warnings.iter().map(move |text| (node, text))),
    ) {
        text += &format!(
            "{} on {}: {}\n",
            paint(WARNING, "warn"),
            list(nodes),
            warning.replace('\n', "\n    ")
        );
    }
    text
}

pub fn no_rollout(cluster_state: &ClusterState) -> Report {
    let (state, text) = match cluster_state.readable_rollouts() {
        Ok(_) => ("none", "there has been no rollout"),
        Err(_) => ("unreadable", "the record of rollouts cannot be read"),
    };
    let json = json!({
        "id": null,
        "state": state,
        "masters": [],
        "rejected": cluster_state.unreadable,
        "etcdRestored": cluster_state.restored,
    });
    Report::new("Rollout", json, format!("{text}\n{}", warnings(cluster_state)))
}

/// Reports a rollout with exit code 0, whatever its state.
pub async fn status(master: &Master, rollout: &Rollout, cluster_state: &ClusterState) -> Report {
    let report = describe(master, rollout, cluster_state).await;
    report.with_appended_text(
        &[&rollout.fault, &rollout.rollback_fault]
            .into_iter()
            .flatten()
            .map(|fault| format!("{fault}\n"))
            .collect::<String>(),
    )
}

async fn describe(master: &Master, rollout: &Rollout, cluster_state: &ClusterState) -> Report {
    let (rows, plans) = (rows(rollout, cluster_state), plans(master, rollout).await);
    let mut text =
        if rollout.options.dry_run { format_plans(rollout, &plans) } else { String::new() };
    text += &format!("{}\n{}", headline(rollout), grid(&rows));
    let outcome_reports = || {
        rollout
            .nodes
            .iter()
            .flat_map(|status| status.outcomes.iter().map(|report| (&status.node, report)))
    };
    let line =
        |s: &OutcomeReport| format!("{}: {} ({})", s.outcome, s.result.replace('-', " "), s.detail);
    let lines: Vec<_> = outcome_reports().map(|(node, report)| (node, line(report))).collect();
    for (line, mut nodes) in group_by_text(lines.iter().map(|(node, line)| (*node, line))) {
        nodes.sort();
        text += &format!("on {}: {line}\n", list(nodes));
    }
    if rollout.pause == Some(Pause::Canary) && rollout.is_active() {
        let other = if rollout.irreversible_passes > 0 { "stop" } else { "go back" };
        text += &format!(
            "Go on with `quorate rollout resume`, or {other} with `quorate rollout abort`.\n"
        );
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
    let verify = |(node, s): (_, &OutcomeReport)| {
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
        "rollbackFailure": rollout.rollback_fault,
        "verify": outcome_reports().map(verify).collect::<Vec<_>>(),
        "rejected": cluster_state.unreadable,
        "etcdRestored": cluster_state.restored,
    });
    Report::new("Rollout", json, text + &warnings(cluster_state))
}

/// Reports a rollout that has ended or stopped, with the exit code for its result.
pub async fn report_ended(master: &Master, rollout: &Rollout) -> Report {
    let cluster_state = master.cluster_state().await.unwrap_or_default();
    let report = describe(master, rollout, &cluster_state).await;
    let is_lost = |status: &NodeStatus| {
        status.phase == NodePhase::Stuck && !cluster_state.has_agent(&status.node)
    };
    let is_skipped = |status: &NodeStatus| status.phase == NodePhase::Done && status.note.is_some();
    let aborted = rollout.aborted_by.iter().map(|user| format!("{user} aborted it"));
    let undoing =
        rollout.rollback_fault.iter().map(|fault| format!("the rollback failed too: {fault}"));
    let stuck = rollout.notes(NodePhase::Stuck);
    let causes: Vec<_> =
        rollout.fault.iter().cloned().chain(aborted).chain(undoing).chain(stuck).collect();
    let (exit, advice) = match rollout.phase {
        Phase::Ended(End::Refused) if rollout.lock_timed_out && rollout.aborted_by.is_none() => {
            (Exit::LockBusy, "Nothing was changed.")
        }
        Phase::Ended(End::Refused) => (Exit::Refused, "Nothing was changed."),
        Phase::Ended(End::RolledBack) if rollout.nodes.iter().any(is_skipped) => (
            Exit::RolledBack,
            "Every master is back on its old configuration. A master whose agent was gone missed \
             the last check of all masters, so run `quorate health`.",
        ),
        Phase::Ended(End::RolledBack) => (
            Exit::RolledBack,
            "Every master is back on its old configuration, and that was verified.",
        ),
        Phase::Ended(End::Abandoned) => (
            Exit::NeedsPerson,
            "It ended with some masters changed. Run the same command again to change the others.",
        ),
        _ if rollout.nodes.iter().any(is_lost) => (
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
            let mut outcome_reports = rollout.nodes.iter().flat_map(|status| &status.outcomes);
            let has_outcomes = outcome_reports.clone().next().is_some();
            let silent = rollout.nodes.iter().find(|it| has_outcomes && is_skipped(it));
            let silent = silent
                .map(|it| format!("{} did not report its outcomes: its agent is gone", it.node));
            let missed = outcome_reports.find(|it| it.result == "not-seen");
            return match missed.map(|it| it.outcome.clone()).or(silent) {
                Some(missed) => report.with_error(
                    Exit::OutcomeNotSeen,
                    format!("{missed}\nThe change stays, and the masters are healthy."),
                ),
                None => report,
            };
        }
    };
    let own = |failure: &Failure| failure.who.change == rollout.change && failure.at >= rollout.at;
    let elsewhere = if rollout.is_active() {
        Vec::new()
    } else {
        shared_failure::advice(master, &cluster_state, own).await
    };
    report.with_error(exit, [causes, vec![advice.into()], elsewhere].concat().join("\n"))
}
