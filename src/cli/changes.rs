//! `changes`: lists the changes in effect on each master, or prints one as a change file.

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::change::as_yaml;
use super::drift::{masters_json, state_word, statuses, unknown_masters};
use super::failure::Failure;
use super::output::{DIM, Exit, Report, columns, paint};
use super::request;
use crate::observe::master::Master;
use crate::plan::secrets;

pub async fn list(master: &Master) -> Result<Report, Failure> {
    let (own, no_record) = master.own_report().await?;
    no_record.map_or(Ok(()), |fault| Err(Failure::new(Exit::Refused, fault.message)))?;
    let mut reports = master.other_reports().await?;
    reports.push((own.node.clone(), Ok(own)));
    reports.sort_by(|a, b| a.0.cmp(&b.0));

    let mut by_name = IndexMap::<_, Vec<_>>::new();
    statuses(&reports)
        .for_each(|(node, it)| by_name.entry(&it.drift.change).or_default().push((node, it)));
    by_name.sort_keys();
    let nodes = || reports.iter().map(|(node, _)| node.as_str());
    let heading = ["CHANGE"].into_iter().chain(nodes()).chain(["SET", "SINCE", "BY", "REASON"]);
    let mut rows = vec![heading.map(|title| paint(DIM, title)).collect()];
    for (name, found) in &by_name {
        let states =
            reports.iter().map(|(node, report)| match found.iter().find(|(of, _)| *of == node) {
                Some((_, it)) => {
                    state_word(it.drift.state) + if it.rolled_out { "" } else { " (applied)" }
                }
                None => if report.is_ok() { "-" } else { "?" }.into(),
            });
        let Some((_, last)) = found.iter().max_by_key(|(_, it)| it.author.at) else { continue };
        let (set, author) = (last.set.clone().unwrap_or_default(), last.author.clone());
        let about =
            [set, format!("{:.0}", author.at), author.by, author.reason.unwrap_or_default()];
        rows.push([(*name).clone()].into_iter().chain(states).chain(about).collect());
    }
    let text = if by_name.is_empty() { "no change is in force\n".into() } else { columns(&rows) };
    Ok(Report::new(
        "Changes",
        json!({"masters": masters_json(&reports)}),
        text + &unknown_masters(&reports),
    ))
}

/// A change that was extended under the same name prints as several documents; later ones win.
pub async fn print(master: &Master, name: &str) -> Result<Report, Failure> {
    let changes = master.desired(Some(&master.record().await?))?.changes;
    let named = changes.iter().enumerate().filter(|(_, it)| it.name() == name);
    let current =
        named.filter(|(at, it)| !changes[at + 1..].iter().any(|later| later.replaces(it)));
    let mut documents: Vec<Value> =
        current.map(|(_, it)| secrets::masked_document(&it.given)).collect();
    documents.dedup();
    if documents.is_empty() {
        return Err(request::unknown_change(name, "is not in force on this master", &changes));
    }
    let text = as_yaml(&documents)?;
    Ok(Report::new("Change", json!({"name": name, "documents": documents}), text).verbatim())
}
