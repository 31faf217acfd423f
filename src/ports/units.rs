//! systemd's units.

use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;

/// The result of a job that has succeeded.
pub const DONE: &str = "done";

#[async_trait(?Send)]
pub trait Units: Send + Sync {
    async fn state(&self, unit: &str) -> Result<UnitState, Error>;
    /// `None` if the service does not exist or has never been started.
    async fn main(&self, unit: &str) -> Result<Option<Main>, Error>;
    /// `None` if systemd does not know the unit.
    async fn files(&self, unit: &str) -> Result<Option<UnitFiles>, Error>;
    /// The service whose main process this is.
    async fn of_process(&self, pid: u32) -> Result<Option<String>, Error>;
    /// Returns systemd's word for how the job has ended.
    async fn run_job(&self, unit: &str, job: Job<'_>) -> Result<String, Error>;
    /// Sends SIGKILL to every process in the unit.
    async fn kill(&self, unit: &str) -> Result<(), Error>;
    /// Clears a failed state and the count of starts, which repeated runs could take to the limit.
    async fn reset(&self, unit: &str);
    /// Has systemd read the unit files again.
    async fn reload(&self) -> Result<(), Error>;
    /// Returns once the shutdown has begun.
    async fn reboot(&self) -> Result<(), Error>;
}

#[derive(Debug, Clone, PartialEq)]
pub struct UnitFiles {
    /// The unit file, and then its drop-ins in the order in which they apply.
    pub paths: Vec<PathBuf>,
    /// They have changed since systemd read them.
    pub are_stale: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum Job<'a> {
    Start,
    Stop,
    Restart,
    /// Starts a transient unit that runs this shell script, and keeps its exit status until the
    /// unit is stopped or reset.
    RunScript(&'a Path),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot talk to systemd")]
    Bus(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error("cannot {action} {unit}: {reason}")]
    Job { action: &'static str, unit: String, reason: String },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UnitState {
    Missing,
    Stopped,
    Stopping,
    /// Active, or on its way there, if only as a queued job.
    Running,
}

/// A service's main process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Main {
    Running { age: Duration },
    Exited(i32),
    Killed(i32),
}

/// Reads after the command's name.
impl std::fmt::Display for Main {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Running { .. } => write!(f, "is still running"),
            Self::Exited(code) => write!(f, "exited with {code}"),
            Self::Killed(signal) => write!(f, "was killed by signal {signal}"),
        }
    }
}

impl dyn Units + '_ {
    pub async fn start(&self, unit: &str, within: Duration) -> Result<(), Error> {
        self.reset(unit).await;
        self.await_job("start", unit, Job::Start, within).await
    }

    pub async fn stop(&self, unit: &str, within: Duration) -> Result<(), Error> {
        self.await_job("stop", unit, Job::Stop, within).await
    }

    pub async fn restart(&self, unit: &str, within: Duration) -> Result<(), Error> {
        self.await_job("restart", unit, Job::Restart, within).await
    }

    /// Returns once the script has begun.
    pub async fn run_script(&self, unit: &str, script: &Path) -> Result<(), Error> {
        self.await_job("start", unit, Job::RunScript(script), Duration::from_secs(30)).await
    }

    async fn await_job(
        &self,
        action: &'static str,
        unit: &str,
        job: Job<'_>,
        within: Duration,
    ) -> Result<(), Error> {
        let reason = match tokio::time::timeout(within, self.run_job(unit, job)).await {
            Ok(Ok(result)) if result == DONE => return Ok(()),
            Ok(Ok(result)) => format!("its job ended as `{result}`; see `systemctl status {unit}`"),
            Ok(Err(error)) => crate::cause::chain(&error),
            Err(_) => format!("its job did not end within {}", humantime::format_duration(within)),
        };
        Err(Error::Job { action, unit: unit.into(), reason })
    }
}
