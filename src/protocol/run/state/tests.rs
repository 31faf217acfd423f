//! The real driver and journal, with a model of a node in place of the effects.

use super::*;
use crate::adapters::ENV;
use crate::change::tests::recipe;
use crate::engine::driver::{Steps, drive};
use crate::engine::progress_log::{ProgressLog, Silent};
use crate::journal::run::Run;
use crate::journal::store::RunStore;
use crate::plan::Stage;
use crate::protocol::run::event::RunOptions;
use crate::protocol::run::goal::Goal;

#[derive(Debug, Clone, PartialEq)]
struct Model {
    locked: bool,
    agents_run: bool,
    file_is_new: bool,
    process_is_new: bool,
    cordoned: bool,
    in_pool: bool,
}

const OLD: Model = Model {
    locked: false,
    agents_run: true,
    file_is_new: false,
    process_is_new: false,
    cordoned: false,
    in_pool: true,
};
const NEW: Model = Model { file_is_new: true, process_is_new: true, ..OLD };

struct Node {
    model: Model,
    failing: Vec<(Direction, Step)>,
    /// Each point at which power could be lost: the number of records, and the node's state.
    crash_points: Vec<(usize, Model)>,
}

impl Node {
    fn new(model: Model, failing: &[(Direction, Step)]) -> Self {
        Self { model, failing: failing.into(), crash_points: vec![] }
    }

    fn effect(&mut self, run: &mut Run, intent: Option<Event>, change: impl FnOnce(&mut Model)) {
        self.crash_points.push((run.records.len(), self.model.clone()));
        if let Some(intent) = intent {
            run.record(intent).unwrap();
            self.crash_points.push((run.records.len(), self.model.clone()));
        }
        change(&mut self.model);
        self.crash_points.push((run.records.len(), self.model.clone()));
    }
}

impl Steps for Node {
    fn label(&self, _: Step, _: &Run) -> Option<String> {
        None
    }

    async fn perform(&mut self, step: Step, run: &mut Run) -> Result<(), Fault> {
        self.crash_points.push((run.records.len() - 1, self.model.clone()));
        let direction = run.state.direction;
        if self.failing.contains(&(direction, step)) {
            return Err(Fault::new(
                if step == Step::Check { Cause::Refused } else { Cause::Unhealthy },
                "no",
            ));
        }
        // A run that changes direction at its release queues again, if the release had gone
        // through.
        let releasing = Event::Began { step: Step::Release };
        self.model.locked |=
            step == Step::StopAgents && run.records.iter().any(|record| record.event == releasing);
        if (Step::StopAgents..=Step::PutBack).contains(&step) {
            assert!(self.model.locked, "{step:?} without the lock");
        }
        let writing = Event::Writing { outgoing: BTreeMap::new() };
        match step {
            Step::Lock => self.effect(run, None, |m| m.locked = true),
            Step::StopAgents | Step::Hold => {
                self.effect(run, Some(Event::Agents { units: vec![] }), |m| m.agents_run = false);
            }
            Step::BackUp => {
                let planned = Planned { drains: true, leaves_balancer: true, ..Planned::default() };
                self.effect(run, Some(Event::Planned(planned.into())), |_| {});
            }
            Step::Drain => {
                let found = Cordon { was_cordoned: self.model.cordoned, was_ready: true };
                let intent = run.state.cordon.is_none().then_some(Event::Cordoning(found));
                self.effect(run, intent, |m| m.cordoned = true);
            }
            Step::TakeOut => self.effect(run, Some(Event::LeavingBalancer), |m| m.in_pool = false),
            Step::Uncordon => {
                let was_cordoned = run.state.cordon.unwrap().was_cordoned;
                self.effect(run, None, |m| m.cordoned = was_cordoned);
            }
            Step::PutBack => self.effect(run, None, |m| m.in_pool = true),
            Step::Write => {
                self.effect(run, Some(writing), |m| m.file_is_new = direction.pick(false, true))
            }
            Step::Restart => {
                assert!(!self.model.agents_run, "a restart with the agents running");
                assert!(self.model.cordoned && !self.model.in_pool, "a restart in service");
                self.effect(run, Some(Event::Disrupting), |m| m.process_is_new = m.file_is_new);
            }
            Step::RestoreAgents => self.effect(run, None, |m| m.agents_run = true),
            Step::Release => self.effect(run, None, |m| m.locked = false),
            _ => self.effect(run, None, |_| {}),
        }
        Ok(())
    }
}

struct Fixture {
    store: RunStore,
    _directory: tempfile::TempDir,
}

impl Fixture {
    fn new() -> Self {
        // Thousands of syncs are quick only in memory.
        let directory = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        Self { store: RunStore::new(ENV, directory.path().into()), _directory: directory }
    }

