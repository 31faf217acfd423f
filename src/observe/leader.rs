//! Checks that the elected leader is stable. Some flags crash only the copy that wins the election.

use std::time::Duration;

use jiff::Timestamp;

use super::startup::Progress;
use crate::change::go_bool;
use crate::change::{Component, Flags};
use crate::cluster::api::Lease;

/// The restart itself causes one change of leader, and one more may be a coincidence.
const MAX_LEADERS: usize = 3;
/// Printed after the component's name.
const KEEPS_LOSING_LEADER: &str = "keeps losing its leader: each copy that wins the election stops";

/// The namespace and name of a component's Lease. `None` if it does not use leader election.
pub fn lease_name(component: Component, flags: &Flags) -> Option<(String, String)> {
    let elects = matches!(component, Component::ControllerManager | Component::Scheduler)
        && flags.last("leader-elect").and_then(go_bool) != Some(false);
    let namespace = flags.last("leader-elect-resource-namespace").unwrap_or("kube-system");
    let name = flags.last("leader-elect-resource-name").unwrap_or(component.name());
    elects.then(|| (namespace.into(), name.into()))
}

/// Whether a component's own metrics say that it is the leader. `None` if they lack that metric.
pub fn is_leader_in_metrics(component: Component, metrics: &str) -> Option<bool> {
    let name = format!("leader_election_master_status{{name=\"{component}\"}} ");
    metrics.lines().find_map(|line| line.strip_prefix(&name)).map(|value| value == "1")
}

/// Whether `host` acquired the lease at or after `since`. Both times are by that host's clock.
pub fn was_acquired_by(lease: &Lease, host: &str, since: Timestamp) -> bool {
    lease.host().eq_ignore_ascii_case(host) && lease.acquire_time.is_some_and(|won| won >= since)
}

/// Whether the leader has held the lease for twice the settle time. A new leader starts its
/// controllers one by one, and any of them may crash it.
pub fn has_held_long_enough(lease: &Lease, settle: Duration) -> bool {
    let times = lease.acquire_time.zip(lease.renew_time);
    times.is_none_or(|(won, renewed)| renewed.duration_since(won).unsigned_abs() >= settle * 2)
}

/// Follows a Lease until one leader has proved stable. It compares a holder's renewal times only
/// with each other, so clocks need not agree.
#[derive(Debug)]
pub struct LeaderWatch {
    settle: Duration,
    /// The holder, and its first renewal that we saw.
    current: Option<(String, Timestamp)>,
    leaders_seen: usize,
    /// Whether one renewal is enough to show that the leader is alive.
    is_one_renewal_enough: bool,
    /// Whether the rollout, not this watch, checks that a new leader lasts twice the settle time.
    is_verified_by_rollout: bool,
}

impl LeaderWatch {
    pub fn new(settle: Duration) -> Self {
        Self {
            settle,
            current: None,
            leaders_seen: 0,
            is_one_renewal_enough: false,
            is_verified_by_rollout: false,
        }
    }

    /// For a run. If it is part of a rollout, the rollout verifies a new leader while the next
    /// master is being changed.
    pub fn in_run(settle: Duration, of_rollout: bool) -> Self {
        Self { is_verified_by_rollout: of_rollout, ..Self::new(settle) }
    }

    /// For use when nothing has restarted since each master was verified. One renewal then shows
    /// that the leader is alive, and the lease's acquire time shows for how long it has led.
    pub fn since_acquired(settle: Duration) -> Self {
        Self { is_one_renewal_enough: true, ..Self::new(settle) }
    }

    pub fn has_failed(&self) -> bool {
        self.leaders_seen > MAX_LEADERS
    }

