//! `prepare-removal`: run by the package before it removes the binary. Only quorate can release
//! the lock and restart the host agents, so removal is refused while a run holds them.

use std::path::Path;
use std::time::Duration;

use serde_json::json;

use super::args::SessionArgs;
use super::failure::Failure;
use super::output::{Exit, Report};
use super::run::{acknowledge, open_run};
use super::session::CliSession;
use crate::host::detect;
use crate::journal::etcd::recovery::Recovery;
use crate::journal::store::{LocalLock, RunStore};
use crate::observe::master::Master;
use crate::operations::request::OutcomeWait;
use crate::ports::Env;
use crate::ports::units::UnitState;

const UNIT: &str = "quorate.service";

pub async fn prepare(env: Env, config_dir: &Path, wait: Duration) -> Result<Report, Failure> {
    let store =
        RunStore::new(env, detect::config(env.fs, config_dir).map_err(Failure::input)?.state_dir());
    // A host that is not a master, or is no longer one, has nothing to finish.
    let _local_lock = match detect::settings(env, config_dir) {
        Ok(settings) => Some(finish_work(&Master::new(env, settings), wait).await?),
        Err(_) => None,
    };
    if let Some(run) = store.open_run()? {
        let held = run.state.agents.as_ref().map_or("", |_| " and restart the host agents");
        return Err(refusal(format!(
            "run {} has not ended, and only quorate can release the lock{held}\n\
             See `quorate status`, and end it with `quorate recover`.\n\
             If this host has left the cluster for good, delete {}.",
            run.start.run,
            run.directory.display()
        )));
    }
    if env.fs.is_dir(Path::new("/run/systemd/system"))
        && env.units.state(UNIT).await? != UnitState::Missing
    {
        env.units.stop(UNIT, Duration::from_secs(120)).await?;
    }
    Ok(Report::new("Removal", json!({}), "no run is open, and the agent is stopped\n".into()))
}

/// Finishes an interrupted run. Returns the local lock, which keeps any other run from starting.
async fn finish_work(master: &Master, wait: Duration) -> Result<LocalLock, Failure> {
    require_no_rollout(master).await?;
    let session = CliSession::new(master, &SessionArgs { yes: true, lock_wait: wait })?;
    let mut local_lock = session.await_local_lock().await?;
    if let Some(recovery) = Recovery::unfinished(master.env.fs, &master.settings.state_dir) {
        let file = master.settings.state_dir.join("etcd");
        return Err(refusal(format!(
            "{recovery}\nIf this host has left the cluster for good, delete recovery.json in {}.",
            file.display()
        )));
    }
    let open =
        open_run(master, &local_lock, false).await.map_err(|failure| refusal(failure.message))?;
    if let Some(run) = open.filter(|run| !run.state.is_stuck()) {
        let task =
            session.confirm_resume(&run, run.state.default_recovery_direction(), false).await?;
        session.submit(task, local_lock, OutcomeWait::Skip).await?;
        local_lock = session.await_local_lock().await?;
    }
    require_no_rollout(master).await?;
    if master.store.open_run()?.is_none() {
        acknowledge(master).await?;
    }
    Ok(local_lock)
}

/// Passes if etcd is unreachable: there is no way to check, and a rollout reports a missing agent.
async fn require_no_rollout(master: &Master) -> Result<(), Failure> {
    let cluster_state = master.cluster_state().await.unwrap_or_default();
    match cluster_state.rollouts.active() {
        Some(rollout) if rollout.nodes.iter().any(|status| status.node == master.settings.node) => {
            Err(refusal(format!(
                "rollout {} of {} needs this master's agent to continue or to roll back\n\
                 Let it end, or run `quorate rollout abort`.",
                rollout.id,
                rollout.title()
            )))
        }
        _ => Ok(()),
    }
}

fn refusal(message: String) -> Failure {
    Failure::new(Exit::Refused, message)
}
