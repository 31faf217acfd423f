//! The service on each master. It keeps no important state in memory, so it can be killed at any
//! time, and it recovers when it starts.

mod absent_master;
mod answers;
pub mod client;
mod drift;
mod encryption;
mod etcd_watch;
mod hook;
mod metrics;
#[cfg(test)]
mod model_check;
mod notifications;
pub mod participants;
mod progress_buffer;
mod recovery;
mod rollout_worker;
mod scheduled_run;
mod scheduler;
pub mod shared_failure;
mod socket;
mod start_conditions;
mod state_watch;
mod status;

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use notifications::Notification;
use progress_buffer::ProgressBuffer;
use sd_notify::NotifyState;
use status::AgentStatus;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::sync::watch::Receiver;

use self::socket::Socket;
use crate::cluster::presence::Presence;
use crate::host::{self, detect};
use crate::journal::store::LocalLock;
use crate::observe::master::Master;
use crate::observe::proposal::refused;
use crate::operations::request::{ExecutionRequest, ExecutionResult, RunError};
use crate::ports::Env;
use crate::protocol::run::event::Fault;

/// The same as the default of `--lock-wait`.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3600);

pub struct Agent {
    env: Env,
    config_dir: PathBuf,
    /// The progress of the newest run.
    progress: RefCell<Rc<ProgressBuffer>>,
    status: RefCell<AgentStatus>,
    presence: RefCell<Option<Presence>>,
    /// Notified to start a drift scan.
    rescan: Arc<Notify>,
}

/// Runs the agent until a signal stops it.
pub async fn serve(env: Env, config_dir: PathBuf) -> Result<(), host::Error> {
    // A panic in one task aborts the process, so that a partly working agent does not look healthy.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    let listen = |kind| signal(kind).map_err(host::Error::io("listen for", Path::new("signals")));
    let (mut terminate, mut interrupt) =
        (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let mut hangup = listen(SignalKind::hangup())?;
    let (agent, socket) = Agent::start(env, config_dir)?;
    // The kubelet and the host agents do not start until this unit is ready.
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    let reloaded = async {
        hangup.recv().await;
        agent.await_idle().await;
    };
    tokio::select! {
        biased;
        () = agent.run(socket) => {}
        () = metrics::run_loop(&agent) => {}
        () = agent.heartbeat() => {}
        // systemd starts the new binary well before this one's etcd lease expires, so no rollout
        // counts this master as absent.
        () = reloaded => return Ok(()),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    agent.stop().await;
    Ok(())
}

/// Each task opens its own `Master`, so that it uses the current configuration and certificates.
fn open_master(env: Env, config_dir: &Path) -> Result<Master, Fault> {
    let settings = detect::settings(env, config_dir).map_err(|error| refused(&error))?;
    Ok(Master::new(env, settings))
}

impl Agent {
    /// Returns once the files of an interrupted run are consistent.
    pub fn start(env: Env, config_dir: PathBuf) -> Result<(Rc<Self>, Socket), host::Error> {
        let socket = socket::bind(env)?;
        let agent = Rc::new(Self {
            env,
            config_dir,
            progress: RefCell::default(),
            status: RefCell::default(),
            presence: RefCell::default(),
            rescan: Arc::default(),
        });
        recovery::at_boot(&agent);
        Ok((agent, socket))
    }

    /// All that the agent does, apart from reporting to systemd and Prometheus. It never returns.
    pub async fn run(self: &Rc<Self>, socket: Socket) {
        // Each is a task of its own, so that it is polled only when it has something to do.
        let mut tasks = FuturesUnordered::from_iter([
            socket::serve(self, socket).boxed_local(),
            recovery::run_loop(self).boxed_local(),
            state_watch::run_loop(self).boxed_local(),
            absent_master::run_loop(self).boxed_local(),
            drift::run_loop(self).boxed_local(),
            encryption::run_loop(self).boxed_local(),
            etcd_watch::run_loop(self).boxed_local(),
            shared_failure::run_loop(self).boxed_local(),
            scheduler::run_loop(self).boxed_local(),
        ]);
        tasks.next().await;
    }

    pub async fn stop(&self) {
        // Skipped during a run, which must not continue while this waits for etcd.
        if let Some(presence) =
            self.presence.take().filter(|_| !self.progress.borrow().is_running())
        {
            presence.withdraw().await;
        }
    }

    fn master(&self) -> Result<Master, Fault> {
        let master = open_master(self.env, &self.config_dir);
        self.status.borrow_mut().config_error =
            master.as_ref().err().map(|fault| fault.message.clone());
        master
    }

    async fn execute(
        &self,
        master: &Master,
        request: ExecutionRequest,
        local_lock: LocalLock,
        feed: Rc<ProgressBuffer>,
        cancelled: Receiver<bool>,
    ) -> Result<ExecutionResult, RunError> {
        self.execute_if_admitted(async || Ok(()), master, request, local_lock, feed, cancelled)
            .await
    }

    /// Executes a run. `admit` is called under the cluster lock, before the master is touched.
    async fn execute_if_admitted(
        &self,
        admit: impl AsyncFn() -> Result<(), String>,
        master: &Master,
        request: ExecutionRequest,
        local_lock: LocalLock,
        feed: Rc<ProgressBuffer>,
        cancelled: Receiver<bool>,
    ) -> Result<ExecutionResult, RunError> {
        feed.open();
        self.progress.replace(feed.clone());
        let result = request.execute(admit, master, local_lock, &*feed, cancelled).await;
        let notice = match &result {
            Ok(ending) => {
                master.store.run(&ending.run).ok().and_then(|run| Notification::of_run(&run))
            }
            Err(run_error) => Some(Notification::warning("RunFailed", "", run_error.message())),
        };
        notice.into_iter().for_each(|notice| notice.send(self));
        feed.finish(result.clone());
        result
    }

    /// Waits until two polls in a row find no run, so that a command has received its run's result.
    async fn await_idle(&self) {
        tracing::info!("restarting as soon as no run is under way");
        let mut idle_polls = 0;
        while idle_polls < 2 {
            tokio::time::sleep(Duration::from_millis(500)).await;
            idle_polls = if self.progress.borrow().is_running() { 0 } else { idle_polls + 1 };
        }
    }

    /// Sends systemd the status line and watchdog pings. All tasks share one thread, so the pings
    /// stop if any task blocks it.
    async fn heartbeat(&self) {
        let period = sd_notify::watchdog_enabled().map_or(Duration::MAX, |limit| limit / 2);
        let mut shown = String::new();
        loop {
            let step = self.progress.borrow().current_step();
            let pause = Duration::from_secs(if step.is_some() { 1 } else { 5 });
            let status = self.status.borrow().status_line(step);
            if status != shown {
                let _ = sd_notify::notify(&[NotifyState::Status(&status)]);
                shown = status;
            }
            let _ = sd_notify::notify(&[NotifyState::Watchdog]);
            tokio::time::sleep(period.min(pause)).await;
        }
    }
}

/// A cancellation channel that never fires.
fn never_cancelled() -> Receiver<bool> {
    tokio::sync::watch::channel(false).1
}
