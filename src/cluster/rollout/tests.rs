use super::*;
use crate::change::ChangeSet;
use crate::change::tests::{change_of, recipe};
use crate::cluster::seal::Key;

const NODES: [&str; 3] = ["m1", "m2", "m3"];

fn rollout(passes: &[bool], terms: Terms) -> Rollout {
    Rollout {
        id: "r1".into(),
        change: "gc".into(),
        terms,
        passes: passes
            .iter()
            .map(|&irreversible| PassHead { name: "p".into(), irreversible })
            .collect(),
        seats: NODES.map(|node| Seat { node: node.into(), ..Seat::default() }).into(),
        ..Rollout::default()
    }
}

fn failed() -> Report {
    Report::Failed { reason: "it crashed".into(), touched: true }
}

/// Does every duty until none is left, with m1 as the leader, and returns the turns that were taken.
fn play(
    rollout: &mut Rollout,
    mut twist: impl FnMut(&mut Rollout, &str, Task) -> Option<Report>,
) -> String {
    let mut turns = Vec::new();
    while let Some((node, duty)) = NODES.iter().find_map(|node| Some((*node, rollout.duty(node)?)))
    {
        if duty.task == Task::Run {
            turns.push(format!(
                "{node}{}{}",
                if rollout.backing { '-' } else { '+' },
                rollout.pass
            ));
        }
        let report = twist(rollout, node, duty.task).unwrap_or(match duty.task {
            Task::Review => Report::Reviewed(Review {
                plan: Some("plan".into()),
                leads: (node == "m1").into(),
                ..Review::default()
            }),
            Task::Await => Report::Ready,
            Task::Run => Report::Changed,
            Task::Lead(_) => Report::Led,
            Task::Verify => Report::Done,
            Task::Outcomes => Report::Outcomes(Vec::new()),
        });
        rollout.hear(node, duty, report.clone());
        // A report whose reply was lost is sent again.
        let once = rollout.clone();
        rollout.hear(node, duty, report);
        assert_eq!(*rollout, once);
        assert!(rollout.seats.iter().filter(|seat| seat.mark == Mark::Running).count() <= 1);
    }
    turns.join(" ")
}

fn smoothly(rollout: &mut Rollout) -> String {
    play(rollout, |_, _, _| None)
}

fn failing(rollout: &mut Rollout, at: (&str, Task, usize)) -> String {
    play(rollout, |r, node, task| (!r.backing && (node, task, r.pass) == at).then(failed))
}

#[test]
fn standbys_go_first_and_each_pass_reaches_every_master_before_the_next() {
    let mut rollout = rollout(&[false, false], Terms::default());
    assert_eq!(smoothly(&mut rollout), "m2+0 m3+0 m1+0 m2+1 m3+1 m1+1");
    assert_eq!(rollout.state(), State::Done);
}

#[test]
fn one_refusal_keeps_every_master_untouched() {
    let mut rollout = rollout(&[false], Terms::default());
    let refusal = || Report::Failed { reason: "no".into(), touched: false };
    assert_eq!(play(&mut rollout, |_, node, _| (node != "m2").then(refusal)), "");
    assert_eq!((rollout.state(), rollout.fault.as_deref()), (State::Refused, Some("m1, m3: no")));
}

#[test]
fn a_failure_reverts_the_changed_masters_newest_first() {
    let mut one = rollout(&[false], Terms::default());
    assert_eq!(failing(&mut one, ("m1", Task::Run, 0)), "m2+0 m3+0 m1+0 m3-0 m2-0");
    let mut two = rollout(&[false, false], Terms::default());
    assert!(
        failing(&mut two, ("m2", Task::Verify, 1)).ends_with("m1+1 m1-1 m3-1 m2-1 m1-0 m3-0 m2-0")
    );
    assert_eq!([one.state(), two.state()], [State::RolledBack; 2]);
}

