//! Checks the outcomes in a change's `verify` list. They are only reported, and never cause a
//! revert.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::progress_log::ProgressLog;
use crate::cause;
use crate::change::Outcome;
use crate::cluster::api::CronJob;
use crate::cluster::http::REQUEST_TIMEOUT;
use crate::observe::cron_job::next_firing;
use crate::observe::master::Master;
use crate::plan::mask::mask;
use crate::ports::Fs;
use crate::protocol::run::event::{Observed, OutcomeResult};

/// Time for the CronJob controller to start a Job that is due, or for the API to come back.
const GRACE_PERIOD: SignedDuration = SignedDuration::from_mins(2);

pub fn title(outcome: &Outcome) -> String {
    match outcome {
        Outcome::CronJobSchedules { namespace, name } => {
            format!("CronJob {namespace}/{name} schedules")
        }
        Outcome::HttpAnswers(url) => mask(&format!("{url} answers")),
        Outcome::FileAppears(path) => format!("{path} appears"),
    }
}

/// Waits for an outcome, for as long as it needs but no longer than `limit`. What happened before
/// `since`, when this master restarted, does not count.
pub async fn await_outcome(
    master: &Master,
    log: &ProgressLog<'_>,
    outcome: &Outcome,
    since: Timestamp,
    limit: Option<Duration>,
) -> OutcomeResult {
    let began = master.env.now();
    let limit = limit.and_then(|limit| began.checked_add(limit).ok()).unwrap_or(Timestamp::MAX);
    let mut wait =
        OutcomeWait { began, since, deadline: began + GRACE_PERIOD, initial_schedule_time: None };
    let (result, detail) = loop {
        let status = match wait.poll(master, outcome).await {
            Break(found) => break found,
            Continue(status) => status,
        };
        if master.env.now() >= wait.deadline.min(limit) {
            break (Observed::NotSeen, format!("not by {:.0}; {status}", master.env.now()));
        }
        log.detail(&status);
        tokio::time::sleep(Duration::from_secs(1)).await;
    };
    OutcomeResult { outcome: title(outcome), result, detail }
}

/// The result with its detail, or what is being waited for.
type PollResult = ControlFlow<(Observed, String), String>;

struct OutcomeWait {
    began: Timestamp,
    since: Timestamp,
    deadline: Timestamp,
    /// The CronJob's `lastScheduleTime` at the first poll.
    initial_schedule_time: Option<Option<Timestamp>>,
}

impl OutcomeWait {
    async fn poll(&mut self, master: &Master, outcome: &Outcome) -> PollResult {
        match outcome {
            Outcome::CronJobSchedules { namespace, name } => {
                match async { master.api().await?.cron_job(namespace, name).await }.await {
                    Ok(Some(job)) => self.check_cron_job(&job),
                    Ok(None) => Break((Observed::Skipped, "it does not exist".into())),
                    Err(error) => Continue(cause::chain(&error)),
                }
            }
            Outcome::HttpAnswers(url) => {
                let reply = master.http.get(url, &[], REQUEST_TIMEOUT).await;
                match reply.and_then(|reply| reply.healthy().map(|()| reply.status)) {
                    Ok(status) => Break((Observed::Seen, format!("HTTP {status}"))),
                    Err(reason) => Continue(reason),
                }
            }
            Outcome::FileAppears(path) => self.check_file(master.env.fs, path),
        }
    }

    fn check_file(&self, fs: &dyn Fs, path: &str) -> PollResult {
        // File timestamps are coarser than the journal's.
        let since = self.since - SignedDuration::from_millis(50);
        match fs.metadata(path.as_ref()).map(|file| (file.modified, file.len)) {
            Ok((written, size)) if written >= since => {
                Break((Observed::Seen, format!("it has {size} bytes")))
            }
            Ok(_) => Continue("it is there, but was last written before the change".into()),
            Err(error) => Continue(cause::root(&error)),
        }
    }

    fn check_cron_job(&mut self, job: &CronJob) -> PollResult {
        if job.spec.suspend {
            return Break((Observed::NotSeen, "it is suspended".into()));
        }
        let last = job.status.last_schedule_time;
        // A controller that catches up records the missed schedule time, which may be before
        // `since`.
        let advanced = last > *self.initial_schedule_time.get_or_insert(last);
        if let Some(last) = last.filter(|last| advanced || *last >= self.since) {
            return Break((Observed::Seen, format!("it started the Job due at {last}")));
        }
        match next_firing(&job.spec, self.began) {
            Ok(next) => {
                self.deadline = next + GRACE_PERIOD;
                Continue(format!("its next Job is due at {next}"))
            }
            Err(reason) => Break((Observed::NotSeen, reason)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::ENV;
    use crate::engine::progress_log::Silent;
    use crate::profile::built_in;
    use crate::profile::config::Fragment;

    #[tokio::test]
    async fn a_missing_file_an_old_one_and_a_closed_port_are_not_seen() {
        let since = Timestamp::now();
        let folder = tempfile::tempdir().unwrap();
        let settings = Fragment::default().into_settings(built_in("kubeadm"), "m1", folder.path());
        let master = Master::new(ENV, settings.unwrap());
        let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let path = |name: &str| folder.path().join(name).display().to_string();
        let old = std::fs::File::create(path("old")).unwrap();
        old.set_modified(std::time::UNIX_EPOCH).unwrap();
        for (outcome, result) in [
            (Outcome::FileAppears(path("old")), Observed::NotSeen),
            (Outcome::FileAppears(path(".")), Observed::Seen),
            (Outcome::FileAppears(path("missing")), Observed::NotSeen),
            (Outcome::HttpAnswers(format!("http://{closed}/")), Observed::NotSeen),
        ] {
            let (log, limit) = (ProgressLog::new(&Silent), Some(Duration::ZERO));
            let finding = await_outcome(&master, &log, &outcome, since, limit).await;
            assert_eq!(finding.result, result, "{finding:?}");
        }
    }
}
