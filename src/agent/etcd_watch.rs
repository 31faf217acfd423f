//! Remembers etcd's members, stops a member that a restore has replaced, and notes the last backup.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Agent;
use super::notifications::Notification;
use crate::engine::progress_log::Silent;
use crate::journal::etcd::backups;
use crate::operations::etcd::survey::Survey;
use crate::operations::etcd::{Context, replaced};
use crate::protocol::run::event::Fault;

/// An old member most often returns with its host, so the agent looks more often after its start.
const EARLY: Duration = Duration::from_secs(120);
const EARLY_INTERVAL: Duration = Duration::from_secs(5);
const INTERVAL: Duration = Duration::from_secs(30);

pub(super) async fn run_loop(agent: &Agent) {
    let (began, mut logged) = (Instant::now(), None);
    loop {
        let error = Box::pin(look(agent)).await.err().map(|fault| fault.message);
        error
            .iter()
            .filter(|_| error != logged)
            .for_each(|it| tracing::warn!("cannot watch etcd's members: {it}"));
        logged = error;
        sleep(if began.elapsed() < EARLY { EARLY_INTERVAL } else { INTERVAL }).await;
    }
}

async fn look(agent: &Agent) -> Result<(), Fault> {
    let master = agent.master()?;
    agent.status.borrow_mut().last_backup =
        backups::last_proven(agent.env, &master.settings.backup_directory());
    let survey = Survey::take(&master, &[]).await?;
    let Some(by) = survey.replaced_by(agent.env.net) else { return survey.remember(&master) };
    let Some(_local_lock) = master.try_local_lock()? else { return Ok(()) };
    // A rejoin may have ended since the first look.
    let survey = Survey::take(&master, &[]).await?;
    if survey.replaced_by(agent.env.net).is_some()
        && replaced::stop(&Context::unattended(&master, &Silent), &survey, by).await?
    {
        let message = format!(
            "etcd was restored on {by}, so the control plane here is stopped; run `quorate etcd rejoin`"
        );
        Notification::warning("EtcdMemberReplaced", "", &message).send(agent);
    }
    Ok(())
}
