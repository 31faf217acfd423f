//! The real job state and rules on three masters, with a simulated clock and a simulated etcd.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Job;
use super::state::{self, AttemptReport, JobState, Stage};
use super::status::JobView;
use crate::protocol::job_record::{JobRecord, JobResult, Suspension};

/// 2026-12-25T00:00:00Z
pub const START: Timestamp = Timestamp::constant(1_798_156_800, 0);
const SHARED: &str = "runOn: one-master";

pub fn job(schedule: &str, rest: &str) -> Job {
    let text = format!(
        "{{apiVersion: quorate/v1, kind: Job, name: x, schedule: '{schedule}', command: [/bin/true], {rest}}}"
    );
    Job::parse(&text).unwrap()
}

#[derive(Clone, Default)]
struct Agent {
    job_state: JobState,
    /// `None` while it is down.
    since: Option<Timestamp>,
    partitioned: bool,
}

struct World {
    job: Job,
    now: Timestamp,
    agents: Vec<Agent>,
    etcd: JobRecord,
    result: JobResult,
    /// While this is set, attempts do not finish.
    slow: bool,
    /// The master and firing of each attempt that ran.
    ran: Vec<(usize, Timestamp)>,
    ids: u32,
}

impl World {
    fn new(masters: usize, schedule: &str, rest: &str) -> Self {
        let agents = vec![Agent { since: Some(START), ..Agent::default() }; masters];
        let mut world = Self {
            job: job(schedule, rest),
            now: START,
            agents,
            etcd: JobRecord::default(),
            result: JobResult::Succeeded,
            slow: false,
            ran: vec![],
            ids: 0,
        };
        world.step(0);
        world
    }

    /// Round-trips the job state through JSON, as a restart does.
    fn restart(&mut self, master: usize) {
        let agent = &mut self.agents[master];
        agent.job_state =
            serde_json::from_str(&serde_json::to_string(&agent.job_state).unwrap()).unwrap();
        agent.since = Some(self.now);
    }

    fn step(&mut self, seconds: i64) {
        self.now += SignedDuration::from_secs(seconds);
        (0..self.agents.len()).for_each(|master| self.tick(master));
    }

    fn minutes(&mut self, count: usize) {
        (0..count * 2).for_each(|_| self.step(30));
    }

    fn tick(&mut self, master: usize) {
        let alive: Vec<_> =
            self.agents.iter().map(|agent| agent.since.is_some() && !agent.partitioned).collect();
        let (job, mut etcd, now, node) =
            (self.job.clone(), self.etcd.clone(), self.now, master.to_string());
        let Agent { job_state, since: Some(since), partitioned: cut_off } =
            &mut self.agents[master]
        else {
            return;
        };
        *since = now.min(*since);
        job_state.update_from(&job, Some(&etcd).filter(|_| !*cut_off), now);
        if let Some(firing) = job_state.take_due_firing(&job, *since, now) {
            self.ids += 1;
            job_state.begin(&job, self.ids.to_string(), "agent", Some(firing), String::new(), now);
            let attempt = job_state.attempt.clone().unwrap();
            let claims = |etcd: &mut JobRecord| {
                job_state.merge_into(&node, etcd);
                let has_agent = |node: &str| alive[node.parse::<usize>().unwrap()];
                // Twice, as after a lost reply.
                (0..2).all(|_| {
                    state::claim(
                        (&job, job_state.schedule(&job).as_ref()),
                        &node,
                        &attempt,
                        etcd,
                        has_agent,
                        now,
                    )
                    .is_ok()
                })
            };
            match attempt.stage {
                Stage::Claim if *cut_off || !claims(&mut etcd) => job_state.attempt = None,
                Stage::Claim => job_state.claimed(&etcd),
                _ => {}
            }
            self.ran.extend(job_state.attempt.is_some().then_some((master, firing)));
        }
        if !self.slow {
            job_state.finish(&node, job.max_failures, AttemptReport::new(self.result, ""), now);
        }
        if !*cut_off {
            let drawn =
                super::schedule::resolve(&job_state.expression, |_| self.ids % 20 + master as u32);
            JobState { resolved: job_state.resolved.clone().or(Some(drawn)), ..job_state.clone() }
                .merge_into(&node, &mut etcd);
            job_state.update_from(&job, Some(&etcd), now);
            self.etcd = etcd;
        }
    }

