mod changes_in_force;
mod leader_trial;

use super::*;

const NODES: [&str; 3] = ["m1", "m2", "m3"];

fn rollout(passes: &[bool], options: RolloutOptions) -> Rollout {
    Rollout {
        id: "r1".into(),
        change: "gc".into(),
        options,
        passes: passes
            .iter()
            .map(|&irreversible| PassSummary { name: "p".into(), irreversible })
            .collect(),
        nodes: NODES.map(|node| NodeStatus { node: node.into(), ..NodeStatus::default() }).into(),
        ..Rollout::default()
    }
}

fn failed() -> Report {
    Report::Failed { reason: "it crashed".into(), touched: true }
}

/// Carries out assignments until none is left, with m1 as the leader. Returns the turns taken.
fn play(
    rollout: &mut Rollout,
    mut override_report: impl FnMut(&mut Rollout, &str, Task) -> Option<Report>,
) -> String {
    let mut turns = Vec::new();
    while let Some((node, assignment)) =
        NODES.iter().find_map(|node| Some((*node, rollout.assignment(node)?)))
    {
        if assignment.task == Task::Run {
            turns.push(format!(
                "{node}{}{}",
                if rollout.rolling_back { '-' } else { '+' },
                rollout.pass
            ));
        }
        let report =
            override_report(rollout, node, assignment.task).unwrap_or(match assignment.task {
                Task::Review => Report::Reviewed(Review {
                    plan: Some("plan".into()),
                    leader_count: (node == "m1").into(),
                    ..Review::default()
                }),
                Task::WaitToStart => Report::Ready,
                Task::Run => Report::Changed,
                Task::Lead(_) => Report::LeaderProven,
                Task::Verify => Report::Done,
                Task::Outcomes => Report::Outcomes(Vec::new()),
            });
        rollout.record_report(node, assignment, report.clone());
        // A report whose reply was lost is sent again.
        let once = rollout.clone();
        rollout.record_report(node, assignment, report);
        assert_eq!(*rollout, once);
        assert!(
            rollout.nodes.iter().filter(|status| status.phase == NodePhase::Running).count() <= 1
        );
    }
    turns.join(" ")
}

fn play_without_failures(rollout: &mut Rollout) -> String {
    play(rollout, |_, _, _| None)
}

fn play_failing_at(rollout: &mut Rollout, at: (&str, Task, usize)) -> String {
    play(rollout, |r, node, task| (!r.rolling_back && (node, task, r.pass) == at).then(failed))
}

#[test]
fn standbys_go_first_and_each_pass_reaches_every_master_before_the_next() {
    let mut rollout = rollout(&[false, false], RolloutOptions::default());
    assert_eq!(play_without_failures(&mut rollout), "m2+0 m3+0 m1+0 m2+1 m3+1 m1+1");
    assert_eq!(rollout.state(), State::Done);
}

#[test]
fn one_refusal_keeps_every_master_untouched() {
    let mut rollout = rollout(&[false], RolloutOptions::default());
    let refusal = || Report::Failed { reason: "no".into(), touched: false };
    assert_eq!(play(&mut rollout, |_, node, _| (node != "m2").then(refusal)), "");
    assert_eq!((rollout.state(), rollout.fault.as_deref()), (State::Refused, Some("m1, m3: no")));
}

#[test]
fn a_failure_reverts_the_changed_masters_newest_first() {
    let mut one = rollout(&[false], RolloutOptions::default());
    assert_eq!(play_failing_at(&mut one, ("m1", Task::Run, 0)), "m2+0 m3+0 m1+0 m3-0 m2-0");
    let mut two = rollout(&[false, false], RolloutOptions::default());
    assert!(
        play_failing_at(&mut two, ("m2", Task::Verify, 1))
            .ends_with("m1+1 m1-1 m3-1 m2-1 m1-0 m3-0 m2-0")
    );
    assert_eq!([one.state(), two.state()], [State::RolledBack; 2]);
}

