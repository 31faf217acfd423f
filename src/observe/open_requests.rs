//! Estimates how long an apiserver that has closed its port needs to finish in-flight requests.
//!
//! It also waits for its watches. Those never end, so the kubelet kills it after the pod's grace
//! period. Their clients resume on another apiserver, whenever the kill comes.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::change::Flags;

const HISTOGRAM: &str = "apiserver_request_duration_seconds_bucket{";
const LONG_RUNNING_VERBS: [&str; 3] =
    [r#"verb="WATCH""#, r#"verb="WATCHLIST""#, r#"verb="CONNECT""#];
/// The shortest wait. Together with the kubelet's own delays, it lets haproxy's default check fail
/// three times before the new apiserver listens, so haproxy sends it nothing until it is ready.
const MIN_WAIT_SECONDS: u64 = 5;
/// The acceptable expected number of requests that are cut short.
const ACCEPTED_RISK: f64 = 0.01;

/// An apiserver keeps serving for this long after SIGTERM, so that a load balancer can remove it.
pub fn shutdown_delay(flags: &Flags) -> Duration {
    let given = flags.last("shutdown-delay-duration");
    given.and_then(|it| humantime::parse_duration(it).ok()).unwrap_or_default()
}

/// Estimates from the latency of all requests that the apiserver has served over its `age`. `None`
/// if it needs the whole grace period.
pub fn time_to_finish(
    flags: &Flags,
    metrics: &str,
    age: Duration,
    grace: Duration,
) -> Option<Duration> {
    if buffers_audit_events(flags) {
        return None;
    }
    let slower = requests_by_duration(metrics)?;
    // A request is cut short if it is in flight and needs more time than is given.
    let risk = |given: f64| {
        let excess = |&(seconds, count): &(f64, f64)| count * (seconds.min(60.0) - given).max(0.0);
        slower.iter().map(excess).sum::<f64>() / age.as_secs_f64()
    };
    let enough =
        (MIN_WAIT_SECONDS..grace.as_secs()).find(|given| risk(*given as f64) <= ACCEPTED_RISK);
    enough.map(Duration::from_secs)
}

/// An apiserver flushes batched audit events last of all, and nothing shows when it has done so.
fn buffers_audit_events(flags: &Flags) -> bool {
    let has = |flag| flags.last(flag).is_some_and(|value| !value.is_empty());
    has("audit-log-path") && flags.last("audit-log-mode") == Some("batch")
        || has("audit-webhook-config-file")
            && flags.last("audit-webhook-mode").is_none_or(|mode| mode == "batch")
}

/// The upper bound of each bucket, with the requests that fell into it and into no lower one.
fn requests_by_duration(metrics: &str) -> Option<Vec<(f64, f64)>> {
    let samples = metrics.lines().filter_map(|line| line.strip_prefix(HISTOGRAM));
    let mut up_to = BTreeMap::<u64, f64>::new();
    for sample in
        samples.filter(|sample| !LONG_RUNNING_VERBS.iter().any(|verb| sample.contains(verb)))
    {
        let (bound, count) = sample.rsplit_once(",le=\"")?.1.split_once("\"} ")?;
        let millis = (bound.parse::<f64>().ok()? * 1000.0) as u64;
        *up_to.entry(millis).or_default() += count.parse::<f64>().ok()?;
    }
    let below = [0.0].into_iter().chain(up_to.values().copied());
    let buckets =
        up_to.iter().zip(below).map(|((ms, all), below)| (*ms as f64 / 1000.0, all - below));
    (!up_to.is_empty()).then(|| buckets.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The estimate after an hour with these numbers of requests: up to 1 s, up to 10 s, and
    /// longer.
    fn seconds(flags: &str, verb: &str, [quick, slow, slower]: [u32; 3]) -> Option<u64> {
        let line =
            |verb, bound, count| format!("{HISTOGRAM}verb=\"{verb}\",le=\"{bound}\"}} {count}\n");
        let buckets = [("1", quick), ("10", quick + slow), ("+Inf", quick + slow + slower)];
        let lines = buckets.map(|(bound, count)| line(verb, bound, count) + &line("GET", bound, 1));
        let flags = Flags::parse(&Vec::from_iter(flags.split_whitespace().map(Into::into)));
        let [age, grace] = [3600, 30].map(Duration::from_secs);
        time_to_finish(&flags, &lines.concat(), age, grace).map(|time| time.as_secs())
    }

    #[test]
    fn an_apiserver_is_given_as_long_as_its_own_requests_have_taken() {
        assert_eq!(seconds("", "LIST", [90_000, 1, 0]), Some(MIN_WAIT_SECONDS));
        assert_eq!(seconds("", "LIST", [90_000, 500, 0]), Some(10));
        assert_eq!(seconds("", "LIST", [90_000, 0, 5]), None);
        assert_eq!(seconds("", "WATCH", [0, 500, 500]), Some(MIN_WAIT_SECONDS));
    }

    #[test]
    fn an_apiserver_that_batches_audit_events_or_has_no_metrics_gets_the_full_grace_period() {
        let is_hurried = |flags| seconds(flags, "GET", [1, 0, 0]).is_some();
        assert!(is_hurried("--audit-log-path=/a"));
        assert!(!is_hurried("--audit-log-path=/a --audit-log-mode=batch"));
        assert!(!is_hurried("--audit-webhook-config-file=/w"));
        let long = Duration::from_secs(30);
        assert_eq!(time_to_finish(&Flags::parse(&[]), "", long, long), None);
    }
}
