//! Drift reports: whether this master and the others still have the changes that they should.

use std::time::Duration;

use tokio::time::Instant;

use super::kubeadm;
use crate::checks::{Check, CheckId, Verdict};
use crate::journal::run::Run;
use crate::observe::master::Master;
use crate::observe::masters;
use crate::plan::desired::{Author, DesiredChange};
use crate::plan::drift::{self, Drift, DriftStatus};
use crate::plan::{Facts, diff};
use crate::protocol::drift_report::{ChangeStatus, MasterReport, RunReport};
use crate::protocol::records::ClusterState;
use crate::protocol::run::event::Fault;
use crate::protocol::run::state::Phase;
use crate::targets;

/// An agent reports a second after the record has changed.
const REPORT_TIMEOUT: Duration = Duration::from_secs(8);
const API_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_REPORTED_RUNS: usize = 10;
const MAX_DIFF_LENGTH: usize = 2000;

/// A master's report, or why there is none.
pub type NamedReport = (String, Result<MasterReport, String>);

pub async fn compare(
    master: &Master,
    changes: &[DesiredChange],
    facts: Option<&Facts>,
) -> Result<Vec<Drift>, Fault> {
    let mut verdicts = facts.map(|facts| drift::compare(changes, facts)).unwrap_or_default();
    kubeadm::note_config_map_drift(master, changes, &mut verdicts, API_TIMEOUT).await;
    master.store.damaged()?.iter().for_each(|run| run.mark_drift_unknown(&mut verdicts));
    Ok(verdicts)
}

/// Skips inspecting the host when there are no changes to compare.
pub async fn facts_for(master: &Master, changes: &[DesiredChange]) -> Result<Option<Facts>, Fault> {
    Ok(if changes.is_empty() { None } else { Some(targets::facts(master).await?) })
}

pub fn statuses(changes: &[DesiredChange], verdicts: &[Drift]) -> Vec<ChangeStatus> {
    let status = |drift: &Drift| {
        let named = changes.iter().enumerate().filter(|(_, it)| it.name() == drift.change);
        let current =
            named.filter(|(at, it)| !changes[at + 1..].iter().any(|later| later.replaces(it)));
        let mut own = current.map(|(_, desired)| &desired.provenance);
        let last = own.clone().next_back();
        ChangeStatus {
            drift: Drift { drifted: Vec::new(), ..drift.clone() },
            rolled_out: last.is_some() && own.all(|provenance| provenance.is_shared),
            set: last.and_then(|provenance| provenance.set.clone()),
            author: last.map(|provenance| provenance.author.clone()).unwrap_or_default(),
        }
    };
    verdicts.iter().map(status).collect()
}

pub fn run_reports(runs: &[Run]) -> Vec<RunReport> {
    let report = |run: &Run| {
        let (start, Phase::Ended(outcome)) = (&run.start, run.state.phase) else { return None };
        let done = run.load_edits().unwrap_or_default();
        let diffs = diff::masked(&done.files, &done.side_files, &done.permissions)
            .into_iter()
            .map(|(_, diff)| diff);
        Some(RunReport {
            run: start.run.clone(),
            action: start.goal.action().into(),
            change: run.name().into(),
            outcome: crate::word(outcome),
            author: Author {
                by: start.user.clone(),
                at: start.at,
                reason: start.options.reason.clone(),
            },
            diff: diff::truncate(diffs.collect(), MAX_DIFF_LENGTH, "`quorate history` there"),
        })
    };
    let own = runs.iter().rev().filter(|run| {
        run.start.rollout_position.is_none() && (run.state.touched || run.state.recorded)
    });
    let mut reports: Vec<_> = own.filter_map(report).take(MAX_REPORTED_RUNS).collect();
    reports.reverse();
    reports
}

impl Master {
    /// Builds this master's report now. The fault says why the cluster's record could not be read.
    pub async fn own_report(&self) -> Result<(MasterReport, Option<Fault>), Fault> {
        let record = self.record_if_reachable().await;
        let changes = self.desired(record.as_ref().ok())?.changes;
        let verdicts = compare(self, &changes, facts_for(self, &changes).await?.as_ref()).await?;
        let report = MasterReport {
            node: self.settings.node.clone(),
            record_version: record.iter().map(|record| record.rollouts.report_version()).collect(),
            changes: statuses(&changes, &verdicts),
            runs: run_reports(&self.store.changes()?),
        };
        Ok((report, record.err()))
    }