    fn begin(&self, inherits: Option<&Run>) -> Run {
        let goal = Goal::Apply(recipe("cronjob-controller-v2").into());
        self.store.begin("m1", "root", goal, RunOptions::default(), inherits, None).unwrap()
    }

    async fn run(&self, node: &mut Node) -> Run {
        let mut run = self.begin(None);
        drive(&mut run, node, &ProgressLog::new(&Silent)).await.unwrap();
        run
    }

    async fn recover(
        &self,
        node: &mut Node,
        direction: Option<Direction>,
        boot: Option<&str>,
    ) -> Run {
        let mut run = self.store.open_run().unwrap().unwrap();
        let direction = direction.unwrap_or(run.state.default_recovery_direction());
        let boot = boot.map_or(run.start.boot.clone(), Into::into);
        run.record(Event::Resumed { direction, boot, user: "root".into(), allow_outage: false })
            .unwrap();
        drive(&mut run, node, &ProgressLog::new(&Silent)).await.unwrap();
        run
    }
}

const CRASH: (Direction, Step) = (Direction::Forward, Step::Verify);

fn restarts(run: &Run) -> usize {
    run.records.iter().filter(|record| record.event == Event::Disrupting).count()
}

#[tokio::test]
async fn a_failure_at_any_step_leaves_the_node_as_it_was() {
    use Step::*;
    for step in [Lock, Check, BackUp, StopAgents, Drain, TakeOut, Write, Restart, Verify]
        .into_iter()
        .chain([Uncordon, RestoreAgents, PutBack, VerifyNode])
    {
        let mut node = Node::new(OLD, &[(Direction::Forward, step)]);
        let run = Fixture::new().run(&mut node).await;
        assert_eq!(node.model, OLD, "{step:?}");
        assert_eq!(run.state.phase == Phase::Ended(Outcome::RolledBack), step > StopAgents);
        assert_eq!(restarts(&run), if step > Restart { 2 } else { 0 }, "{step:?}");
    }
}

#[tokio::test]
async fn a_cordon_that_was_there_before_stays() {
    for (failing, end) in [(&[][..], NEW), (&[CRASH], OLD)] {
        let mut node = Node::new(Model { cordoned: true, ..OLD }, failing);
        Fixture::new().run(&mut node).await;
        assert_eq!(node.model, Model { cordoned: true, ..end });
    }
}

