//! Follows one component from its restart until it is verified or has failed.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::local::{ComponentStatus, ProbeFailure};
use crate::protocol::run::baseline::ProcessIdentity;

/// How long a probe may be refused, or find nothing listening, while the component is healthy.
const PROBE_FAILURE_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, PartialEq)]
pub enum Progress {
    Waiting(String),
    Done,
    /// The text is printed after the component's name.
    Failed(String),
}

#[derive(Debug)]
pub struct Startup {
    settle: Duration,
    /// How many exits are allowed. When several components start at once, one may lose a race and
    /// exit once.
    allowed_exits: usize,
    /// For a repair without etcd: the component was down before, and cannot be healthy until others
    /// are repaired too, so staying up is all that it can show.
    alive_is_enough: bool,
    process: Option<ProcessIdentity>,
    healthy_since: Option<Instant>,
    probes_failing_since: Option<Instant>,
    exits_seen: BTreeSet<String>,
    exits_counted: usize,
}

impl Startup {
    pub fn new(settle: Duration, tolerated: usize, alive_is_enough: bool) -> Self {
        Self {
            settle: if alive_is_enough { settle * 3 } else { settle },
            allowed_exits: tolerated,
            alive_is_enough,
            process: None,
            healthy_since: None,
            probes_failing_since: None,
            exits_seen: BTreeSet::new(),
            exits_counted: 0,
        }
    }

    /// Whether the kubelet has started the new container at all.
    pub fn has_started(&self) -> bool {
        self.process.is_some() || !self.exits_seen.is_empty()
    }

    pub fn has_exited(&self) -> bool {
        self.exits_counted > self.allowed_exits
    }

    /// `attempt` names the newest log of the new container. Read it before listing the processes: a
    /// log with no process then means an exit, however briefly the process ran.
    pub fn observe(
        &mut self,
        now: Instant,
        status: &ComponentStatus,
        attempt: Option<&str>,
        upstream_works: bool,
    ) -> Progress {
        let process = status.process.as_ref().map(|process| process.identity);
        let before = std::mem::replace(&mut self.process, process);
        let ended = before.filter(|_| before != process).map(|gone| format!("{gone:?}"));
        let exit = if process.is_none() { attempt.map(str::to_owned).or(ended) } else { ended };
        // It is not the change's fault if the old process has the port, or if etcd or the
        // apiserver is not up yet.
        if exit.is_some_and(|exit| self.exits_seen.insert(exit))
            && upstream_works
            && !status.has_only_old_process
        {
            self.exits_counted += 1;
        }
        if self.has_exited() {
            return Progress::Failed("exited".into());
        }
        if before != process {
            (self.healthy_since, self.probes_failing_since) = (None, None);
        }

        match (&status.probes, process.is_some() && !self.alive_is_enough) {
            (Err(ProbeFailure { reason, tolerance, .. }), true)
                if now - *self.probes_failing_since.get_or_insert(now)
                    >= PROBE_FAILURE_TIMEOUT.max(*tolerance) =>
            {
                return Progress::Failed(format!(
                    "serves requests, but fails a kubelet probe: {reason}"
                ));
            }
            (Err(_), true) => {}
            _ => self.probes_failing_since = None,
        }
        match status.check_running_as_intended() {
            Err(reason) if !(self.alive_is_enough && process.is_some()) => {
                self.healthy_since = None;
                Progress::Waiting(reason)
            }
            _ if now - *self.healthy_since.get_or_insert(now) >= self.settle => Progress::Done,
            _ => Progress::Waiting("up; checking that it stays up".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::ENV;
    use crate::change::Component;
    use crate::host::process::Process;

    fn nothing() -> ComponentStatus {
        ComponentStatus {
            process: None,
            has_only_old_process: false,
            health: Err("no process".into()),
            probes: Ok(()),
        }
    }

    fn up(pid: u32) -> ComponentStatus {
        let identity = ProcessIdentity { pid, started: 0 };
        let process = Process {
            env: ENV,
            identity,
            component: Component::Scheduler,
            launcher: vec![],
            args: vec![],
            age: Duration::ZERO,
        };
        ComponentStatus { process: Some(process), health: Ok(()), ..nothing() }
    }

    /// Each sample is a time in seconds, the component's status, and the newest log.
    fn after(
        tolerated: usize,
        upstream: bool,
        samples: &[(u64, ComponentStatus, Option<&str>)],
    ) -> Progress {
        let (mut startup, start) =
            (Startup::new(Duration::from_secs(5), tolerated, false), Instant::now());
        let mut progress = Progress::Done;
        for (second, status, log) in samples {
            progress =
                startup.observe(start + Duration::from_secs(*second), status, *log, upstream);
        }
        progress
    }

    fn waits(progress: Progress) -> bool {
        matches!(progress, Progress::Waiting(_))
    }

    #[test]
    fn one_process_must_stay_healthy_for_the_whole_settle_time() {
        assert!(waits(after(0, true, &[(0, up(1), None), (4, up(1), None)])));
        assert_eq!(after(0, true, &[(0, up(1), None), (5, up(1), None)]), Progress::Done);
        let unhealthy = ComponentStatus { health: Err("500".into()), ..up(1) };
        assert!(waits(after(0, true, &[(0, up(1), None), (3, unhealthy, None), (6, up(1), None)])));
        assert!(waits(after(1, true, &[(0, up(1), None), (6, up(2), None)])));
    }

    #[test]
    fn an_exit_between_two_polls_is_detected_from_the_log() {
        assert_eq!(
            after(0, true, &[(0, nothing(), Some("0.log"))]),
            Progress::Failed("exited".into())
        );
    }

    #[test]
    fn a_process_that_disappears_without_a_log_has_failed() {
        assert!(!waits(after(0, true, &[(0, up(1), None), (1, nothing(), None)])));
    }

    #[test]
    fn one_exit_counts_once() {
        let once = [(0, up(1), Some("0")), (1, nothing(), Some("0")), (2, nothing(), Some("0"))];
        assert!(waits(after(1, true, &once)));
        assert!(!waits(after(1, true, &[(1, nothing(), Some("0")), (9, nothing(), Some("1"))])));
    }

    #[test]
    fn an_exit_that_others_may_have_caused_is_not_held_against_the_change() {
        assert!(waits(after(0, false, &[(0, nothing(), Some("0"))])));
        let port_taken = ComponentStatus { has_only_old_process: true, ..nothing() };
        assert!(waits(after(0, true, &[(0, port_taken, Some("0")), (1, nothing(), Some("0"))])));
    }

    fn failing_probe(reason: &str, seconds: u64) -> ComponentStatus {
        let (reason, tolerance) = (reason.into(), Duration::from_secs(seconds));
        ComponentStatus {
            probes: Err(ProbeFailure { kind: "readiness", reason, tolerance }),
            ..up(1)
        }
    }

    #[test]
    fn a_server_that_is_not_ready_yet_gets_as_long_as_its_pod_gives_it() {
        let until = |second| {
            after(0, true, &[0, second].map(|at| (at, failing_probe("HTTP 500", 250), None)))
        };
        assert!(waits(until(249)) && !waits(until(250)));
    }

    #[test]
    fn a_server_whose_probes_are_refused_fails_long_before_the_kubelet_kills_it() {
        let refused = || failing_probe("HTTP 401", 0);
        let progress = after(0, true, &[(0, refused(), None), (15, refused(), None)]);
        assert!(matches!(progress, Progress::Failed(reason) if reason.contains("401")));
    }
}
