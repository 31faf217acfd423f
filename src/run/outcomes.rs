//! A change's `verify` list: what it was meant to bring about. These are reported, and are never a
//! reason to revert.

use std::time::Duration;

use croner::parser::CronParser;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use super::event::{Finding, Observed};
use super::master::Master;
use super::report::Voice;
use crate::cause;
use crate::change::Outcome;
use crate::cluster::api::CronJobSpec;

/// For the controller to act on a firing, or for the API to come back.
const GRACE: SignedDuration = SignedDuration::from_mins(2);

pub fn title(outcome: &Outcome) -> String {
    let Outcome::CronJobSchedules { namespace, name } = outcome;
    format!("CronJob {namespace}/{name} schedules")
}

/// Waits for an outcome, for as long as it needs but no longer than `limit`. What happened before
/// `since`, when this master restarted, does not count.
pub async fn await_outcome(
    master: &Master,
    voice: &Voice<'_>,
    outcome: &Outcome,
    since: Timestamp,
    limit: Option<Duration>,
) -> Finding {
    let Outcome::CronJobSchedules { namespace, name } = outcome;
    let finding =
        |result, detail: &str| Finding { outcome: title(outcome), result, detail: detail.into() };
    let began = Timestamp::now();
    let limit = limit.and_then(|limit| began.checked_add(limit).ok()).unwrap_or(Timestamp::MAX);
    let (mut deadline, mut first_seen) = (began + GRACE, None);
    loop {
        let status = match async { master.api().await?.cron_job(namespace, name).await }.await {
            Ok(None) => return finding(Observed::Skipped, "it does not exist"),
            Ok(Some(job)) if job.spec.suspend => {
                return finding(Observed::NotSeen, "it is suspended");
            }
            Ok(Some(job)) => {
                let last = job.status.last_schedule_time;
                // A controller that catches up records the firing that was missed, which is past.
                let advanced = last > *first_seen.get_or_insert(last);
                if let Some(last) = last.filter(|last| advanced || *last >= since) {
                    return finding(Observed::Seen, &format!("it started the Job due at {last}"));
                }
                match next_firing(&job.spec, began) {
                    Ok(next) => {
                        deadline = next + GRACE;
                        format!("its next Job is due at {next}")
                    }
                    Err(reason) => return finding(Observed::NotSeen, &reason),
                }
            }
            Err(error) => cause::chain(&error),
        };
        if Timestamp::now() >= deadline.min(limit) {
            return finding(
                Observed::NotSeen,
                &format!("no Job by {:.0}; {status}", Timestamp::now()),
            );
        }
        voice.detail(&status);
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// With no zone given, a schedule is in the controller-manager's, which in its container is UTC.
fn next_firing(spec: &CronJobSpec, after: Timestamp) -> Result<Timestamp, String> {
    let unreadable =
        |error: &dyn std::fmt::Display| format!("its schedule `{}`: {error}", spec.schedule);
    let (mut zone, mut schedule) = (spec.time_zone.as_deref(), spec.schedule.trim());
    if let Some(rest) = schedule.strip_prefix("CRON_TZ=").or(schedule.strip_prefix("TZ=")) {
        let (name, rest) = rest.split_once(' ').unwrap_or((rest, ""));
        (zone, schedule) = (Some(name), rest.trim());
    }
    if let Some(interval) = schedule.strip_prefix("@every ") {
        let interval: SignedDuration =
            interval.trim().parse().map_err(|error| unreadable(&error))?;
        return after.checked_add(interval).map_err(|error| unreadable(&error));
    }
    let zone = zone.map_or(Ok(TimeZone::UTC), TimeZone::get).map_err(|error| unreadable(&error))?;
    // Kubernetes takes `5/15` for `5-59/15`.
    let cron = CronParser::builder()
        .sloppy_ranges(true)
        .build()
        .parse(&schedule.replace("@midnight", "@daily"));
    let next =
        cron.and_then(|cron| cron.find_next_occurrence(&after.to_zoned_datetime(zone), false));
    next.map(|next| next.timestamp()).map_err(|error| unreadable(&error))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next(schedule: &str) -> Result<String, String> {
        let spec = CronJobSpec { schedule: schedule.into(), ..CronJobSpec::default() };
        next_firing(&spec, "2026-03-02T10:00:30Z".parse().unwrap()).map(|next| next.to_string())
    }

    #[test]
    fn the_wait_follows_the_schedule() {
        assert_eq!(next("* * * * *").unwrap(), "2026-03-02T10:01:00Z");
        assert_eq!(next("5/15 * * * ?").unwrap(), "2026-03-02T10:05:00Z");
        assert_eq!(next("@midnight").unwrap(), "2026-03-03T00:00:00Z");
        assert_eq!(next("@every 1h30m").unwrap(), "2026-03-02T11:30:30Z");
        assert_eq!(next("CRON_TZ=UTC 30 4 * * SUN").unwrap(), "2026-03-08T04:30:00Z");
    }

    #[test]
    fn a_schedule_that_never_fires_is_not_waited_for() {
        assert!(next("0 0 30 2 *").unwrap_err().contains("0 0 30 2 *"));
    }
}
