//! A simulated cluster as its operator has it: an agent on each master, and a shell.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;
use tokio::task::{JoinHandle, LocalSet, spawn_local};
use tokio::time::sleep;

use super::process;
use crate::adapters::sim::{self, Port, Setup, World, with};
use crate::agent::Agent;
use crate::change::Component;
use crate::journal::run::Run;
use crate::journal::store::RunStore;
use crate::protocol::records::ROLLOUTS;
use crate::protocol::rollout::Rollouts;

/// Runs `script` once the cluster is up, and returns the world as that has left it.
pub fn simulate(seed: u64, setup: Setup, script: impl AsyncFnOnce(&Cluster)) -> World {
    process::capture_logs();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let (_context, tasks) = (runtime.enter(), LocalSet::new());
    sim::replace(Some(World::new(seed, setup)));
    let cluster = Cluster::default();
    let run = tasks.run_until(async {
        spawn_local(sim::run_world());
        with(|world| world.all())
            .for_each(|master| drop(spawn_local(cluster.clone().supervise(master))));
        assert!(until(120, is_up).await, "the cluster does not come up");
        sleep(Duration::from_secs(3)).await;
        script(&cluster).await;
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
        Component::ALL.iter().all(|it| world.works(master, *it))
            && world.etcd.keys.contains_key(agent.as_bytes())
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

#[derive(Default, Clone)]
pub struct Cluster {
    /// The masters whose agent systemd does not start.
    disabled: Rc<RefCell<BTreeSet<usize>>>,
}

/// What a command printed, and its exit code.
#[derive(Debug, Clone)]
pub struct Output {
    pub exit: u8,
    pub json: Value,
    /// Standard output in its text form, and then standard error.
    pub text: String,
}

pub struct Command {
    pub port: Port,
    task: JoinHandle<Option<Output>>,
}

impl Command {
    pub fn has_ended(&self) -> bool {
        self.task.is_finished()
    }

    /// `None` if it was killed.
    pub async fn output(self) -> Option<Output> {
        self.task.await.ok()?
    }

    /// As one Ctrl-C.
    pub fn interrupt(&self) {
        with(|world| world.programs[self.port.0].interrupts.iter().for_each(|it| _ = it.send(())));
    }
}

impl Cluster {
    /// As `quorate.service`.
    async fn supervise(self, master: usize) {
        loop {
            let boot =
                with(|world| world.masters[master].is_up.then_some(world.masters[master].boots));
            if boot.is_none() || self.disabled.borrow().contains(&master) {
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

    /// Switching it off kills it.
    pub fn set_agent(&self, master: usize, is_on: bool) {
        if is_on {
            self.disabled.borrow_mut().remove(&master);
        } else {
            self.disabled.borrow_mut().insert(master);
            with(|world| agent_of(world, master).map(|agent| world.kill(agent)));
        }
    }

    /// Starts `quorate` with these words.
    pub fn start(&self, master: usize, line: &str) -> Command {
        let port = Port::start(master, line.split(' ').next().unwrap());
        with(|world| {
            world.note(master, format_args!("$ quorate {line}"));
            world.programs[port.0].is_alive = world.masters[master].is_up;
        });
        let words =
            Vec::from_iter(["quorate"].into_iter().chain(line.split(' ')).map(String::from));
        let main = async move {
            let (exit, json, text) = crate::cli::run_on_master(port.env(), &words).await;
            with(|world| {
                let stderr = &world.programs[port.0].stderr;
                let text = anstream::adapter::strip_str(&format!("{text}{stderr}")).to_string();
                world.note(
                    master,
                    format_args!(
                        "`{}` exits {exit}: {}",
                        words[1],
                        json["error"].as_str().unwrap_or("")
                    ),
                );
                Output { exit, json, text }
            })
        };
        Command { port, task: process::spawn(port, main) }
    }

    /// The last of a master's runs that has not ended.
    pub fn open_run(&self, master: usize) -> Option<Run> {
        self.read_store(master, |store| store.open_run().ok()?)
    }

    pub fn read_store<T>(&self, master: usize, read: impl FnOnce(&RunStore) -> T) -> T {
        let port = Port::start(master, "observer");
        let found = read(&RunStore::new(port.env(), "/var/lib/quorate".into()));
        with(|world| world.kill(port.0));
        found
    }
}

/// Its index in `World::programs`.
pub fn agent_of(world: &World, master: usize) -> Option<usize> {
    world.programs.iter().rposition(|it| it.master == master && it.is_alive && it.name == "agent")
}

/// The record in etcd, whatever can reach it.
pub fn rollouts(world: &World) -> Rollouts {
    let stored = world
        .etcd
        .keys
        .get(ROLLOUTS.as_bytes())
        .map(|entry| serde_json::from_slice::<Value>(&entry.value));
    stored.and_then(|it| serde_json::from_value(it.ok()?["body"].take()).ok()).unwrap_or_default()
}
