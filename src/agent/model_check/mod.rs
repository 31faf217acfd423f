//! Model-checking a rollout and a competing `apply`, in every order and under every choice of a few
//! faults. The lock, the run's state machine, the quorum gate and the rollout's protocol are the
//! product's own. `world` stands in for etcd, the masters, and the order of calls within a step.

mod world;

use stateright::{Checker, Model, Property};

use crate::protocol::records::Lock;
use crate::protocol::rollout::State;
use world::{Action, World};

#[derive(Clone, Copy)]
struct RolloutModel {
    masters: usize,
    /// The master that is leader at the start. The first master keeps the lease through its turn,
    /// and the last one has to hand it over.
    leader: usize,
    faults: u8,

    /// Models the rejected design, in which the lock expires with its holder's lease.
    lock_expires: bool,
}

const ONE_AT_A_TIME: &str = "no two masters are disrupted at once";

impl Model for RolloutModel {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        vec![World::new(self.masters, self.leader, self.faults)]
    }

    fn actions(&self, _: &World, actions: &mut Vec<Action>) {
        actions.extend(
            (0..self.masters)
                .flat_map(|master| Action::work(master).chain(Action::repairs(master))),
        );
        actions.extend((0..self.masters).flat_map(Action::faults));
        actions.push(Action::ForceRelease);
        actions.extend(self.lock_expires.then_some(Action::ExpireLock));
    }

    fn next_state(&self, world: &World, action: Action) -> Option<World> {
        world.after(action)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            // Forcing the lock overrides this property. The next property must hold even then.
            Property::always(ONE_AT_A_TIME, |_, world: &World| {
                world.forced || world.disrupted() <= 1
            }),
            Property::always("quorate leaves a quorum", |rules: &Self, world: &World| {
                world.disrupted() <= (rules.masters - 1) / 2
            }),
            Property::always(
                "every wait names a master that is unreachable or needs a person",
                |_, world: &World| world.can(Action::work) || world.are_waits_explained(),
            ),
            Property::always(
                "once every fault is repaired, everything ends",
                |_, world: &World| {
                    world.can(Action::work)
                        || world.can(Action::repairs)
                        || world.has_ended() && world.cluster_state.lock == Lock::Free
                },
            ),
            Property::always(
                "a done rollout has changed every master, and a rolled back or refused one none",
                |_, world: &World| match world.rollout.state() {
                    State::Done => world.changed() == world.masters.len(),
                    State::RolledBack | State::Refused => world.changed() == 0,
                    _ => true,
                },
            ),
            Property::always(
                "the last unchanged copy stays until a changed one has led",
                |_, world: &World| world.change_has_led || world.changed() < world.masters.len(),
            ),
            Property::sometimes("a rollout is done", |_, world: &World| {
                world.rollout.state() == State::Done
            }),
            Property::sometimes("a rollout is rolled back", |_, world: &World| {
                world.rollout.state() == State::RolledBack
            }),
        ]
    }
}

/// Allows one fault by default. `make model-check` allows more, which is too slow for every commit.
fn check(masters: usize, leader: usize) -> impl Checker<RolloutModel> {
    let faults =
        std::env::var(format!("FAULTS_ON_{masters}")).map_or(1, |given| given.parse().unwrap());
    let rules = RolloutModel { masters, leader, faults, lock_expires: false };
    let checker = rules.checker().threads(2).spawn_dfs().join();
    let line = format!(
        "{masters} masters, {} faults: {} states\n",
        rules.faults,
        checker.unique_state_count()
    );
    std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
    checker
}

#[test]
fn three_masters_are_safe_and_every_wait_is_explained() {
    check(3, 2).assert_properties();
}

#[test]
fn five_masters_are_safe_and_every_wait_is_explained() {
    check(5, 0).assert_properties();
}

#[test]
fn a_lock_that_expires_lets_two_masters_go_down_at_once() {
    let rules = RolloutModel { masters: 3, leader: 0, faults: 1, lock_expires: true };
    let actions =
        rules.checker().spawn_bfs().join().assert_any_discovery(ONE_AT_A_TIME).into_actions();
    assert!(actions.contains(&Action::ExpireLock), "{actions:?}");
}