#[tokio::test]
async fn a_run_interrupted_at_any_moment_ends_wholly_old_or_wholly_new() {
    for failing in [&[][..], &[CRASH]] {
        let (bench, mut whole) = (Fixture::new(), Node::new(OLD, failing));
        let path = bench.run(&mut whole).await.directory.join("journal.jsonl");
        let journal = std::fs::read_to_string(&path).unwrap();
        for (records, model) in whole.crash_points {
            for direction in [None, Some(Direction::Forward), Some(Direction::Undo)] {
                for boot in [None, Some("another")] {
                    let kept: String = journal.split_inclusive('\n').take(records + 1).collect();
                    let _ = std::fs::remove_file(
                        path.with_file_name(crate::journal::end_marker::END_MARKER),
                    );
                    std::fs::write(&path, kept + r#"{"at":"20"#).unwrap();
                    let mut node = Node::new(model.clone(), failing);
                    let run = bench.recover(&mut node, direction, boot).await;

                    let applied = run.state.phase == Phase::Ended(Outcome::Applied);
                    assert!(!run.state.is_open() && (!applied || failing.is_empty()));
                    assert_eq!(node.model, if applied { NEW } else { OLD }, "cut at {records}");
                    assert_eq!(bench.store.runs().unwrap()[0].state, run.state);
                }
            }
        }
    }
}

#[tokio::test]
async fn a_failed_rollback_keeps_the_lock_and_the_agents_stopped_until_recovery() {
    let bench = Fixture::new();
    let mut node = Node::new(OLD, &[CRASH, (Direction::Undo, Step::VerifyNode)]);
    assert_eq!(bench.run(&mut node).await.state.phase, Phase::NeedsPerson);
    assert_eq!(node.model, Model { locked: true, agents_run: false, ..OLD });

    node.failing.clear();
    assert_eq!(
        bench.recover(&mut node, None, None).await.state.phase,
        Phase::Ended(Outcome::RolledBack)
    );
    assert_eq!(node.model, OLD);
}

#[tokio::test]
async fn a_lock_that_cannot_be_released_undoes_nothing() {
    let bench = Fixture::new();
    let mut node = Node::new(OLD, &[(Direction::Forward, Step::Release)]);
    assert_eq!(bench.run(&mut node).await.state.phase, Phase::At(Step::Release));
    node.failing.clear();
    assert_eq!(restarts(&bench.recover(&mut node, None, None).await), 1);
    assert_eq!(node.model, NEW);
}

#[tokio::test]
async fn a_run_that_is_stuck_at_the_release_can_be_undone() {
    let bench = Fixture::new();
    let mut node = Node::new(OLD, &[(Direction::Forward, Step::Release)]);
    assert!(bench.run(&mut node).await.state.is_stuck());
    let run = bench.recover(&mut node, Some(Direction::Undo), None).await;
    assert_eq!((run.state.phase, node.model), (Phase::Ended(Outcome::Undone), OLD));
}

#[tokio::test]
async fn a_corrective_run_takes_over_only_once_it_touches_the_node() {
    let bench = Fixture::new();
    let mut node = Node::new(OLD, &[CRASH, (Direction::Undo, Step::Verify)]);
    let stuck = bench.run(&mut node).await;
    for (failing, still_open) in [(vec![(Direction::Forward, Step::Check)], true), (vec![], false)]
    {
        node.failing = failing;
        drive(&mut bench.begin(Some(&stuck)), &mut node, &ProgressLog::new(&Silent)).await.unwrap();
        assert_eq!(bench.store.open_run().unwrap().is_some(), still_open);
    }
    assert_eq!(bench.store.runs().unwrap()[0].state.phase, Phase::Ended(Outcome::Superseded));
    // The run that took over counts although it is not among those that are kept.
    let first = bench.store.newest(|run| run.start.sequence == 1).unwrap().unwrap();
    assert_eq!(first.state.phase, Phase::Ended(Outcome::Superseded));
    assert_eq!(bench.store.filter_map_runs(|run| Some(run.start.sequence)).unwrap(), [1, 2, 3]);
}

#[test]
fn stages_go_forward_one_by_one_and_a_rollback_takes_all_that_were_ever_reached() {
    use Component::{Apiserver, Etcd, Scheduler};
    let stage = |component| Stage { restarts: [component].into(), ..Stage::default() };
    let planned = Planned {
        restarts: [Etcd, Apiserver, Scheduler].into(),
        required: Component::CONTROL_PLANE.into(),
        stages: [Etcd, Apiserver, Scheduler].map(stage).into(),
        ..Planned::default()
    };
    let bench = Fixture::new();
    let mut run = bench.begin(None);
    let mut after = |event| {
        run.record(event).unwrap();
        let Planned { restarts, required, .. } = run.state.plan_so_far().unwrap();
        (run.state.phase, restarts.len(), required.len())
    };
    after(Event::Planned(planned.into()));
    assert_eq!(after(Event::Disrupting).1, 1);
    assert_eq!(after(Event::Done { step: Step::Verify }), (Phase::At(Step::Write), 2, 2));

    let (boot, user) = ("another".into(), "root".into());
    let rebooted =
        Event::Resumed { direction: Direction::Forward, boot, user, allow_outage: false };
    assert_eq!(after(rebooted), (Phase::At(Step::StopAgents), 1, 1));
    let failed = Event::Failed { step: Step::Verify, fault: Fault::new(Cause::Unhealthy, "no") };
    assert_eq!(after(failed), (Phase::At(Step::StopAgents), 2, 4));
    assert_eq!(after(Event::Done { step: Step::Verify }).0, Phase::At(Step::RestoreAgents));
}

#[test]
fn a_boot_before_a_jobs_command_is_not_the_reboot_that_it_needs() {
    let bench = Fixture::new();
    let mut run = bench.begin(None);
    for (event, boot, counts) in
        [(Event::LeavingBalancer, "second", false), (Event::CommandStarting, "third", true)]
    {
        let (direction, boot, user) = (Direction::Forward, boot.into(), "root".into());
        run.record(event).unwrap();
        run.record(Event::Resumed { direction, boot, user, allow_outage: false }).unwrap();
        assert_eq!((run.state.rebooted, run.state.rebooted_after_command), (true, counts));
    }
}

#[test]
fn a_change_ignores_only_an_already_failing_readiness_probe_and_a_rollback_ignores_any() {
    let probes = ["liveness", READINESS].map(|kind| (Component::Scheduler, kind.to_owned()));
    let bench = Fixture::new();
    let mut run = bench.begin(None);
    let planned = Planned { failing_probes: probes.clone().into(), ..Planned::default() };
    run.record(Event::Planned(planned.into())).unwrap();
    assert_eq!(run.state.ignored_probes(), [probes[1].clone()].into());
    run.record(Event::Failed { step: Step::Verify, fault: Fault::new(Cause::Unhealthy, "no") })
        .unwrap();
    assert_eq!(run.state.ignored_probes(), probes.into());
}

#[test]
fn the_pod_that_a_change_replaced_is_watched_again_in_the_rollback() {
    let bench = Fixture::new();
    let mut run = bench.begin(None);
    run.record(Event::Writing { outgoing: [(Component::Scheduler, "old".into())].into() }).unwrap();
    run.record(Event::Failed { step: Step::Verify, fault: Fault::new(Cause::Unhealthy, "no") })
        .unwrap();
    assert!(run.state.outgoing.is_empty());
}
