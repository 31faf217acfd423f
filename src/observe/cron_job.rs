//! When a CronJob next runs, and whether the v1 CronJob controller has stopped scheduling it after
//! too many missed starts.

use croner::parser::CronParser;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::Value;

use crate::cause;
use crate::cluster::api::{Api, CronJob, CronJobSpec};

const MAX_MISSED_STARTS: usize = 100;

#[derive(Debug, Clone, PartialEq)]
pub struct StuckJob {
    pub namespace: String,
    pub name: String,
    pub since: Timestamp,
    /// A `startingDeadlineSeconds` that would make the controller schedule it again.
    pub deadline: i64,
}

pub async fn stuck_jobs(api: &Api) -> Result<Vec<StuckJob>, String> {
    let (mut stuck, now) = (Vec::new(), api.env.now());
    // Every Kubernetes version with the v1 controller serves `batch/v1beta1`.
    let listed = api
        .for_each_item("/apis/batch/v1beta1/cronjobs", |item| stuck.extend(as_stuck(&item, now)))
        .await;
    listed.map(|()| stuck).map_err(|error| cause::chain(&error))
}

fn as_stuck(item: &Value, now: Timestamp) -> Option<StuckJob> {
    let CronJob { spec, status } =
        CronJob::deserialize(item).ok().filter(|job| !job.spec.suspend)?;
    let text = |key: &str| item["metadata"][key].as_str();
    let since = status.last_schedule_time.or_else(|| text("creationTimestamp")?.parse().ok())?;
    let deadline = spec
        .starting_deadline_seconds
        .and_then(|s| now.checked_sub(SignedDuration::from_secs(s)).ok());
    let firings = std::iter::successors(Some(since.max(deadline.unwrap_or(since))), |at| {
        next_firing(&spec, *at).ok()
    });
    let missed: Vec<_> =
        firings.skip(1).take_while(|at| *at <= now).take(MAX_MISSED_STARTS + 1).collect();
    let span = missed.get(MAX_MISSED_STARTS)?.duration_since(missed[0]).as_secs();
    // The controller polls every 10 s, so a shorter deadline would miss starts.
    let deadline = (span / 2).clamp(20, 200);
    Some(StuckJob {
        namespace: text("namespace")?.into(),
        name: text("name")?.into(),
        since,
        deadline,
    })
}

/// A schedule with no time zone uses the controller-manager's, which is UTC in its container.
pub fn next_firing(spec: &CronJobSpec, after: Timestamp) -> Result<Timestamp, String> {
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
    // Kubernetes reads `5/15` as `5-59/15`.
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
    fn the_next_run_is_computed_for_each_schedule_syntax() {
        assert_eq!(next("* * * * *").unwrap(), "2026-03-02T10:01:00Z");
        assert_eq!(next("5/15 * * * ?").unwrap(), "2026-03-02T10:05:00Z");
        assert_eq!(next("@midnight").unwrap(), "2026-03-03T00:00:00Z");
        assert_eq!(next("@every 1h30m").unwrap(), "2026-03-02T11:30:30Z");
        assert_eq!(next("CRON_TZ=UTC 30 4 * * SUN").unwrap(), "2026-03-08T04:30:00Z");
    }

    #[test]
    fn a_schedule_that_never_fires_is_an_error() {
        assert!(next("0 0 30 2 *").unwrap_err().contains("0 0 30 2 *"));
    }

    #[test]
    fn a_cron_job_is_stuck_past_100_missed_starts_within_its_deadline() {
        let is_stuck = |minutes: i64, deadline: Option<i64>, suspend: bool| {
            let now: Timestamp = "2026-03-02T10:00:30Z".parse().unwrap();
            let item = serde_json::json!({
                "metadata": {"namespace": "a", "name": "b"},
                "spec": {"schedule": "* * * * *", "startingDeadlineSeconds": deadline, "suspend": suspend},
                "status": {"lastScheduleTime": now - SignedDuration::from_mins(minutes)},
            });
            as_stuck(&item, now).map(|job| job.deadline)
        };
        assert_eq!([100, 101].map(|minutes| is_stuck(minutes, None, false)), [None, Some(200)]);
        assert_eq!(
            [200, 9000].map(|seconds| is_stuck(500, Some(seconds), false)),
            [None, Some(200)]
        );
        assert_eq!(is_stuck(500, None, true), None);
    }
}
