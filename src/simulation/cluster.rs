//! A simulated cluster with an agent on each master.

use std::time::Duration;

use serde_json::Value;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::sleep;

use super::process;
use crate::adapters::sim::{self, Port, Setup, World, with};
use crate::agent::Agent;
use crate::change::Component;
use crate::host;
use crate::journal::run::Run;
use crate::journal::store::RunStore;
use crate::protocol::records::ROLLOUTS;
use crate::protocol::rollout::Rollouts;

/// Runs `script` once the cluster is up, and returns the world as that has left it.
pub fn simulate(seed: u64, setup: Setup, script: impl AsyncFnOnce()) -> World {
    process::capture_logs();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let (_context, tasks) = (runtime.enter(), LocalSet::new());
    sim::replace(Some(World::new(seed, setup)));

    let run = tasks.run_until(async {
        spawn_local(sim::run_world());
        with(|world| world.all()).for_each(|master| drop(spawn_local(supervise(master))));
        assert!(until(120, is_up).await, "the cluster does not come up");
        sleep(Duration::from_secs(3)).await;
        script().await;
    });
    let ended =
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| runtime.block_on(Box::pin(run))));
    let mut world = sim::replace(None).unwrap();
    world
        .safety
        .violations
        .extend(process::panics().into_iter().map(|text| format!("panic: {text}")));
    assert!(ended.is_ok() || !world.safety.violations.is_empty());
    world
}

fn is_up(world: &mut World) -> bool {
    let has_leader = |component| world.all().any(|master| world.leads(master, component));
    let is_whole = |master: usize| {
        let agent = format!("/quorate/state/agent/{}", world.masters[master].name);
        Component::CONTROL_PLANE.iter().all(|it| world.works(master, *it))
            && world.etcd().keys.contains_key(agent.as_bytes())
    };
    world.all().all(is_whole)
        && has_leader(Component::ControllerManager)
        && has_leader(Component::Scheduler)
}

/// Whether it has come true within so many seconds.
pub async fn until(seconds: u64, mut condition: impl FnMut(&mut World) -> bool) -> bool {
    for _ in 0..seconds * 10 {
        if with(&mut condition) {
            return true;
        }
        sleep(Duration::from_millis(100)).await;
    }
    false
}

/// As `quorate.service`.
async fn supervise(master: usize) {
    loop {
        if !with(|world| world.masters[master].is_up && world.masters[master].runs_agent) {
            sleep(Duration::from_millis(100)).await;
            continue;
        }
        let port = Port::start(master, "agent");
        let serve = async move {
            if let Ok((agent, socket)) = Agent::start(port.env(), "/etc/quorate".into()) {
                agent.run(socket).await;
            }
        };
        let _ = process::spawn(port, serve).await;
        if with(|world| world.masters[master].is_up) {
            sleep(Duration::from_secs(2)).await;
        }
    }
}

/// The last of a master's runs that has not ended.
pub fn open_run(master: usize) -> Result<Option<Run>, host::Error> {
    let port = Port::start(master, "observer");
    let found = RunStore::new(port.env(), "/var/lib/quorate".into()).open_run();
    with(|world| world.kill(port.0));
    found
}

/// Its index in `World::programs`.
pub fn agent_of(world: &World, master: usize) -> Option<usize> {
    world.programs.iter().rposition(|it| it.master == master && it.is_alive && it.name == "agent")
}

/// The record in etcd, whatever can reach it.
pub fn rollouts(world: &World) -> Rollouts {
    let stored = world
        .etcd()
        .keys
        .get(ROLLOUTS.as_bytes())
        .map(|entry| serde_json::from_slice::<Value>(&entry.value));
    stored.and_then(|it| serde_json::from_value(it.ok()?["body"].take()).ok()).unwrap_or_default()
}