#[test]
fn with_only_halt_a_failed_rollout_waits_for_resume_or_abort() {
    let mut halted =
        rollout(&[false], RolloutOptions { only_halt: true, ..RolloutOptions::default() });
    assert_eq!(play_failing_at(&mut halted, ("m3", Task::Run, 0)), "m2+0 m3+0");
    assert_eq!(halted.state(), State::Halted);
    let mut aborted = halted.clone();
    aborted.abort("ann");
    halted.resume();
    assert_eq!(
        [play_without_failures(&mut halted), play_without_failures(&mut aborted)],
        ["m3+0 m1+0", "m2-0"]
    );
    assert_eq!([halted.state(), aborted.state()], [State::Done, State::Aborted]);
}

#[test]
fn once_an_irreversible_pass_has_begun_neither_it_nor_earlier_passes_are_undone() {
    let mut early = rollout(&[false, true], RolloutOptions::default());
    assert!(play_failing_at(&mut early, ("m2", Task::Review, 1)).ends_with("m1-0 m3-0 m2-0"));

    let mut all = Rollouts::default();
    all.start(&rollout(&[false, true], RolloutOptions::default())).unwrap();
    all.update("r1", |late| {
        assert!(play_failing_at(late, ("m2", Task::Run, 1)).ends_with("m1+0 m2+1"));
        assert_eq!(late.state(), State::Halted);
        late.abort("ann");
        assert_eq!((play_without_failures(late).as_str(), late.state()), ("", State::Abandoned));
    });
    assert!(all.irreversible.contains("gc") && all.entries.is_empty());

    all.start(&Rollout { id: "r2".into(), ..rollout(&[false, true], RolloutOptions::default()) })
        .unwrap();
    assert_eq!(
        all.update("r2", |again| play_failing_at(again, ("m3", Task::Run, 0))).unwrap(),
        "m2+0 m3+0"
    );
}

#[test]
fn a_canary_pauses_once_and_an_abort_lets_the_master_at_work_finish() {
    let mut rollout =
        rollout(&[false], RolloutOptions { canary: Some(1), ..RolloutOptions::default() });
    assert_eq!(
        (play_without_failures(&mut rollout).as_str(), rollout.state()),
        ("m2+0", State::Paused)
    );
    rollout.resume();
    let turns = play(&mut rollout, |rollout, node, task| {
        if (node, task, rollout.rolling_back) == ("m3", Task::Run, false) {
            rollout.abort("ann");
        }
        None
    });
    assert_eq!((turns.as_str(), rollout.state()), ("m3+0 m3-0 m2-0", State::Aborted));
}

#[test]
fn a_canary_of_every_master_pauses_before_the_next_pass() {
    let mut rollout =
        rollout(&[false, true], RolloutOptions { canary: Some(3), ..RolloutOptions::default() });
    assert_eq!(
        (
            play_without_failures(&mut rollout).as_str(),
            rollout.state(),
            rollout.irreversible_passes
        ),
        ("m2+0 m3+0 m1+0", State::Paused, 0)
    );
}

#[test]
fn a_run_that_a_person_took_over_is_reverted_with_the_rest() {
    let mut rollout = rollout(&[false], RolloutOptions::default());
    let turns = play(&mut rollout, |r, node, task| {
        ((node, task, r.rolling_back) == ("m3", Task::Run, false))
            .then(|| Report::Superseded("stuck".into()))
    });
    assert_eq!(turns, "m2+0 m3+0 m3-0 m2-0");
}

#[test]
fn a_dead_master_is_the_last_to_be_rolled_back() {
    let mut rollout =
        rollout(&[false], RolloutOptions { canary: Some(2), ..RolloutOptions::default() });
    play_without_failures(&mut rollout);
    rollout.abort("ann");
    rollout.handle_missing_agents(|node| node != "m3");
    assert_eq!(play_without_failures(&mut rollout), "m2-0 m3-0");
}

#[test]
fn an_interrupted_turn_is_taken_again_but_not_for_ever() {
    let mut rollout = rollout(&[false], RolloutOptions::default());
    let turns = play(&mut rollout, |_, node, task| {
        ((node, task) == ("m3", Task::Run)).then_some(Report::Interrupted { touched: false })
    });
    assert_eq!(turns, "m2+0 m3+0 m3+0 m3+0 m2-0");
}

