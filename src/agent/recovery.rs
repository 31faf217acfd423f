//! Recovering a run whose process is gone.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use super::status::RunSummary;
use super::{Agent, LOCK_TIMEOUT, never_cancelled};
use crate::engine::recovery::{self, OpenRun};
use crate::engine::steps::reconcile_files_at_boot;
use crate::host::{aside, process};
use crate::journal::etcd::recovery::Recovery;
use crate::journal::run::Run;
use crate::journal::store::{JournalFingerprint, LocalLock};
use crate::observe::master::Master;
use crate::operations::request::{ExecutionRequest, Task};
use crate::protocol::lock;
use crate::protocol::run::event::Fault;
use crate::protocol::run::state::Phase;

const POLL_INTERVAL: Duration = Duration::from_secs(5);
const NETWORK_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(600);

/// Makes an interrupted run's files consistent, but only while the kubelet and the components are
/// down. Later, a write would cause a restart, which only the run may do, after its checks.
pub(super) fn at_boot(agent: &Agent) {
    let settle = || {
        let master = agent.master()?;
        let nothing_runs = process::components(agent.env).is_empty()
            && !process::is_running(agent.env.processes, "kubelet");
        if let Some(_local_lock) = master.try_local_lock()?
            && nothing_runs
            && Recovery::unfinished(agent.env.fs, &master.settings.state_dir).is_none()
            && let Some(run) = master.store.open_run()?
            // A run of 0.2.0 that holds no host agent stopped may have ended already, and etcd
            // cannot be asked yet.
            && (!run.predates_end_markers || !recovery::held_agents(&master).is_empty())
        {
            reconcile_files_at_boot(master.profile(), run)?;
        }
        Ok::<_, Fault>(())
    };
    if let Err(fault) = settle() {
        tracing::error!("cannot look for an interrupted run: {}", fault.message);
    }
}

pub(super) async fn run_loop(agent: &Rc<Agent>) {
    let _ = tokio::time::timeout(NETWORK_TIMEOUT, await_network(agent)).await;
    let (mut pause, mut known) = (POLL_INTERVAL, None);
    loop {
        let recovered = recover_once(agent, &mut known).await;
        let failure = recovered.as_ref().err().map(|fault| fault.message.clone());
        let error = failure.or_else(|| known.as_ref()?.damage.clone());
        let earlier =
            std::mem::replace(&mut agent.status.borrow_mut().recovery_error, error.clone());
        error.iter().filter(|_| error != earlier).for_each(|error| tracing::warn!("{error}"));
        pause = match recovered {
            // Back off: each attempt adds to the journal, and the cause of the last failure may
            // persist.
            Ok(true) => MAX_RETRY_INTERVAL.min(pause * 2),
            Ok(false) | Err(_) => POLL_INTERVAL,
        };
        tokio::time::sleep(pause).await;
    }
}