    /// The other masters' reports, by name. Waits for agents to report on the current record.
    pub async fn other_reports(&self) -> Result<Vec<NamedReport>, Fault> {
        let (began, mut cluster_state) = (Instant::now(), self.cluster_state().await?);
        while began.elapsed() < REPORT_TIMEOUT
            && self.reports(&cluster_state).iter().any(|(_, it)| it.is_err())
        {
            tokio::time::sleep(Duration::from_millis(250)).await;
            cluster_state = self.cluster_state().await?;
        }
        let mut reports = self.reports(&cluster_state);
        let peers = masters::find(&self.node().await).await.unwrap_or_default().peers;
        let has_agent = |peer: &masters::Peer| {
            cluster_state
                .agents
                .iter()
                .any(|it| it.node == peer.name || it.address == Some(peer.address))
        };
        let without_agent = peers.into_iter().filter(|peer| !has_agent(peer));
        reports.extend(without_agent.map(|peer| (peer.name, Err("it has no live agent".into()))));
        reports.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(reports)
    }

    /// The reports that the other live agents have published for the current record.
    pub fn reports(&self, cluster_state: &ClusterState) -> Vec<NamedReport> {
        let record = cluster_state.rollouts.report_version();
        let report = |node: &String| {
            let found = cluster_state
                .reports
                .iter()
                .find(|it| it.node == *node && it.record_version == record);
            found
                .cloned()
                .ok_or("its agent has not reported; it may be in the middle of a run".into())
        };
        let others = cluster_state.agents.iter().filter(|agent| agent.node != self.settings.node);
        others.map(|agent| (agent.node.clone(), report(&agent.node))).collect()
    }
}

/// For `health` and `doctor`: inspects this master now, and uses the others' last reports.
/// Returns `None` if no change is in force.
pub async fn check(
    master: &Master,
    cluster_state: Option<&ClusterState>,
    within: Duration,
) -> Option<Check> {
    let began = Instant::now();
    let files = tokio::time::timeout(within, async {
        let record = match cluster_state.and_then(|cluster_state| {
            Some((cluster_state.readable_rollouts().ok()?, cluster_state))
        }) {
            Some((rollouts, cluster_state)) => {
                master.record_of(rollouts, cluster_state.ever_restored).await.ok()
            }
            None => None,
        };
        let changes = master.desired(record.as_ref()).ok()?.changes;
        let facts = facts_for(master, &changes).await.ok()?;
        Some((facts.map(|facts| drift::compare(&changes, &facts)).unwrap_or_default(), changes))
    });
    let Some((mut own, changes)) = files.await.ok().flatten() else {
        let summary = "this master could not be compared with its changes";
        return Some(
            Check::new(CheckId::Drift, Verdict::Warn, summary).next("Run `quorate drift`."),
        );
    };
    kubeadm::note_config_map_drift(
        master,
        &changes,
        &mut own,
        within.saturating_sub(began.elapsed()),
    )
    .await;
    let own = own.into_iter().map(|it| (master.settings.node.clone(), it));
    let others = cluster_state
        .into_iter()
        .flat_map(|cluster_state| master.reports(cluster_state))
        .flat_map(|(_, report)| report);
    let others = others
        .flat_map(|it| it.changes.into_iter().map(move |status| (it.node.clone(), status.drift)));
    let rolling =
        cluster_state.and_then(|cluster_state| cluster_state.rollouts.active_unless_dry_run());
    let all: Vec<_> = own
        .chain(others)
        .filter(|(_, it)| rolling.is_none_or(|r| !r.concerns(&it.change)))
        .collect();
    all.first()?;
    let drifted = all.iter().filter(|(_, drift)| drift.state == DriftStatus::Drifted);
    let lines =
        crate::group_by_text(drifted.map(|(node, it)| (node, (&it.change, it.details.join("; ")))));
    let line =
        |((change, details), nodes)| format!("{change} on {}: {details}", crate::list(nodes));
    Some(match lines.is_empty() {
        true => Check::new(CheckId::Drift, Verdict::Pass, "no change is known to have drifted"),
        false => Check::new(CheckId::Drift, Verdict::Warn, "a change is no longer in force")
            .evidence(lines.into_iter().map(line))
            .next("Run `quorate sync` to put it back."),
    })
}