#[test]
fn told_only_to_halt_it_waits_for_a_person_to_resume_or_abort() {
    let mut halted = rollout(&[false], Terms { only_halt: true, ..Terms::default() });
    assert_eq!(failing(&mut halted, ("m3", Task::Run, 0)), "m2+0 m3+0");
    assert_eq!(halted.state(), State::Halted);
    let mut aborted = halted.clone();
    aborted.abort("ann");
    halted.resume();
    assert_eq!([smoothly(&mut halted), smoothly(&mut aborted)], ["m3+0 m1+0", "m2-0"]);
    assert_eq!([halted.state(), aborted.state()], [State::Done, State::Aborted]);
}

#[test]
fn an_irreversible_pass_pins_itself_and_those_before_it_once_it_has_begun() {
    let mut early = rollout(&[false, true], Terms::default());
    assert!(failing(&mut early, ("m2", Task::Review, 1)).ends_with("m1-0 m3-0 m2-0"));

    let mut all = Rollouts::default();
    all.start(&rollout(&[false, true], Terms::default())).unwrap();
    all.amend("r1", |late| {
        assert!(failing(late, ("m2", Task::Run, 1)).ends_with("m1+0 m2+1"));
        assert_eq!(late.state(), State::Halted);
        late.abort("ann");
        assert_eq!((smoothly(late).as_str(), late.state()), ("", State::Abandoned));
    });
    assert!(all.pinned.contains("gc") && all.entries.is_empty());

    all.start(&Rollout { id: "r2".into(), ..rollout(&[false, true], Terms::default()) }).unwrap();
    assert_eq!(all.amend("r2", |again| failing(again, ("m3", Task::Run, 0))).unwrap(), "m2+0 m3+0");
}

#[test]
fn a_canary_pauses_once_and_an_abort_lets_the_master_at_work_finish() {
    let mut rollout = rollout(&[false], Terms { canary: Some(1), ..Terms::default() });
    assert_eq!((smoothly(&mut rollout).as_str(), rollout.state()), ("m2+0", State::Paused));
    rollout.resume();
    let turns = play(&mut rollout, |rollout, node, task| {
        if (node, task, rollout.backing) == ("m3", Task::Run, false) {
            rollout.abort("ann");
        }
        None
    });
    assert_eq!((turns.as_str(), rollout.state()), ("m3+0 m3-0 m2-0", State::Aborted));
}

#[test]
fn a_canary_of_every_master_pauses_before_the_next_pass() {
    let mut rollout = rollout(&[false, true], Terms { canary: Some(3), ..Terms::default() });
    assert_eq!(
        (smoothly(&mut rollout).as_str(), rollout.state(), rollout.pinned),
        ("m2+0 m3+0 m1+0", State::Paused, 0)
    );
}

#[test]
fn a_run_that_a_person_took_over_is_reverted_with_the_rest() {
    let mut rollout = rollout(&[false], Terms::default());
    let turns = play(&mut rollout, |r, node, task| {
        ((node, task, r.backing) == ("m3", Task::Run, false))
            .then(|| Report::Overtaken("stuck".into()))
    });
    assert_eq!(turns, "m2+0 m3+0 m3-0 m2-0");
}

#[test]
fn a_dead_master_is_the_last_to_be_rolled_back() {
    let mut rollout = rollout(&[false], Terms { canary: Some(2), ..Terms::default() });
    smoothly(&mut rollout);
    rollout.abort("ann");
    rollout.miss(|node| node != "m3");
    assert_eq!(smoothly(&mut rollout), "m2-0 m3-0");
}

#[test]
fn an_interrupted_turn_is_taken_again_but_not_for_ever() {
    let mut rollout = rollout(&[false], Terms::default());
    let turns = play(&mut rollout, |_, node, task| {
        ((node, task) == ("m3", Task::Run)).then_some(Report::Interrupted)
    });
    assert_eq!(turns, "m2+0 m3+0 m3+0 m3+0 m2-0");
}