/// The unit starts before the network is up, but a restart command needs the network. Also, only
/// etcd can tell whether a run of 0.2.0 is still open.
async fn await_network(agent: &Agent) {
    while let Ok(master) = agent.master()
        && let Ok(Some(run)) = master.store.open_run()
        && (run.predates_end_markers
            || !master.store.cached_members().iter().any(|it| it.is_local(agent.env.net)))
        && (!run.predates_end_markers || recovery::held_agents(&master).is_empty())
        && master.cluster_state().await.is_err()
    {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// A summary of the journals, cached until they change.
struct JournalSummary {
    stamp: JournalFingerprint,
    ended: BTreeSet<String>,
    /// A run is open, and does not wait for a person.
    has_interrupted_run: bool,
    /// A run is open, or may be.
    has_open_run: bool,
    damage: Option<String>,
    /// Whether etcd was reachable when the journals were last examined and cleaned up. `None` if
    /// they have not been yet.
    examined_with_etcd: Option<bool>,
}

impl JournalSummary {
    fn read(agent: &Agent, master: &Master, stamp: JournalFingerprint) -> Result<Self, Fault> {
        let scan = master.store.scan(|run| Some(RunSummary::of(run)))?;
        agent.status.borrow_mut().count_runs(&scan);
        let (ended, open): (Vec<_>, Vec<_>) =
            scan.runs.into_iter().partition(|run| matches!(run.phase, Phase::Ended(_)));
        let damaged = scan.damaged.iter().filter(|run| run.ended).map(|run| run.id.clone());
        Ok(Self {
            stamp,
            ended: ended.into_iter().map(|run| run.id).chain(damaged).collect(),
            has_interrupted_run: open.last().is_some_and(|run| run.phase != Phase::NeedsPerson),
            has_open_run: !open.is_empty() || scan.damaged.iter().any(|run| !run.ended),
            damage: scan.damaged.last().map(ToString::to_string),
            examined_with_etcd: None,
        })
    }
}

/// Returns whether a run was resumed.
async fn recover_once(agent: &Agent, known: &mut Option<JournalSummary>) -> Result<bool, Fault> {
    let master = agent.master()?;
    if !aside::find(agent.env.fs, &master.profile().manifests).is_empty() {
        master.try_local_lock()?;
    }
    // Ended runs never change. Skipping them keeps an idle poll cheap as the history grows.
    let settled = known.as_ref().filter(|known| known.damage.is_none()).map(|known| &known.ended);
    let stamp = master.store.fingerprint_without(settled.unwrap_or(&BTreeSet::new()));
    let known = match known.take().filter(|known| known.stamp == stamp) {
        Some(same) => known.insert(same),
        None => known.insert(JournalSummary::read(agent, &master, stamp)?),
    };
    let acknowledge =
        |cluster_state: &_| lock::acknowledge(cluster_state, &master.settings.node, &known.ended);
    let needs_acknowledgement = agent
        .status
        .borrow()
        .cluster_state
        .as_ref()
        .map(|cluster_state| !acknowledge(cluster_state).is_empty());
    let unexamined =
        master.store.exists() && known.examined_with_etcd != Some(needs_acknowledgement.is_some());
    let has_work = known.has_interrupted_run
        || unexamined
        || !known.has_open_run && needs_acknowledgement == Some(true);
    let Some(local_lock) = has_work.then(|| master.try_local_lock()).transpose()?.flatten() else {
        return Ok(false);
    };
    match recovery::find_open_run(&master, &local_lock).await? {
        OpenRun::Interrupted(run) if run.state.phase != Phase::NeedsPerson => {
            resume(agent, &master, &run, local_lock).await;
            return Ok(true);
        }
        OpenRun::Unconfirmed(run) => {
            return Err(Fault::refusal(recovery::unconfirmed_message(&run)));
        }
        OpenRun::Interrupted(_) | OpenRun::Damaged(_) => {}
        OpenRun::None if unexamined => recovery::clean_up_journals(&master, &local_lock).await,
        OpenRun::None => {
            // If etcd does not answer, the next poll tries again.
            let write = |cluster_state: &_| (acknowledge(cluster_state), ());
            let _ = async { master.state_store().await?.update(write).await }.await;
        }
    }
    *known = JournalSummary::read(agent, &master, std::mem::take(&mut known.stamp))?;
    known.examined_with_etcd = Some(needs_acknowledgement.is_some());
    agent.env.processes.trim_memory();
    Ok(false)
}

async fn resume(agent: &Agent, master: &Master, run: &Run, local_lock: LocalLock) {
    tracing::warn!(run = run.start.run, "recovering {}", run.start.goal.title());
    let task = Task::Resume {
        direction: run.state.default_recovery_direction(),
        run: run.start.run.clone(),
        allow_outage: false,
    };
    let request = ExecutionRequest::new(task, "agent:recovery", LOCK_TIMEOUT);
    let _ = agent.execute(master, request, local_lock, Rc::default(), never_cancelled()).await;
}
