//! Scans this master for drift from the changes that it should have, and reports or repairs it.

mod file_watch;
mod kubeadm;
mod lost_to_installer;
mod migrate;
pub(super) mod repair;

use std::rc::Rc;
use std::time::Duration;

use file_watch::Watch;
use lost_to_installer::DroppedSettings;
use tokio::time::{sleep, timeout};

use super::Agent;
use super::notifications::Notification;
use crate::journal::store::JournalFingerprint;
use crate::observe::desired::ClusterRecord;
use crate::observe::master::Master;
use crate::operations::drift;
use crate::plan::desired::DesiredChange;
use crate::plan::drift::{Drift, DriftStatus};
use crate::protocol::drift_report::{MasterReport, RunReport};
use crate::protocol::records::{ClusterState, Write};
use crate::protocol::run::event::Fault;
use repair::Repairer;

/// Gives a tool that writes a file in several steps time to finish.
const DEBOUNCE: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_secs(3);

/// The changes that this master should have, which only a run or a rollout alters.
struct DesiredCache {
    stamp: JournalFingerprint,
    /// The version of the cluster's record of changes, if etcd answered.
    version: Option<String>,
    record: Option<ClusterRecord>,
    changes: Vec<DesiredChange>,
    runs: Vec<RunReport>,
}

#[derive(Default)]
struct Scanner {
    watch: Watch,
    cache: Option<DesiredCache>,
    repairer: Repairer,
    kubeadm: kubeadm::KubeadmSync,
}

pub(super) async fn run_loop(agent: &Rc<Agent>) {
    let (mut scanner, mut logged_error) = (Scanner::default(), String::new());
    loop {
        sleep(DEBOUNCE).await;
        let Ok(master) = agent.master() else {
            sleep(RETRY_INTERVAL).await;
            continue;
        };
        let pause = match scanner.scan(agent, &master).await {
            Ok(true) => master.settings.agent.rescan(),
            Ok(false) => RETRY_INTERVAL,
            Err(fault) => {
                if fault.message != logged_error {
                    tracing::warn!("cannot look for drift: {}", fault.message);
                }
                logged_error = fault.message;
                // Mark the last report as stale, so that it is not mistaken for a current one.
                agent
                    .status
                    .borrow_mut()
                    .drift_report
                    .iter_mut()
                    .for_each(|it| it.record_version.clear());
                publish(agent, &master).await;
                master.settings.agent.rescan().min(RETRY_INTERVAL * 5)
            }
        };
        // A scan follows every run, and uses more memory than anything else an idle agent does.
        agent.env.processes.trim_memory();
        let _ = timeout(pause, agent.rescan.notified()).await;
    }
}

/// Changes whenever the cluster state would alter a scan's result, even if no file has changed.
pub(super) fn scan_version(cluster_state: &ClusterState) -> String {
    let active = cluster_state.rollouts.active_unless_dry_run();
    cluster_state.rollouts.report_version() + active.map_or("", |rollout| &rollout.id)
}