#[test]
fn a_master_that_dies_fails_the_review_but_is_waited_for_in_its_turn() {
    let mut early = rollout(&[false], Terms::default());
    early.miss(|node| node != "m3");
    assert_eq!((smoothly(&mut early).as_str(), early.state()), ("", State::Refused));
    let mut late = rollout(&[false], Terms::default());
    play(&mut late, |rollout, _, task| {
        if matches!(task, Task::Await | Task::Run | Task::Verify) {
            let before = rollout.clone();
            rollout.miss(|_| false);
            assert_eq!(*rollout, before);
        }
        None
    });
}

#[test]
fn a_key_that_differs_between_masters_is_refused() {
    let mut rollout = rollout(&[false], Terms::default());
    let review = |node: &str| Review {
        sources: [("/key".into(), (node == "m3").to_string())].into(),
        ..Review::default()
    };
    play(&mut rollout, |_, node, _| Some(Report::Reviewed(review(node))));
    assert_eq!(rollout.fault.as_deref(), Some("/key is not the same on m1 and m3"));
}

#[test]
fn one_rollout_is_active_at_a_time_and_its_change_stands_until_it_is_reverted() {
    let (mut all, first) = (Rollouts::default(), rollout(&[false], Terms::default()));
    let second = Rollout { id: "r2".into(), reverts: true, ..first.clone() };
    assert!(all.start(&first).is_ok() && all.start(&first).is_ok() && all.start(&second).is_err());
    all.amend("r1", smoothly);
    assert_eq!(all.entries[0].rollout, "r1");
    all.start(&second).unwrap();
    all.amend("r2", smoothly);
    assert!(all.entries.is_empty());
}

#[test]
fn a_pause_never_holds_back_a_rollback() {
    let mut rollout = rollout(&[false], Terms { canary: Some(2), ..Terms::default() });
    smoothly(&mut rollout);
    rollout.abort("ann");
    let turns = play(&mut rollout, |rollout, _, _| {
        rollout.pause("bob");
        None
    });
    assert_eq!((turns.as_str(), rollout.state()), ("m3-0 m2-0", State::Aborted));
}

#[test]
fn a_turn_that_is_held_back_is_neither_a_failure_nor_an_interruption() {
    let (mut rollout, mut freezes) = (rollout(&[false], Terms::default()), 0..5);
    play(&mut rollout, |_, node, task| {
        let frozen = (node, task) == ("m3", Task::Run) && freezes.next().is_some();
        frozen.then(|| Report::HeldBack("blocked".into()))
    });
    assert_eq!((freezes.next(), rollout.state()), (None, State::Done));
}

/// Plays until m3 is given `task` in `pass`, and then gives up on it.
fn losing_m3_at(rollout: &mut Rollout, task: Task, pass: usize) {
    play(rollout, |r, node, given| {
        if (node, given, r.pass, r.backing) == ("m3", task, pass, false) {
            r.give_up_on("m3", Duration::from_secs(360));
        }
        None
    });
}

#[test]
fn an_agent_that_stays_away_fails_the_rollout_in_every_phase_but_its_own_turn() {
    for (task, pass) in [(Task::Await, 0), (Task::Verify, 0), (Task::Review, 1)] {
        let mut rollout = rollout(&[false, false], Terms::default());
        losing_m3_at(&mut rollout, task, pass);
        assert_eq!(rollout.state(), State::RolledBack, "{task:?}");
        assert_eq!(rollout.fault.unwrap(), "m3: its agent has been gone for 6m");
    }
    let mut in_turn = rollout(&[false], Terms::default());
    losing_m3_at(&mut in_turn, Task::Run, 0);
    assert_eq!(in_turn.state(), State::Done);
}

