//! Rollouts of a component that elects a leader.

use super::*;

const SCHEDULER: Component = Component::Scheduler;

/// A rollout of a scheduler flag, with m1 as the leader.
struct Election {
    rollout: Rollout,
    leader: &'static str,
    /// Who wins each time that a leader is restarted.
    winners: std::vec::IntoIter<&'static str>,
    kills_leader: bool,
}

impl Election {
    fn new(
        options: RolloutOptions,
        review: impl Fn(&str) -> Review,
        winners: &[&'static str],
    ) -> Self {
        let mut rollout = rollout(&[false], options);
        for node in NODES {
            rollout.record_report(
                node,
                rollout.assignment(node).unwrap(),
                Report::Reviewed(review(node)),
            );
        }
        Self { rollout, leader: "m1", winners: Vec::from(winners).into_iter(), kills_leader: false }
    }

    /// `+` is a change, `-` a revert, `>` a hand-over, and `*` a leader's proof.
    fn play(&mut self) -> String {
        let mut events = Vec::new();
        while let Some((node, assignment)) = self.next() {
            let status = self.rollout.nodes.iter().find(|status| status.node == node).unwrap();
            let (sign, report) = match (assignment.task, self.rollout.phase) {
                (Task::Lead(_), _) if self.rollout.is_unchanged(status, SCHEDULER) => {
                    ("", Report::Ready)
                }
                (Task::Lead(_), _) if self.kills_leader => ("", failed()),
                (Task::Lead(_), _) => ("*", Report::LeaderProven),
                (Task::Run, Phase::Lead(_)) => (">", Report::Changed),
                (Task::Run, _) => {
                    (if self.rollout.rolling_back { "-" } else { "+" }, Report::Changed)
                }
                (Task::WaitToStart, _) => {
                    let first = self.rollout.leader_to_go_first(node, &[self.leader.into()]);
                    let first = first.filter(|_| self.rollout.is_changing_leaders_first());
                    ("", first.map_or(Report::Ready, Report::Yielded))
                }
                _ => ("", Report::Done),
            };
            if assignment.task == Task::Run && node == self.leader {
                self.leader = self.winners.next().unwrap_or(node);
            }
            events.extend((!sign.is_empty()).then(|| format!("{node}{sign}")));
            (0..2).for_each(|_| self.rollout.record_report(node, assignment, report.clone()));
        }
        events.join(" ")
    }

    /// A standby has nothing to report of an election.
    fn next(&self) -> Option<(&'static str, Assignment)> {
        let mut assignments =
            NODES.iter().filter_map(|node| Some((*node, self.rollout.assignment(node)?)));
        assignments.find(|(node, assignment)| {
            !matches!(assignment.task, Task::Lead(_)) || *node == self.leader
        })
    }
}

fn candidate(node: &str) -> Review {
    Review {
        plan: Some("plan".into()),
        leader_count: (node == "m1").into(),
        healthy: [SCHEDULER].into(),
        leader_elected: [SCHEDULER].into(),
        host: node.into(),
        ..Review::default()
    }
}

fn keeping_the_lead(node: &str) -> Review {
    Review { keeps_leadership: node == "m1", ..candidate(node) }
}

#[test]
fn a_leader_that_passes_its_lease_to_its_own_successor_goes_first_and_costs_no_hand_over() {
    let mut election = Election::new(RolloutOptions::default(), keeping_the_lead, &["m1"]);
    assert_eq!(election.play(), "m1+ m2+ m1* m3+");
    assert_eq!(election.rollout.state(), State::Done);
}

#[test]
fn a_standby_that_gets_the_lease_goes_next() {
    let mut election = Election::new(RolloutOptions::default(), keeping_the_lead, &["m3", "m1"]);
    assert_eq!(election.play(), "m1+ m3+ m1* m2+");
}

#[test]
fn the_last_unchanged_copy_hands_over_until_a_changed_one_has_led() {
    let mut missed =
        Election::new(RolloutOptions::default(), keeping_the_lead, &["m2", "m3", "m2"]);
    assert_eq!(missed.play(), "m1+ m2+ m3> m2* m3+");
    let mut plain = Election::new(RolloutOptions::default(), candidate, &["m1", "m3"]);
    assert_eq!(plain.play(), "m2+ m3+ m1> m1> m3* m1+");
}

#[test]
fn a_change_that_kills_the_leader_never_reaches_the_last_master() {
    let mut election = Election::new(RolloutOptions::default(), candidate, &["m2", "m1"]);
    election.kills_leader = true;
    assert_eq!(election.play(), "m2+ m3+ m1> m3- m2-");
    assert_eq!(election.rollout.state(), State::RolledBack);
}

#[test]
fn a_canary_leads_before_the_rollout_pauses() {
    let canary = RolloutOptions { canary: Some(1), ..RolloutOptions::default() };
    let mut election = Election::new(canary, candidate, &["m3", "m2"]);
    assert_eq!(
        (election.play().as_str(), election.rollout.state()),
        ("m2+ m1> m3> m2*", State::Paused)
    );
    election.rollout.resume();
    assert_eq!(election.play(), "m3+ m1+");
}

#[test]
fn if_the_standbys_already_have_the_change_one_must_lead_before_the_first_turn() {
    let review = |node: &str| match node {
        "m1" => candidate(node),
        _ => Review { healthy: [SCHEDULER].into(), ..Review::default() },
    };
    assert_eq!(Election::new(RolloutOptions::default(), review, &["m2"]).play(), "m1> m2* m1+");
}

#[test]
fn a_copy_that_has_the_change_and_was_starting_at_the_review_is_seen_to_lead() {
    let review = |node: &str| match node {
        "m3" => Review::default(),
        _ => keeping_the_lead(node),
    };
    let mut election = Election::new(RolloutOptions::default(), review, &["m3"]);
    assert_eq!(election.play(), "m1+ m3* m2+");
}

#[test]
fn a_leader_that_a_condition_exempts_from_any_edit_hands_over() {
    let play = |review: &dyn Fn(&str) -> Review, winners: &[_]| {
        Election::new(RolloutOptions::default(), review, winners).play()
    };
    let exempt = |review| Review { exempt: [(SCHEDULER, 0)].into(), ..review };
    let idle = || exempt(Review { healthy: [SCHEDULER].into(), ..Review::default() });
    let leader_only = |node: &str| if node == "m1" { idle() } else { candidate(node) };
    assert_eq!(play(&leader_only, &["m2"]), "m2+ m1> m2* m3+");
    let all_but_one = |node: &str| if node == "m3" { candidate(node) } else { idle() };
    assert_eq!(play(&all_but_one, &["m2", "m3"]), "m3+ m1> m2> m3*");
    let in_part =
        |node: &str| if node == "m1" { exempt(keeping_the_lead(node)) } else { candidate(node) };
    assert_eq!(play(&in_part, &["m1", "m2"]), "m1+ m2+ m1> m2* m3+");
    assert_eq!(play(&|node| exempt(keeping_the_lead(node)), &["m1"]), "m1+ m2+ m1* m3+");
}

#[test]
fn reencryption_counts_as_paused_only_once_every_master_has_stopped() {
    let mut rollout = rollout(&[false], RolloutOptions::default());
    rollout.pause("ann");
    let mut state_after = |node, report| {
        rollout.record_report(node, rollout.assignment(node).unwrap(), report);
        rollout.state()
    };
    state_after("m1", Report::Reviewed(Review::default()));
    state_after("m2", Report::Waiting(PAUSED.into()));
    assert_eq!(state_after("m3", Report::Waiting("rewriting".into())), State::Planning);
    assert_eq!(state_after("m3", Report::Waiting(PAUSED.into())), State::Paused);
}

#[test]
fn a_last_copy_that_is_already_broken_is_repaired_without_an_election() {
    let review = |node: &str| Review { healthy: [].into(), ..candidate(node) };
    assert_eq!(Election::new(RolloutOptions::default(), review, &[]).play(), "m2+ m3+ m1+");
}

#[test]
fn hand_overs_that_never_bring_a_changed_leader_end_in_a_rollback() {
    let mut election = Election::new(RolloutOptions::default(), candidate, &[]);
    assert_eq!(election.play(), format!("m2+ m3+ {}m3- m2-", "m1> ".repeat(12)));
    assert!(election.rollout.fault.unwrap().contains("none was seen to lead"));
}

#[test]
fn a_pause_holds_back_a_hand_over() {
    let mut election = Election::new(RolloutOptions::default(), candidate, &["m2"]);
    for node in ["m2", "m3"] {
        for report in [Report::Ready, Report::Changed] {
            election.rollout.record_report(
                node,
                election.rollout.assignment(node).unwrap(),
                report,
            );
        }
    }
    election.rollout.pause("ann");
    assert_eq!((election.play().as_str(), election.rollout.state()), ("", State::Paused));
    election.rollout.resume();
    assert_eq!(election.play(), "m1> m2* m1+");
}