impl Scanner {
    /// `false` while quorate itself is changing the files.
    async fn scan(&mut self, agent: &Agent, master: &Master) -> Result<bool, Fault> {
        let (stamp, cluster_state) =
            (master.store.fingerprint(), agent.status.borrow().cluster_state.clone());
        let version = cluster_state.as_ref().map(scan_version);
        let old = self.cache.take();
        self.watch.renew(agent, master, old.iter().flat_map(|known| &known.changes));
        let known = match old.filter(|known| known.stamp == stamp && known.version == version) {
            Some(same) => self.cache.insert(same),
            None if master.store.open_run()?.is_some() => return Ok(false),
            None => {
                let known = self
                    .cache
                    .insert(DesiredCache::load(master, stamp, cluster_state.as_ref()).await?);
                self.watch.renew(agent, master, &known.changes);
                known
            }
        };
        let written = self.watch.installer_writes();
        let facts = drift::facts_for(master, &known.changes).await?;
        if self.watch.find_edited_files(&known.changes, facts.as_ref()) {
            self.watch.renew(agent, master, &known.changes);
        }
        let mut verdicts = drift::compare(master, &known.changes, facts.as_ref()).await?;
        if master.store.fingerprint() != known.stamp {
            return Ok(false);
        }
        let all = verdicts.clone();
        let rolling = cluster_state
            .iter()
            .filter_map(|cluster_state| cluster_state.rollouts.active_unless_dry_run());
        let rolling: Vec<_> = rolling.collect();
        verdicts.retain(|drift| !rolling.iter().any(|rollout| rollout.concerns(&drift.change)));
        let old = std::mem::replace(&mut agent.status.borrow_mut().drift, verdicts.clone());
        verdicts
            .iter()
            .filter_map(|new| state_change_notification(&old, new))
            .for_each(|notice| notice.send(agent));

        let Some(record) = &known.record else { return Ok(true) };
        agent.status.borrow_mut().drift_report = Some(MasterReport {
            node: master.settings.node.clone(),
            record_version: record.rollouts.report_version(),
            changes: drift::statuses(&known.changes, &all),
            runs: known.runs.clone(),
        });
        publish(agent, master).await;
        let dropped =
            DroppedSettings::update(master, &known.changes, &all, facts.as_ref(), &written)?;
        if all.iter().all(|drift| drift.state != DriftStatus::Unknown) {
            self.watch.forget(&written);
        }
        if rolling.is_empty() {
            migrate::share_earlier_rollouts(master, record, &known.changes).await?;
            self.kubeadm.sync(master, record, &known.changes, facts.as_ref(), &all).await;
        }
        self.repairer.repair_if_due(agent, master, &known.changes, &dropped).await;
        Ok(true)
    }
}

impl DesiredCache {
    async fn load(
        master: &Master,
        stamp: JournalFingerprint,
        cluster_state: Option<&ClusterState>,
    ) -> Result<Self, Fault> {
        let record = match cluster_state {
            Some(cluster_state) => Some(
                master
                    .record_of(cluster_state.readable_rollouts()?, cluster_state.ever_restored)
                    .await?,
            ),
            None => None,
        };
        let changes = master.desired(record.as_ref())?.changes;
        let runs = drift::run_reports(&master.store.changes()?);
        Ok(Self { stamp, version: cluster_state.map(scan_version), record, changes, runs })
    }
}

/// Writes this master's report, unless etcd already has it. If that fails, the next call retries.
pub(super) async fn publish(agent: &Agent, master: &Master) {
    let lease = agent.presence.borrow().as_ref().map(|presence| presence.lease());
    let report = {
        let status = agent.status.borrow();
        let is_unpublished = |it: &MasterReport| {
            status.cluster_state.iter().any(|state| !state.reports.contains(it))
        };
        status.drift_report.clone().filter(is_unpublished)
    };
    if let (Some((report, lease)), Ok(state_store)) =
        (report.zip(lease), master.state_store().await)
    {
        let write = |cluster_state: &ClusterState| {
            let write = Write::Report { report: report.clone(), lease };
            (Vec::from_iter((!cluster_state.reports.contains(&report)).then_some(write)), ())
        };
        let _ = state_store.update(write).await;
    }
}

fn state_change_notification(old: &[Drift], new: &Drift) -> Option<Notification> {
    let was = old.iter().find(|old| old.change == new.change).map(|old| old.state);
    let (name, details) = (&new.change, new.details.join("; "));
    match (was, new.state) {
        _ if was == Some(new.state) => None,
        (_, DriftStatus::Drifted) => {
            Some(Notification::warning("Drifted", name, &format!("{name} has drifted: {details}")))
        }
        (Some(_), DriftStatus::Retired) => {
            Some(Notification::normal("Retired", name, &format!("{name} is retired: {details}")))
        }
        (Some(DriftStatus::Drifted), DriftStatus::Holds) => {
            Some(Notification::normal("DriftEnded", name, &format!("{name} is no longer drifted")))
        }
        _ => None,
    }
}
