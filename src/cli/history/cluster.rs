//! `history --all`: lists the rollouts, and each master's runs outside rollouts.

use serde::Serialize;
use serde_json::json;

use crate::cli::drift::unknown_masters;
use crate::cli::failure::Failure;
use crate::cli::output::{BOLD, Exit, Report, paint, paint_diff, table};
use crate::cli::rollout::result;
use crate::list;
use crate::observe::master::Master;
use crate::plan::desired::Author;
use crate::protocol::rollout::Rollout;

#[derive(Serialize)]
struct Entry {
    /// A rollout ID or a run ID.
    id: String,
    masters: Vec<String>,
    action: String,
    change: String,
    outcome: String,
    #[serde(flatten)]
    author: Author,
    diff: String,
}

/// With an `id`, shows only that entry, including its diff.
pub async fn history(master: &Master, id: Option<&str>) -> Result<Report, Failure> {
    let (cluster_state, mut entries) = (master.cluster_state().await?, Vec::new());
    let is_chosen = |own: &str| id.is_none_or(|id| id == own);
    let rollouts = cluster_state.readable_rollouts()?.recent.iter().filter(|it| is_chosen(&it.id));
    for rollout in rollouts.filter(|it| id.is_some() || !it.options.dry_run) {
        entries.push(rollout_entry(master, rollout).await);
    }
    let mut reports = master.other_reports().await?;
    reports.push((master.settings.node.clone(), Ok(master.own_report().await?.0)));
    for report in reports.iter().filter_map(|(_, report)| report.clone().ok()) {
        entries.extend(report.runs.into_iter().filter(|it| is_chosen(&it.run)).map(|run| Entry {
            id: run.run,
            masters: vec![report.node.clone()],
            action: run.action,
            change: run.change,
            outcome: run.outcome,
            author: run.author,
            diff: run.diff,
        }));
    }
    entries.sort_by_key(|entry| entry.author.at);
    let text = match (id, &entries[..]) {
        (Some(id), []) => {
            return Err(Failure::new(
                Exit::Usage,
                format!("there is no run or rollout {id}; see `quorate history --all`"),
            ));
        }
        (Some(_), [entry, ..]) => detail(entry),
        (None, []) => "nothing has been changed\n".to_owned() + &unknown_masters(&reports),
        (None, _) => {
            let heading = ["ID", "WHEN", "BY", "ACTION", "CHANGE", "ON", "OUTCOME", "REASON"];
            table(heading, &Vec::from_iter(entries.iter().map(row))) + &unknown_masters(&reports)
        }
    };
    let unknown =
        Vec::from_iter(reports.iter().filter(|(_, it)| it.is_err()).map(|(node, _)| node));
    Ok(Report::new("ClusterHistory", json!({"entries": entries, "unknownMasters": unknown}), text))
}

async fn rollout_entry(master: &Master, rollout: &Rollout) -> Entry {
    let folded = result::format_plans(rollout, &result::plans(master, rollout).await);
    let mut masters = Vec::from_iter(rollout.nodes.iter().map(|status| status.node.clone()));
    masters.sort();
    Entry {
        id: rollout.id.clone(),
        masters,
        action: if rollout.reverts { "rollout revert" } else { "rollout" }.into(),
        change: rollout.change.clone(),
        outcome: rollout.state().to_string(),
        author: Author { by: rollout.by.clone(), at: rollout.at, reason: rollout.reason.clone() },
        diff: anstream::adapter::strip_str(&folded).to_string(),
    }
}

fn row(Entry { id, masters, action, change, outcome, author, .. }: &Entry) -> [String; 8] {
    let (when, reason) = (format!("{:.0}", author.at), author.reason.clone().unwrap_or_default());
    [
        id.clone(),
        when,
        author.by.clone(),
        action.clone(),
        change.clone(),
        list(masters),
        outcome.clone(),
        reason,
    ]
}

fn detail(Entry { id, masters, action, change, outcome, author, diff }: &Entry) -> String {
    let (by, at, on) = (&author.by, author.at, list(masters));
    let heading = format!("{id}: {action} of {change} on {on}, by {by} at {at:.0}: {outcome}");
    let reason: String = author.reason.iter().map(|reason| format!("reason: {reason}\n")).collect();
    format!("{}\n{reason}\n{}", paint(BOLD, heading), paint_diff(diff))
}
