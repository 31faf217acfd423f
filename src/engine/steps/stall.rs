//! Telling a process that plainly cannot become ready from one that is only slow.
//!
//! A large cluster's apiserver or etcd may need minutes, but it works all the while. One that is
//! misconfigured waits for something that never comes.

use std::time::Duration;

use tokio::time::Instant;

use crate::protocol::run::baseline::Identity;

/// Longer than an election in etcd, and than the pauses between a client's first retries.
const WINDOW: Duration = Duration::from_secs(20);
/// Of one processor. An apiserver that only retries and answers probes stays well below it.
const IDLE_SHARE: f64 = 0.1;
const IDLE_READS: u64 = 8 << 20;
/// No amount of work changes these answers.
const FINAL: [&str; 3] = ["HTTP 401", "certificate", "failing etcd"];

/// A running process that is not healthy, although all that it depends on is.
#[derive(Debug, Clone)]
pub struct Sample {
    pub at: Instant,
    pub process: Identity,
    pub reason: String,
    pub cpu_time: Duration,
    pub bytes_read: u64,
}

#[derive(Debug, Default)]
pub struct Stall {
    /// Since this one, the reason has stayed the same and the process has done no real work.
    first: Option<Sample>,
}

impl Stall {
    /// Says how it has stalled, once it has. The words follow the component's name.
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
        let idle = now.cpu_time.saturating_sub(first.cpu_time) < elapsed.mul_f64(IDLE_SHARE)
            && now.bytes_read.saturating_sub(first.bytes_read) < IDLE_READS;
        if idle || FINAL.iter().any(|words| now.reason.contains(words)) {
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

    /// Each look is a second, the reason or "" for none, the seconds of work, and the MiB read.
    fn stalls(looks: &[(u64, &str, u64, u64)]) -> bool {
        let (mut stall, start) = (Stall::default(), Instant::now());
        looks.iter().any(|&(at, reason, cpu, read)| {
            let sample = Sample {
                at: start + Duration::from_secs(at),
                process: Identity { pid: 1, started: 0 },
                reason: reason.into(),
                cpu_time: Duration::from_secs(cpu),
                bytes_read: read << 20,
            };
            stall.observe(Some(sample).filter(|_| !reason.is_empty())).is_some()
        })
    }

    #[test]
    fn an_idle_process_with_the_same_fault_has_stalled() {
        assert!(!stalls(&[(0, "refused", 3, 0), (19, "refused", 3, 0)]));
        assert!(stalls(&[(0, "refused", 3, 0), (20, "refused", 4, 1)]));
    }

    #[test]
    fn one_that_works_or_reads_is_given_its_time_until_it_stops() {
        assert!(!stalls(&[(0, "syncing", 0, 0), (20, "syncing", 9, 0), (200, "syncing", 90, 0)]));
        assert!(!stalls(&[(0, "refused", 0, 0), (20, "refused", 0, 900)]));
        assert!(stalls(&[(0, "syncing", 0, 0), (20, "syncing", 9, 0), (40, "syncing", 9, 0)]));
    }

    #[test]
    fn work_does_not_excuse_an_answer_that_is_final() {
        assert!(stalls(&[(0, "HTTP 401", 0, 0), (20, "HTTP 401", 20, 0)]));
    }

    #[test]
    fn another_reason_or_a_fault_upstream_starts_the_count_again() {
        assert!(!stalls(&[(0, "refused", 0, 0), (15, "syncing", 0, 0), (30, "syncing", 0, 0)]));
        assert!(!stalls(&[(0, "refused", 0, 0), (15, "", 0, 0), (30, "refused", 0, 0)]));
    }
}
