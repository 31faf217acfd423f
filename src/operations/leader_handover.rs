//! Stopping the leader on this master, so that another copy can win the election. No file changes,
//! the kubelet starts the same container again, and there is nothing to undo.

use async_trait::async_trait;
use tokio::time::{Instant, sleep};

use crate::change::Component;
use crate::engine::steps::{Executor, Operation, POLL_INTERVAL, format_duration};
use crate::journal::run::Run;
use crate::observe::election::LeaderEvidence;
use crate::observe::master::Master;
use crate::observe::proposal::Proposal;
use crate::ports::Signal;
use crate::protocol::run::event::{Cause, Direction, Event, Fault, Step};

pub struct HandOver(pub Component);

#[async_trait(?Send)]
impl Operation for HandOver {
    async fn plan(&self, master: &Master, _: bool) -> Result<Proposal, Fault> {
        Ok(Proposal::disrupting(master, [self.0]))
    }

    fn changes_master(&self) -> bool {
        false
    }

    fn label(&self, step: Step, run: &Run, usual: Option<String>) -> Option<String> {
        match (step, run.state.direction) {
            (Step::Restart, Direction::Forward) => Some(format!("stop the {} leader", self.0)),
            (Step::Verify, Direction::Forward) => Some(format!("wait for {} to return", self.0)),
            (Step::Write | Step::Restart | Step::Verify, _) => None,
            _ => usual,
        }
    }

    async fn write(&self, _: &mut Executor<'_>, _: &mut Run) -> Result<(), Fault> {
        Ok(())
    }

    async fn restart(&self, executor: &mut Executor<'_>, run: &mut Run) -> Result<(), Fault> {
        match run.state.direction {
            Direction::Forward if !run.state.disrupted => stop_leader(executor, run, self.0).await,
            _ => Ok(()),
        }
    }

    async fn verify(&self, executor: &mut Executor<'_>, run: &mut Run) -> Result<(), Fault> {
        match run.state.direction {
            Direction::Forward => await_restart(executor, self.0).await,
            Direction::Undo => Ok(()),
        }
    }
}

async fn stop_leader(
    executor: &mut Executor<'_>,
    run: &mut Run,
    component: Component,
) -> Result<(), Fault> {
    executor.await_safe_to_disrupt(run, Step::Restart).await?;
    let node = executor.master.node().await;
    let certain = node.leadership(component, LeaderEvidence::Metrics).await;
    let process = match &certain {
        Some(leadership) => Some(leadership.process.clone()),
        None => {
            node.leadership(component, LeaderEvidence::MetricsOrHostName).await.map(|l| l.process)
        }
    };
    let process = process.ok_or_else(|| {
        Fault::new(Cause::NothingToDo, format!("{component} no longer leads here"))
    })?;
    run.record(Event::Disrupting)?;
    process.signal(Signal::SIGTERM);
    let (began, grace) = (
        Instant::now(),
        node.live_manifests.find(component).map(|(pod, _)| pod.termination_grace_period()),
    );
    while process.is_alive() && Some(began.elapsed()) < grace {
        sleep(POLL_INTERVAL / 5).await;
    }
    process.signal(Signal::SIGKILL);
    let releases = executor.profile().gap.as_ref().is_none_or(|gap| gap.release_lease);
    if let Some(leadership) = certain.filter(|_| releases) {
        leadership.release(&node).await;
    }
    Ok(())
}

async fn await_restart(executor: &Executor<'_>, component: Component) -> Result<(), Fault> {
    let (began, limit) = (Instant::now(), executor.timeouts().verify);
    while let Err(reason) =
        executor.master.node().await.component_status(component).await.check_running_as_intended()
    {
        if began.elapsed() >= limit {
            let message =
                format!("{component} was not back after {}: {reason}", format_duration(limit));
            return Err(Fault::new(Cause::Error, message));
        }
        executor.log.detail(&reason);
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}