    fn minutes_run(&self) -> Vec<i64> {
        self.ran.iter().map(|(_, firing)| firing.duration_since(START).as_mins()).collect()
    }

    fn state(&self, master: usize) -> &'static str {
        JobView::new(
            &self.job,
            &master.to_string(),
            self.agents[master].job_state.clone(),
            Some(&self.etcd),
            self.now,
        )
        .status()
        .state
    }
}

#[test]
fn ten_thousand_missed_firings_are_counted_and_skipped_and_the_schedule_goes_on() {
    for rest in ["", SHARED] {
        let mut world = World::new(1, "* * * * *", rest);
        world.minutes(1);
        world.agents[0].since = None;
        world.step(10_000 * 60 + 5);
        world.restart(0);
        world.step(1);
        assert_eq!(world.minutes_run(), [1]);
        world.minutes(2);
        assert_eq!(world.minutes_run(), [1, 10_002, 10_003]);
        let view = JobView::new(
            &world.job,
            "0",
            world.agents[0].job_state.clone(),
            Some(&world.etcd),
            world.now,
        );
        assert_eq!(view.status().missed, 10_000);
    }
}

#[test]
fn a_catch_up_runs_the_last_missed_firing_once_and_only_within_its_deadline() {
    for (hours_down, runs) in [(49, vec![48 * 60]), (55, vec![])] {
        let mut world = World::new(3, "0 0 * * *", "runOn: one-master, catchUp: 6h");
        assert_eq!(world.ran, [], "a new job has missed nothing");
        world.now += SignedDuration::from_hours(hours_down);
        (0..3).for_each(|master| world.restart(master));
        world.minutes(5);
        assert_eq!(world.minutes_run(), runs);
    }
}

#[test]
fn a_clock_that_was_years_ahead_for_a_while_does_not_stop_the_schedule() {
    const YEARS: i64 = 10 * 365 * 24 * 60;
    let mut world = World::new(1, "*/30 * * * *", "");
    world.minutes(20 * 30);
    world.step(YEARS * 60);
    world.minutes(20 * 30);
    world.step(-YEARS * 60);
    world.ran.clear();
    world.minutes(60);
    assert_eq!(world.minutes_run(), [1230, 1260]);
}

#[test]
fn a_firing_that_no_master_could_claim_runs_when_the_clock_comes_to_it_again() {
    let mut world = World::new(3, "* * * * *", SHARED);
    world.agents.iter_mut().for_each(|agent| agent.partitioned = true);
    world.minutes(4);
    world.step(-30);
    world.agents.iter_mut().for_each(|agent| agent.partitioned = false);
    world.minutes(1);
    assert_eq!(world.minutes_run(), [4]);
}

#[test]
fn work_whose_record_cannot_be_published_is_not_done_again() {
    let mut world = World::new(3, "0 * * * *", SHARED);
    world.slow = true;
    world.minutes(60);
    (world.agents[0].partitioned, world.slow) = (true, false);
    world.minutes(10);
    world.restart(0);
    world.minutes(10);
    assert_eq!((world.minutes_run(), world.state(1)), (vec![60], "running"));
    world.agents[0].partitioned = false;
    world.minutes(1);
    assert_eq!(world.etcd.last.as_ref().map(|last| last.result), Some(JobResult::Succeeded));
    assert_eq!((world.minutes_run(), world.state(1)), (vec![60], "scheduled"));
}