#[test]
fn a_rollback_halts_for_an_agent_that_stays_away_and_ends_once_it_is_back() {
    let mut rollout = rollout(&[false], Terms { canary: Some(1), ..Terms::default() });
    smoothly(&mut rollout);
    rollout.abort("ann");
    rollout.give_up_on("m2", Duration::from_secs(360));
    assert_eq!(rollout.state(), State::Halted);
    assert_eq!((smoothly(&mut rollout).as_str(), rollout.state()), ("m2-0", State::Aborted));
}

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
    fn new(terms: Terms, review: impl Fn(&str) -> Review, winners: &[&'static str]) -> Self {
        let mut rollout = rollout(&[false], terms);
        for node in NODES {
            rollout.hear(node, rollout.duty(node).unwrap(), Report::Reviewed(review(node)));
        }
        Self { rollout, leader: "m1", winners: Vec::from(winners).into_iter(), kills_leader: false }
    }

    /// `+` is a change, `-` a revert, `>` a hand-over, and `*` a leader's proof.
    fn play(&mut self) -> String {
        let mut events = Vec::new();
        while let Some((node, duty)) = self.next() {
            let seat = self.rollout.seats.iter().find(|seat| seat.node == node).unwrap();
            let (sign, report) = match (duty.task, self.rollout.phase) {
                (Task::Lead(_), _) if self.rollout.is_unchanged(seat, SCHEDULER) => {
                    ("", Report::Ready)
                }
                (Task::Lead(_), _) if self.kills_leader => ("", failed()),
                (Task::Lead(_), _) => ("*", Report::Led),
                (Task::Run, Phase::Lead(_)) => (">", Report::Changed),
                (Task::Run, _) => (if self.rollout.backing { "-" } else { "+" }, Report::Changed),
                (Task::Await, _) => {
                    let first = self.rollout.leader_to_go_first(node, &[self.leader.into()]);
                    let first = first.filter(|_| self.rollout.follows_leaders());
                    ("", first.map_or(Report::Ready, Report::Yielded))
                }
                _ => ("", Report::Done),
            };
            if duty.task == Task::Run && node == self.leader {
                self.leader = self.winners.next().unwrap_or(node);
            }
            events.extend((!sign.is_empty()).then(|| format!("{node}{sign}")));
            (0..2).for_each(|_| self.rollout.hear(node, duty, report.clone()));
        }
        events.join(" ")
    }

    /// A standby has nothing to report of an election.
    fn next(&self) -> Option<(&'static str, Duty)> {
        let mut duties = NODES.iter().filter_map(|node| Some((*node, self.rollout.duty(node)?)));
        duties.find(|(node, duty)| !matches!(duty.task, Task::Lead(_)) || *node == self.leader)
    }
}

fn candidate(node: &str) -> Review {
    Review {
        plan: Some("plan".into()),
        leads: (node == "m1").into(),
        works: [SCHEDULER].into(),
        elects: [SCHEDULER].into(),
        host: node.into(),
        ..Review::default()
    }
}

fn keeping_the_lead(node: &str) -> Review {
    Review { keeps_lead: node == "m1", ..candidate(node) }
}

#[test]
fn a_leader_that_passes_its_lease_to_its_own_successor_goes_first_and_costs_no_hand_over() {
    let mut election = Election::new(Terms::default(), keeping_the_lead, &["m1"]);
    assert_eq!(election.play(), "m1+ m2+ m1* m3+");
    assert_eq!(election.rollout.state(), State::Done);
}

#[test]
fn a_standby_that_gets_the_lease_goes_next() {
    let mut election = Election::new(Terms::default(), keeping_the_lead, &["m3", "m1"]);
    assert_eq!(election.play(), "m1+ m3+ m1* m2+");
}

#[test]
fn the_last_unchanged_copy_hands_over_until_a_changed_one_has_led() {
    let mut missed = Election::new(Terms::default(), keeping_the_lead, &["m2", "m3", "m2"]);
    assert_eq!(missed.play(), "m1+ m2+ m3> m2* m3+");
    let mut plain = Election::new(Terms::default(), candidate, &["m1", "m3"]);
    assert_eq!(plain.play(), "m2+ m3+ m1> m1> m3* m1+");
}

