//! What each procedure needs: its progress, its waits, and its record on disk.

use std::time::Duration;

use tokio::sync::watch::Receiver;
use tokio::time::{Instant, sleep};

use crate::engine::progress_log::{ProgressLog, Reporter};
use crate::engine::steps::{POLL_INTERVAL, format_duration, unhealthy_fault};
use crate::journal::etcd::recovery::Recovery;
use crate::observe::master::Master;
use crate::protocol::run::event::{Cause, Fault};

pub struct Context<'a> {
    pub master: &'a Master,
    pub log: ProgressLog<'a>,
    cancelled: Receiver<bool>,
    /// How long to wait for the lock, or for the commands on other masters.
    wait: Duration,
}

impl<'a> Context<'a> {
    pub fn new(
        master: &'a Master,
        reporter: &'a dyn Reporter,
        cancelled: Receiver<bool>,
        wait: Duration,
    ) -> Self {
        Self { master, log: ProgressLog::new(reporter), cancelled, wait }
    }

    /// For work that nobody watches, and that waits for no other master.
    pub fn unattended(master: &'a Master, reporter: &'a dyn Reporter) -> Self {
        Self::new(master, reporter, tokio::sync::watch::channel(false).1, Duration::ZERO)
    }

    pub(super) async fn step<T>(
        &self,
        label: &str,
        work: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        self.log.begin("etcd", label, Some(label.into()));
        let result = Box::pin(work).await;
        self.log.end(result.as_ref().err().map(|fault| fault.message.as_str()));
        result
    }

    /// Tries until it works, and gives the last reason once `limit` has passed.
    pub(super) async fn retry<T>(
        &self,
        limit: Duration,
        mut attempt: impl AsyncFnMut() -> Result<T, String>,
    ) -> Result<T, Fault> {
        let began = Instant::now();
        loop {
            match attempt().await {
                Ok(done) => return Ok(done),
                Err(reason) if began.elapsed() >= limit => {
                    return Err(unhealthy_fault(format!(
                        "gave up after {}: {reason}",
                        format_duration(limit)
                    )));
                }
                Err(reason) => self.log.detail(&reason),
            }
            sleep(POLL_INTERVAL * 2).await;
        }
    }

    /// One turn of a wait for other masters, which the operator may interrupt.
    pub(super) async fn keep_waiting(&self, began: Instant, reason: &str) -> Result<(), Fault> {
        if began.elapsed() >= self.wait {
            let message = format!("gave up after {}: {reason}", format_duration(self.wait));
            return Err(Fault::new(Cause::LockBusy, message));
        }
        self.log.detail(reason);
        sleep(POLL_INTERVAL * 2).await;
        self.check_interrupt()
    }

    pub(super) fn check_interrupt(&self) -> Result<(), Fault> {
        if *self.cancelled.borrow() {
            Err(Fault::new(Cause::Cancelled, "interrupted"))
        } else {
            Ok(())
        }
    }

    pub fn load(&self) -> Result<Option<Recovery>, Fault> {
        Ok(Recovery::load(self.master.env.fs, &self.master.settings.state_dir)?)
    }

    /// What is open on this master, and how to finish it.
    pub fn unfinished(&self) -> String {
        crate::list(Recovery::unfinished(self.master.env.fs, &self.master.settings.state_dir))
    }

    pub(super) fn save(&self, recovery: &Recovery) -> Result<(), Fault> {
        Ok(recovery.save(self.master.env.fs, &self.master.settings.state_dir)?)
    }

    pub(super) fn end(&self) -> Result<(), Fault> {
        Ok(Recovery::end(self.master.env.fs, &self.master.settings.state_dir)?)
    }
}