#[test]
fn a_random_schedule_is_drawn_once_until_its_expression_changes() {
    let mut world = World::new(3, "R * * * *", SHARED);
    let drawn = |world: &World| {
        BTreeSet::from_iter(world.agents.iter().map(|a| a.job_state.resolved.clone().unwrap()))
    };
    world.minutes(60);
    let first = drawn(&world);
    world.agents[0].since = None;
    world.agents[1] = Agent { since: Some(world.now), ..Agent::default() };
    world.restart(2);
    world.minutes(120);
    assert_eq!((drawn(&world), first.len()), (first.clone(), 1));
    assert_eq!(world.ran.iter().map(|(master, _)| *master).collect::<Vec<_>>(), [0, 1, 1]);

    world.restart(0);
    world.job = job("R */1 * * *", SHARED);
    world.step(1);
    let minute = |drawn: BTreeSet<String>| {
        drawn.into_iter().map(|text| text[..2].to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(drawn(&world).len(), 1);
    assert_ne!(minute(drawn(&world)), minute(first));
}

#[test]
fn a_firing_is_skipped_while_the_last_one_runs_anywhere() {
    for (masters, rest) in [(1, ""), (3, SHARED)] {
        let mut world = World::new(masters, "* * * * *", rest);
        world.slow = true;
        world.minutes(3);
        world.slow = false;
        world.step(1);
        world.minutes(1);
        assert_eq!(world.minutes_run(), [1, 4]);
    }
}

#[test]
fn the_claim_of_a_dead_master_lapses_once_its_command_cannot_be_running() {
    let mut world = World::new(2, "* * * * *", "runOn: one-master, timeout: 2m");
    world.slow = true;
    world.minutes(1);
    (world.agents[0].since, world.slow) = (None, false);
    world.minutes(6);
    assert_eq!(world.minutes_run(), [1, 7]);
}

#[test]
fn failures_back_off_and_then_suspend_the_job_until_it_is_resumed_on_any_master() {
    for (rest, copies) in [("maxFailures: 4", 2), ("maxFailures: 4, runOn: one-master", 1)] {
        let mut world = World::new(2, "* * * * *", rest);
        world.result = JobResult::Failed;
        world.minutes(500);
        assert_eq!(world.minutes_run(), [1, 2, 6, 22].map(|minute| vec![minute; copies]).concat());
        assert_eq!([world.state(0), world.state(1)], ["suspended"; 2]);

        let job_state = &mut world.agents[1].job_state;
        (job_state.switch, job_state.unpublished) =
            (Suspension { id: "resumed".into(), suspended_by: None }, true);
        (world.result, world.ran) = (JobResult::Succeeded, vec![]);
        world.minutes(2);
        assert_eq!(world.ran.len(), 2 * copies);
    }
}

#[derive(Debug, Clone)]
enum Event {
    Minutes(usize),
    Step(i64),
    Stop(usize),
    Start(usize),
    Cut(usize, bool),
    Slow(bool),
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        3 => (1..12_usize).prop_map(Event::Minutes),
        2 => (-900..900_i64).prop_map(Event::Step),
        1 => (-40_000..40_000_i64).prop_map(Event::Step),
        1 => (0..3_usize).prop_map(Event::Stop),
        2 => (0..3_usize).prop_map(Event::Start),
        1 => (0..3_usize, any::<bool>()).prop_map(|(master, cut)| Event::Cut(master, cut)),
        1 => any::<bool>().prop_map(Event::Slow),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn whatever_happens_no_firing_runs_twice_or_at_start_up_and_the_schedule_goes_on(
        shared in any::<bool>(),
        history in prop::collection::vec(event(), 1..40),
    ) {
        let mut world = World::new(3, "* * * * *", if shared { SHARED } else { "" });
        for event in history {
            match event {
                Event::Minutes(count) => world.minutes(count),
                Event::Step(seconds) => world.step(seconds),
                Event::Stop(master) => world.agents[master].since = None,
                Event::Start(master) => {
                    let before = world.ran.len();
                    world.restart(master);
                    world.tick(master);
                    prop_assert_eq!(world.ran.len(), before);
                }
                Event::Cut(master, cut) => world.agents[master].partitioned = cut,
                Event::Slow(slow) => world.slow = slow,
            }
        }
        world.slow = false;
        for master in 0..3 {
            world.agents[master].partitioned = false;
            world.restart(master);
        }
        world.minutes(1);
        // The next firing that `jobs list` shows does run. It is more than a minute away only if
        // the firings before it were already run.
        let next = |master: usize| {
            let job_state = world.agents[master].job_state.clone();
            JobView::new(&world.job, &master.to_string(), job_state, Some(&world.etcd), world.now).status().next.unwrap()
        };
        let (promised, newest) = (next(0), world.ran.iter().map(|(_, firing)| *firing).fold(world.now, Timestamp::max));
        prop_assert!(promised.duration_since(newest).as_secs() <= 60);
        world.now = promised;
        world.step(0);
        prop_assert!(world.ran.iter().any(|(_, firing)| *firing == promised));

        let distinct: BTreeSet<_> = world.ran.iter().map(|(master, firing)| ((!shared).then_some(master), firing)).collect();
        prop_assert_eq!(distinct.len(), world.ran.len());
    }
}