#[test]
fn a_change_that_kills_the_leader_never_reaches_the_last_master() {
    let mut election = Election::new(Terms::default(), candidate, &["m2", "m1"]);
    election.kills_leader = true;
    assert_eq!(election.play(), "m2+ m3+ m1> m3- m2-");
    assert_eq!(election.rollout.state(), State::RolledBack);
}

#[test]
fn a_canary_leads_before_the_rollout_pauses() {
    let canary = Terms { canary: Some(1), ..Terms::default() };
    let mut election = Election::new(canary, candidate, &["m3", "m2"]);
    assert_eq!(
        (election.play().as_str(), election.rollout.state()),
        ("m2+ m1> m3> m2*", State::Paused)
    );
    election.rollout.resume();
    assert_eq!(election.play(), "m3+ m1+");
}

#[test]
fn a_change_that_the_standbys_took_earlier_leads_before_the_first_turn() {
    let review = |node: &str| match node {
        "m1" => candidate(node),
        _ => Review { works: [SCHEDULER].into(), ..Review::default() },
    };
    assert_eq!(Election::new(Terms::default(), review, &["m2"]).play(), "m1> m2* m1+");
}

#[test]
fn a_leader_that_a_condition_exempts_from_any_edit_hands_over() {
    let play = |review: &dyn Fn(&str) -> Review, winners: &[_]| {
        Election::new(Terms::default(), review, winners).play()
    };
    let exempt = |review| Review { exempt: [(SCHEDULER, 0)].into(), ..review };
    let idle = || exempt(Review { works: [SCHEDULER].into(), ..Review::default() });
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
fn a_rewrite_has_paused_only_once_no_master_is_at_work_on_it() {
    let mut rollout = rollout(&[false], Terms::default());
    rollout.pause("ann");
    let mut state_after = |node, report| {
        rollout.hear(node, rollout.duty(node).unwrap(), report);
        rollout.state()
    };
    state_after("m1", Report::Reviewed(Review::default()));
    state_after("m2", Report::Waiting(PAUSED.into()));
    assert_eq!(state_after("m3", Report::Waiting("rewriting".into())), State::Planning);
    assert_eq!(state_after("m3", Report::Waiting(PAUSED.into())), State::Paused);
}

#[test]
fn a_last_copy_that_is_already_broken_is_repaired_without_an_election() {
    let review = |node: &str| Review { works: [].into(), ..candidate(node) };
    assert_eq!(Election::new(Terms::default(), review, &[]).play(), "m2+ m3+ m1+");
}

#[test]
fn hand_overs_that_never_bring_a_changed_leader_end_in_a_rollback() {
    let mut election = Election::new(Terms::default(), candidate, &[]);
    assert_eq!(election.play(), format!("m2+ m3+ {}m3- m2-", "m1> ".repeat(12)));
    assert!(election.rollout.fault.unwrap().contains("none was seen to lead"));
}

#[test]
fn a_pause_holds_back_a_hand_over() {
    let mut election = Election::new(Terms::default(), candidate, &["m2"]);
    for node in ["m2", "m3"] {
        for report in [Report::Ready, Report::Changed] {
            election.rollout.hear(node, election.rollout.duty(node).unwrap(), report);
        }
    }
    election.rollout.pause("ann");
    assert_eq!((election.play().as_str(), election.rollout.state()), ("", State::Paused));
    election.rollout.resume();
    assert_eq!(election.play(), "m1> m2* m1+");
}

fn of_set(id: &str, set: &ChangeSet) -> Rollout {
    let passes = Vec::from_iter(set.passes().iter().map(|pass| pass.irreversible));
    let effect = Some(Effect::of(set, &Key::derive(b"")));
    Rollout {
        id: id.into(),
        change: set.name.clone(),
        effect,
        ..rollout(&passes, Terms::default())
    }
}

fn finish(all: &mut Rollouts, rollout: &Rollout) {
    all.start(rollout).unwrap();
    all.amend(&rollout.id, smoothly);
}

fn flag(flags: &str) -> ChangeSet {
    change_of(Component::Etcd, &format!("flags: {{set: {{{flags}}}}}")).into()
}

#[test]
fn the_record_adds_up_until_a_name_is_declared_and_holds_no_restart() {
    let mut all = Rollouts::default();
    let mut after = |id: &str, set: ChangeSet| {
        finish(&mut all, &of_set(id, &set));
        crate::list(all.entries.iter().map(|entry| &entry.rollout))
    };
    assert_eq!(after("1", change_of(Component::Etcd, "restart: true").into()), "");
    assert_eq!([after("2", flag("a: 1")), after("3", flag("b: 1"))], ["2", "2, 3"]);
    assert_eq!(after("4", flag("a: 2")), "3, 4");
    assert_eq!(after("5", ChangeSet { declares: true, ..flag("c: 1") }), "5");
    assert_eq!(after("6", ChangeSet::reverting("test", 0)), "");
}

#[test]
fn the_same_content_again_keeps_its_author_and_alters_nothing() {
    let (mut all, set) = (Rollouts::default(), ChangeSet { declares: true, ..flag("a: 1") });
    finish(&mut all, &Rollout { by: "first".into(), ..of_set("1", &set) });
    let again = Rollout { by: "second".into(), ..of_set("2", &set) };
    assert!(!all.is_changed_by(again.effect.as_ref().unwrap()));
    assert!(all.is_changed_by(of_set("", &flag("a: 2")).effect.as_ref().unwrap()));
    finish(&mut all, &again);
    assert_eq!(all.entries[0].author.as_ref().unwrap().by, "first");
}

#[test]
fn dry_runs_never_push_a_real_rollout_out() {
    let mut all = Rollouts::default();
    finish(&mut all, &of_set("real", &flag("a: 1")));
    for id in 0..100 {
        let terms = Terms { dry_run: true, ..Terms::default() };
        finish(&mut all, &Rollout { terms, ..of_set(&id.to_string(), &flag("a: 2")) });
    }
    assert!(all.get("real").is_some() && all.recent.len() < 10);
    assert_eq!(all.entries[0].rollout, "real");
}

#[test]
fn an_abandoned_rollout_leaves_the_passes_that_all_finished_and_takes_none_back() {
    let changes = vec![flag("a: 1").changes.remove(0), recipe("encryption-at-rest")];
    let (mut all, set) = (Rollouts::default(), ChangeSet { changes, ..ChangeSet::default() });
    let abandon_in_writing = |all: &mut Rollouts, id: &str| {
        all.start(&of_set(id, &set)).unwrap();
        all.amend(id, |rollout| failing(rollout, ("m1", Task::Run, 2)));
        all.amend(id, |rollout| rollout.abandon("root"));
        Vec::from_iter(all.entries.iter().map(|entry| entry.passes))
    };
    assert_eq!(abandon_in_writing(&mut all, "1"), [None, Some(1)]);
    assert_eq!(crate::list(&all.pinned), "encryption-at-rest");
    finish(&mut all, &of_set("2", &set));
    assert_eq!(abandon_in_writing(&mut all, "3"), [None, None]);
}

#[test]
fn a_rollout_with_only_kubeadms_config_to_write_verifies_and_is_done() {
    let (mut rollout, mut verified) = (rollout(&[false], Terms::default()), 0);
    let turns = play(&mut rollout, |_, _, task| {
        verified += usize::from(task == Task::Verify);
        let review = Review { writes_config: true, ..Review::default() };
        (task == Task::Review).then_some(Report::Reviewed(review))
    });
    assert_eq!((&*turns, verified, rollout.state()), ("", 3, State::Done));
}
