//! `health`: every check of the control plane, as a table with a column for each master.

use std::time::Duration;

use indexmap::{IndexMap, IndexSet};
use serde_json::json;
use tokio::time::Instant;

use super::output::{BOLD, Exit, Report, columns, named_check_lines, paint, verdict_word};
use crate::checks::health::{self, Finding};
use crate::checks::{Verdict, journals};
use crate::list;
use crate::observe::control_plane::Depth;
use crate::observe::master::Master;
use crate::operations::drift;

pub async fn health(master: &Master, timeout: Duration, wait: Option<Duration>) -> Report {
    let began = Instant::now();
    let run_checks = async |depth| {
        let observed = master.observe(timeout, depth).await;
        let own = |check| Finding { master: Some(observed.masters[0].name.clone()), check };
        let drift = match depth {
            Depth::Thorough => {
                drift::check(master, observed.cluster_state.as_ref().ok(), timeout / 4).await
            }
            Depth::Quick => None,
        };
        health::evaluate(&observed)
            .into_iter()
            .chain(drift.map(|check| Finding { master: None, check }))
            .chain(journals::check(&master.store).map(own))
            .collect::<Vec<_>>()
    };
    let is_healthy = |findings: &[Finding]| !findings.iter().any(|finding| finding.check.blocks());
    let findings = loop {
        let is_last = wait.is_none_or(|wait| began.elapsed() >= wait);
        // Poll with quick checks, so an unhealthy etcd need not read all its data every second.
        if is_last || is_healthy(&run_checks(Depth::Quick).await) {
            let findings = run_checks(Depth::Thorough).await;
            if is_last || is_healthy(&findings) {
                break findings;
            }
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    };
    let mut masters: IndexSet<_> =
        findings.iter().filter_map(|finding| finding.master.as_deref()).collect();
    masters.sort();
    let blocking: IndexSet<_> =
        findings.iter().filter(|f| f.check.blocks()).map(|f| f.check.id.to_string()).collect();
    let json = json!({
        "node": master.settings.node,
        "healthy": blocking.is_empty(),
        "masters": masters,
        "checks": findings,
    });
    let report = Report::new("Health", json, text(&findings, &masters));
    if blocking.is_empty() {
        report
    } else {
        report.with_error(Exit::Refused, list(blocking)).with_error_prefix("not healthy")
    }
}

fn text(findings: &[Finding], masters: &IndexSet<&str>) -> String {
    let (mut grid, mut overall) = (IndexMap::<_, Vec<String>>::new(), Vec::new());
    for Finding { master, check } in findings {
        match master.as_deref().and_then(|name| masters.get_index_of(name)) {
            Some(column) => {
                grid.entry(check.id).or_insert_with(|| vec!["-".into(); masters.len()])[column] =
                    verdict_word(check.verdict)
            }
            None => overall.push(vec![
                check.id.to_string(),
                verdict_word(check.verdict),
                check.summary.clone(),
            ]),
        }
    }
    let heading =
        ["MASTER"].into_iter().chain(masters.iter().copied()).map(|title| paint(BOLD, title));
    let rows = grid.into_iter().map(|(name, cells)| [vec![name.to_string()], cells].concat());
    let grid: Vec<_> = [heading.collect()].into_iter().chain(rows).collect();

    let detail = |Finding { master, check }: &Finding| {
        let name = master
            .as_ref()
            .map_or(check.id.to_string(), |master| format!("{} on {master}", check.id));
        named_check_lines(&name, check)
    };
    let details: String =
        findings.iter().filter(|f| f.check.verdict != Verdict::Pass).map(detail).collect();
    format!(
        "{}\n{}{}{details}",
        columns(&grid),
        columns(&overall),
        if details.is_empty() { "" } else { "\n" }
    )
}
