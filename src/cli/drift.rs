//! `drift`: whether this master still has the changes that were applied.

use serde_json::json;

use super::failure::{Exit, Failure};
use super::output::{BAD, FAINT, GOOD, Report, WARY, paint, table, tell, word};
use crate::cluster::Error;
use crate::list;
use crate::plan::drift::{Drift, Standing};
use crate::run::drift::{self, Wanted};
use crate::run::master::Master;

pub async fn wanted(master: &Master) -> Result<Vec<Wanted>, Failure> {
    let board = match master.board().await {
        Err(Error::Unavailable { .. } | Error::Setup(_)) => {
            tell("note: etcd does not answer, so only this master's own runs count\n");
            None
        }
        other => Some(other?),
    };
    Ok(drift::wanted(master, board.as_ref()).await?)
}

pub async fn drift(master: &Master) -> Result<Report, Failure> {
    let (node, verdicts) =
        (&master.settings.node, drift::compare(master, &wanted(master).await?).await?);
    let rows = |drift: &Drift| {
        let style = match drift.state {
            Standing::Holds => GOOD,
            Standing::Retired => FAINT,
            Standing::Unknown => WARY,
            Standing::Drifted => BAD,
        };
        let mut details = drift.details.iter().cloned();
        let first = [
            drift.change.clone(),
            paint(style, word(drift.state)),
            details.next().unwrap_or_default(),
        ];
        [first]
            .into_iter()
            .chain(details.map(|detail| [String::new(), String::new(), detail]))
            .collect::<Vec<_>>()
    };
    let text = match &verdicts.iter().flat_map(rows).collect::<Vec<_>>()[..] {
        [] => format!("no change has been applied to {node}\n"),
        rows => table(["CHANGE", "STATE", "DETAIL"], rows),
    };
    let report = Report::new("Drift", json!({"node": node, "changes": verdicts}), text);
    let lost = list(
        verdicts.iter().filter(|drift| drift.state >= Standing::Unknown).map(|drift| &drift.change),
    );
    if lost.is_empty() {
        return Ok(report);
    }
    if let Some(run) = master.store.damaged()?.iter().rfind(|run| run.may_have_changed()) {
        let message = format!("{node} is not known to have {lost}\n{}", run.advice());
        return Ok(report.failing(Exit::Refused, message).headed("drifted"));
    }
    let message = format!(
        "{node} is not known to have {lost}\n\
         Apply it again, or end the watch with `revert`, or with `rollout \
         revert` if it was rolled out."
    );
    Ok(report.failing(Exit::Refused, message).headed("drifted"))
}
