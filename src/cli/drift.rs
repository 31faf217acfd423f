//! `drift`: checks that the masters still have the changes that they should have.

use serde_json::{Value, json};

use super::failure::Failure;
use super::output::{BAD, DIM, Exit, GOOD, Report, WARNING, paint, table, word};
use crate::list;
use crate::observe::master::Master;
use crate::operations::drift::NamedReport;
use crate::plan::drift::{Drift, DriftStatus};
use crate::protocol::drift_report::ChangeStatus;
use crate::text::group_by_text;

pub fn state_word(state: DriftStatus) -> String {
    let style = match state {
        DriftStatus::Holds => GOOD,
        DriftStatus::Retired | DriftStatus::Superseded => DIM,
        DriftStatus::Unknown => WARNING,
        DriftStatus::Drifted => BAD,
    };
    paint(style, word(state))
}

/// Each master's changes, or why they are not known.
pub fn masters_json(reports: &[NamedReport]) -> Value {
    let entry = |(node, report): &NamedReport| {
        let changes = report.as_ref().map_or(&[][..], |report| &report.changes);
        json!({"node": node, "changes": changes, "unknown": report.as_ref().err()})
    };
    reports.iter().map(entry).collect()
}

pub fn statuses(reports: &[NamedReport]) -> impl Iterator<Item = (&String, &ChangeStatus)> {
    let known = reports.iter().filter_map(|(node, report)| Some((node, report.as_ref().ok()?)));
    known.flat_map(|(node, report)| report.changes.iter().map(move |status| (node, status)))
}

pub fn unknown_masters(reports: &[NamedReport]) -> String {
    let reasons = reports.iter().filter_map(|(node, report)| Some((node, report.as_ref().err()?)));
    let line = |(reason, nodes)| {
        format!("{} {}: {reason}\n", paint(WARNING, "not known for"), list(nodes))
    };
    group_by_text(reasons).into_iter().map(line).collect()
}

/// With `all`, every master affects the exit code. Without it, only this master does, and other
/// masters are listed only if they have drifted.
pub async fn drift(master: &Master, all: bool) -> Result<Report, Failure> {
    let (node, (own, no_record)) = (&master.settings.node, master.own_report().await?);
    let verdicts: Vec<_> = own.changes.iter().map(|status| status.drift.clone()).collect();
    let mut reports = match (&no_record, all) {
        (Some(_), _) => Vec::new(),
        (None, true) => master.other_reports().await?,
        (None, false) => master.reports(&master.cluster_state().await?),
    };
    reports.push((node.clone(), Ok(own)));
    reports.sort_by(|a, b| a.0.cmp(&b.0));

    let shown =
        statuses(&reports).filter(|(of, it)| all || *of == node || it.drift.needs_attention());
    let mut folded = Vec::from_iter(group_by_text(
        shown.map(|(of, it)| (of, (&it.drift.change, it.drift.state, &it.drift.details))),
    ));
    folded.sort_by_key(|((change, ..), _)| *change);
    let mut rows = Vec::new();
    for ((change, state, details), nodes) in folded {
        let (first, more) =
            details.split_first().map_or((String::new(), &[][..]), |(a, b)| (a.clone(), b));
        rows.push([change.clone(), list(nodes), state_word(state), first]);
        rows.extend(
            more.iter().map(|detail| [String::new(), String::new(), String::new(), detail.clone()]),
        );
    }
    let mut text = match &rows[..] {
        [] => format!("no change is in force on {node}\n"),
        rows => table(["CHANGE", "ON", "STATE", "DETAIL"], rows),
    };
    text.extend(all.then(|| unknown_masters(&reports)));
    let json = json!({"node": node, "changes": verdicts, "masters": masters_json(&reports)});
    let report = Report::new("Drift", json, text);

    let counts = |of: &String| all || of == node;
    let lost = |changes: &[ChangeStatus]| {
        list(
            changes
                .iter()
                .map(|it| &it.drift)
                .filter(|it| Drift::needs_attention(it))
                .map(|it| &it.change),
        )
    };
    let lacking = reports.iter().filter(|(of, _)| counts(of));
    let lacking = lacking.map(|(of, report)| {
        (of, report.as_ref().map_or("its changes".into(), |it| lost(&it.changes)))
    });
    let lacking = group_by_text(lacking.filter(|(_, lost)| !lost.is_empty()));
    let mut lines: Vec<_> = lacking
        .into_iter()
        .map(|(lost, nodes)| format!("missing or unconfirmed on {}: {lost}", list(nodes)))
        .collect();
    if let Some(fault) = no_record {
        lines.push(format!(
            "the cluster's record cannot be read, so only changes from this master's own runs were checked\n{}",
            fault.message
        ));
        return Ok(report
            .with_error(Exit::Refused, lines.join("\n"))
            .with_error_prefix("not known"));
    } else if lines.is_empty() {
        return Ok(report);
    }
    lines.push(match master.store.damaged()?.iter().rfind(|run| run.may_have_changed()) {
        Some(run) => run.advice(),
        None => {
            "Run `quorate sync` to reapply the change, or `quorate rollout revert NAME` to remove it."
                .into()
        }
    });
    Ok(report.with_error(Exit::Refused, lines.join("\n")).with_error_prefix("drifted"))
}
