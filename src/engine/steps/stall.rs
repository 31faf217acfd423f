//! Telling a process that plainly cannot become ready from one that is only slow.
//!
//! A large cluster's apiserver or etcd may need minutes, but it works all the while. One that is
//! misconfigured waits for something that never comes.

use std::time::Duration;

use tokio::time::Instant;

use crate::protocol::run::baseline::ProcessIdentity;

/// Longer than an election in etcd, and than the pauses between a client's first retries.
const WINDOW: Duration = Duration::from_secs(20);
/// A fraction of one CPU. An apiserver that only retries and answers probes stays well below it.
const IDLE_CPU_SHARE: f64 = 0.1;
const IDLE_READ_BYTES: u64 = 8 << 20;
/// Errors that will not go away, however busy the process is.
const PERMANENT_ERRORS: [&str; 3] = ["HTTP 401", "certificate", "failing etcd"];

/// A running process that is not healthy, although all that it depends on is.
#[derive(Debug, Clone)]
pub struct Sample {
    pub at: Instant,
    pub process: ProcessIdentity,
    pub reason: String,
    pub cpu_time: Duration,
    pub bytes_read: u64,
}

#[derive(Debug, Default)]
pub struct StallDetector {
    /// Since this sample, the reason has stayed the same and the process has done no real work.
    first: Option<Sample>,
}

impl StallDetector {
    /// Describes the stall, once there is one. The text is meant to follow the component's name.
    pub fn observe(&mut self, sample: Option<Sample>) -> Option<String> {
        let first = self.first.take();
        let now = sample?;
        let first =
            first.filter(|first| (first.process, &first.reason) == (now.process, &now.reason));
        let first = self.first.insert(first.unwrap_or_else(|| now.clone()));
        let elapsed = now.at - first.at;
        if elapsed < WINDOW {
            return None;
        }
        let idle = now.cpu_time.saturating_sub(first.cpu_time) < elapsed.mul_f64(IDLE_CPU_SHARE)
            && now.bytes_read.saturating_sub(first.bytes_read) < IDLE_READ_BYTES;
        if idle || PERMANENT_ERRORS.iter().any(|text| now.reason.contains(text)) {
            return Some(format!(
                "runs, but has come no nearer to being ready in {} s: {}",
                elapsed.as_secs(),
                now.reason
            ));
        }
        *first = now;
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each sample is the time in seconds, the reason ("" for none), CPU seconds, and MiB read.
    fn stalls(samples: &[(u64, &str, u64, u64)]) -> bool {
        let (mut stall, start) = (StallDetector::default(), Instant::now());
        samples.iter().any(|&(at, reason, cpu, read)| {
            let sample = Sample {
                at: start + Duration::from_secs(at),
                process: ProcessIdentity { pid: 1, started: 0 },
                reason: reason.into(),
                cpu_time: Duration::from_secs(cpu),
                bytes_read: read << 20,
            };
            stall.observe(Some(sample).filter(|_| !reason.is_empty())).is_some()
        })
    }

    #[test]
    fn an_idle_process_with_an_unchanged_error_has_stalled() {
        assert!(!stalls(&[(0, "refused", 3, 0), (19, "refused", 3, 0)]));
        assert!(stalls(&[(0, "refused", 3, 0), (20, "refused", 4, 1)]));
    }

    #[test]
    fn a_process_that_uses_cpu_or_reads_has_not_stalled_until_it_goes_idle() {
        assert!(!stalls(&[(0, "syncing", 0, 0), (20, "syncing", 9, 0), (200, "syncing", 90, 0)]));
        assert!(!stalls(&[(0, "refused", 0, 0), (20, "refused", 0, 900)]));
        assert!(stalls(&[(0, "syncing", 0, 0), (20, "syncing", 9, 0), (40, "syncing", 9, 0)]));
    }

    #[test]
    fn a_permanent_error_is_a_stall_even_if_the_process_is_busy() {
        assert!(stalls(&[(0, "HTTP 401", 0, 0), (20, "HTTP 401", 20, 0)]));
    }

    #[test]
    fn a_different_error_or_an_unhealthy_dependency_restarts_the_window() {
        assert!(!stalls(&[(0, "refused", 0, 0), (15, "syncing", 0, 0), (30, "syncing", 0, 0)]));
        assert!(!stalls(&[(0, "refused", 0, 0), (15, "", 0, 0), (30, "refused", 0, 0)]));
    }
}