    pub fn observe(&mut self, lease: Option<&Lease>) -> Progress {
        let held = lease.filter(|lease| !lease.holder_identity.is_empty());
        let Some((lease, renewed)) = held.and_then(|lease| Some((lease, lease.renew_time?))) else {
            return Progress::Waiting("there is no leader".into());
        };
        if self.current.as_ref().is_some_and(|(holder, _)| *holder != lease.holder_identity) {
            self.current = None;
        }
        let (_, first) = self.current.get_or_insert_with(|| {
            self.leaders_seen += 1;
            (lease.holder_identity.clone(), renewed)
        });
        let first = *first;
        if self.has_failed() {
            return Progress::Failed(KEEPS_LOSING_LEADER.into());
        }
        let proven = self.is_verified_by_rollout || has_held_long_enough(lease, self.settle);
        let needed = if self.is_one_renewal_enough && lease.acquire_time.is_some() {
            Duration::ZERO
        } else {
            self.settle
        };
        match renewed.duration_since(first).unsigned_abs() {
            held if proven && held >= needed && !held.is_zero() => Progress::Done,
            Duration::ZERO => Progress::Waiting("waiting for a leader to renew its lease".into()),
            _ => Progress::Waiting(format!(
                "{} is the leader; checking that it keeps the lease",
                lease.host()
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_metric_for_the_components_own_lease_shows_leadership() {
        let leads = |sample| {
            is_leader_in_metrics(
                Component::Scheduler,
                &format!("leader_election_master_status{sample}\n"),
            )
        };
        assert_eq!(leads(r#"{name="kube-scheduler"} 1"#), Some(true));
        assert_eq!(leads(r#"{name="kube-scheduler"} 0"#), Some(false));
        assert_eq!(leads(r#"{name="another"} 1"#), None);
    }

    #[test]
    fn a_lease_acquired_before_a_process_started_does_not_belong_to_it() {
        let started = Timestamp::from_second(100).unwrap();
        let is_own = |holder, won| was_acquired_by(&lease(holder, won, 200), "M1", started);
        assert_eq!(
            [is_own("m1_a", 101), is_own("m1_a", 99), is_own("m2_a", 101)],
            [true, false, false]
        );
    }

    #[test]
    fn a_run_in_a_rollout_watches_a_new_leader_for_the_settle_time_alone() {
        let mut term = LeaderWatch::in_run(Duration::from_secs(5), true);
        let done =
            [100, 104, 106].map(|at| term.observe(Some(&lease("a", 100, at))) == Progress::Done);
        assert_eq!(done, [false, false, true]);
    }

    #[test]
    fn every_spelling_of_false_turns_the_election_off() {
        let elects =
            |on| lease_name(Component::Scheduler, &Flags::parse(&[format!("--leader-elect={on}")]));
        assert_eq!(
            ["false", "False", "0", "T"].map(|on| elects(on).is_some()),
            [false, false, false, true]
        );
    }

    fn lease(holder: &str, won: i64, renewed: i64) -> Lease {
        Lease {
            holder_identity: holder.into(),
            acquire_time: Timestamp::from_second(won).ok(),
            renew_time: Timestamp::from_second(renewed).ok(),
            ..Lease::default()
        }
    }

    /// Each reading is the holder, its acquire time and its renew time.
    fn after(readings: &[(&str, i64, i64)]) -> Progress {
        let mut term = LeaderWatch::new(Duration::from_secs(5));
        let observe = |&(holder, won, renewed): &(&str, i64, i64)| {
            term.observe(Some(&lease(holder, won, renewed)))
        };
        readings.iter().map(observe).collect::<Vec<_>>().pop().unwrap()
    }

    #[test]
    fn an_old_leader_that_goes_on_renewing_is_steady() {
        assert_eq!(after(&[("a", 0, 100), ("a", 0, 106)]), Progress::Done);
    }

    #[test]
    fn the_lease_of_a_dead_leader_is_not_steady() {
        assert!(matches!(after(&[("a", 0, 100); 50]), Progress::Waiting(_)));
    }

    #[test]
    fn a_new_leader_must_hold_for_twice_as_long() {
        let handed_over = |last| after(&[("a", 0, 90), ("b", 100, 100), ("b", 100, last)]);
        assert!(matches!(handed_over(106), Progress::Waiting(_)));
        assert_eq!(handed_over(110), Progress::Done);
    }

    #[test]
    fn an_existing_leader_needs_one_renewal_and_twice_the_settle_time_since_acquiring() {
        let is_done = |renewals: &[i64]| {
            let mut term = LeaderWatch::since_acquired(Duration::from_secs(5));
            renewals
                .iter()
                .any(|&renewed| term.observe(Some(&lease("a", 100, renewed))) == Progress::Done)
        };
        assert_eq!([&[200, 200][..], &[104, 106], &[108, 110]].map(is_done), [false, false, true]);
    }

    #[test]
    fn leaders_that_die_one_after_another_fail() {
        let deaths = [("a", 0, 1), ("b", 20, 21), ("c", 40, 41), ("d", 60, 61)];
        assert!(matches!(after(&deaths), Progress::Failed(_)));
    }
}