#[test]
fn a_master_that_dies_fails_the_review_but_is_waited_for_in_its_turn() {
    let mut early = rollout(&[false], RolloutOptions::default());
    early.handle_missing_agents(|node| node != "m3");
    assert_eq!((play_without_failures(&mut early).as_str(), early.state()), ("", State::Refused));
    let mut late = rollout(&[false], RolloutOptions::default());
    play(&mut late, |rollout, _, task| {
        if matches!(task, Task::WaitToStart | Task::Run | Task::Verify) {
            let before = rollout.clone();
            rollout.handle_missing_agents(|_| false);
            assert_eq!(*rollout, before);
        }
        None
    });
}

#[test]
fn a_key_that_differs_between_masters_is_refused() {
    let mut rollout = rollout(&[false], RolloutOptions::default());
    let review = |node: &str| Review {
        sources: [("/key".into(), (node == "m3").to_string())].into(),
        ..Review::default()
    };
    play(&mut rollout, |_, node, _| Some(Report::Reviewed(review(node))));
    assert_eq!(rollout.fault.as_deref(), Some("/key is not the same on m1 and m3"));
}

#[test]
fn one_rollout_is_active_at_a_time_and_its_change_is_recorded_until_it_is_reverted() {
    let (mut all, first) = (Rollouts::default(), rollout(&[false], RolloutOptions::default()));
    let second = Rollout { id: "r2".into(), reverts: true, ..first.clone() };
    assert!(all.start(&first).is_ok() && all.start(&first).is_ok() && all.start(&second).is_err());
    all.update("r1", play_without_failures);
    assert_eq!(all.entries[0].rollout, "r1");
    all.start(&second).unwrap();
    all.update("r2", play_without_failures);
    assert!(all.entries.is_empty());
}

#[test]
fn a_pause_never_holds_back_a_rollback() {
    let mut rollout =
        rollout(&[false], RolloutOptions { canary: Some(2), ..RolloutOptions::default() });
    play_without_failures(&mut rollout);
    rollout.abort("ann");
    let turns = play(&mut rollout, |rollout, _, _| {
        rollout.pause("bob");
        None
    });
    assert_eq!((turns.as_str(), rollout.state()), ("m3-0 m2-0", State::Aborted));
}

#[test]
fn a_turn_that_is_held_back_is_neither_a_failure_nor_an_interruption() {
    let (mut rollout, mut freezes) = (rollout(&[false], RolloutOptions::default()), 0..5);
    play(&mut rollout, |_, node, task| {
        let frozen = (node, task) == ("m3", Task::Run) && freezes.next().is_some();
        frozen.then(|| Report::Deferred("blocked".into()))
    });
    assert_eq!((freezes.next(), rollout.state()), (None, State::Done));
}

/// Plays until m3 is given `task` in `pass`, and then gives up on it.
fn losing_m3_at(rollout: &mut Rollout, task: Task, pass: usize) {
    play(rollout, |r, node, given| {
        if (node, given, r.pass, r.rolling_back) == ("m3", task, pass, false) {
            r.give_up_on("m3", Duration::from_secs(360));
        }
        None
    });
}

#[test]
fn an_agent_that_stays_away_fails_the_rollout_in_every_phase_but_its_own_turn() {
    for (task, pass) in [(Task::WaitToStart, 0), (Task::Verify, 0), (Task::Review, 1)] {
        let mut rollout = rollout(&[false, false], RolloutOptions::default());
        losing_m3_at(&mut rollout, task, pass);
        assert_eq!(rollout.state(), State::RolledBack, "{task:?}");
        assert_eq!(rollout.fault.unwrap(), "m3: its agent has been gone for 6m");
    }
    let mut in_turn = rollout(&[false], RolloutOptions::default());
    losing_m3_at(&mut in_turn, Task::Run, 0);
    assert_eq!(in_turn.state(), State::Done);
}

#[test]
fn a_rollback_halts_for_an_agent_that_stays_away_and_ends_once_it_is_back() {
    let mut rollout =
        rollout(&[false], RolloutOptions { canary: Some(1), ..RolloutOptions::default() });
    play_without_failures(&mut rollout);
    rollout.abort("ann");
    rollout.give_up_on("m2", Duration::from_secs(360));
    assert_eq!(rollout.state(), State::Halted);
    assert_eq!(
        (play_without_failures(&mut rollout).as_str(), rollout.state()),
        ("m2-0", State::Aborted)
    );
}
