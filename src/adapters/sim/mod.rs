//! Simulated masters behind the ports: disks, kubelets, systemd, etcd and the API, on tokio's paused
//! time. `simulation` runs quorate on them.
//!
//! A thread has one world. All chance comes from its seed, so a run can be repeated exactly.

mod api;
mod disk;
mod election;
mod etcd;
mod faults;
mod fs;
mod install;
pub mod installer;
mod keys;
mod kubelet;
mod machine;
mod network;
mod platform9;
mod reload;
mod safety;
pub mod services;
mod systemd;
mod world;

use std::cell::RefCell;
use std::time::Duration;

use crate::ports::Env;

pub use etcd::DATABASE;
pub use faults::{Fault, Trigger};
pub use install::Setup;
pub use installer::Installer;
pub use keys::SECRETS;
pub use kubelet::Defect;
pub use machine::Machine;
pub use world::{Program, World};

thread_local! {
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
}

/// Gives this thread another world, and returns the one that it had.
pub fn replace(world: Option<World>) -> Option<World> {
    WORLD.replace(world)
}

pub fn with<T>(look: impl FnOnce(&mut World) -> T) -> T {
    try_with(look).expect("this thread has a world")
}

pub fn try_with<T>(look: impl FnOnce(&mut World) -> T) -> Option<T> {
    WORLD.with_borrow_mut(|world| world.as_mut().map(look))
}

/// Keeps the world going. It never returns.
pub async fn run_world() {
    loop {
        tokio::time::sleep(Duration::from_millis(100)).await;
        with(World::tick);
        fs::deliver_events();
    }
}

/// The ports of one of quorate's processes, which is known by its index in `World::programs`.
#[derive(Clone, Copy)]
pub struct Port(pub usize);

impl Port {
    /// A new process on a master.
    pub fn start(master: usize, name: &str) -> Self {
        with(|world| {
            world.programs.push(Program::new(master, name));
            Self(world.programs.len() - 1)
        })
    }

    pub fn env(self) -> Env {
        let port: &'static Self = Box::leak(Box::new(self));
        Env {
            clock: port,
            fs: port,
            processes: port,
            units: port,
            net: port,
            clients: port,
            exec: port,
            terminal: port,
        }
    }

    /// `look` gets the index of this process's master. `None` once the process is dead: it runs on
    /// to its next `await`, and nothing that it does until then reaches the world.
    fn query<T>(self, look: impl FnOnce(&mut World, usize) -> T) -> Option<T> {
        try_with(|world| {
            let Program { master, is_alive, .. } = world.programs[self.0];
            is_alive.then(|| look(world, master))
        })?
    }

    /// As `query`, for a call that changes something. A fault may strike just before or after it.
    fn effect<T>(self, name: &str, act: impl FnOnce(&mut World, usize) -> T) -> Option<T> {
        self.query(|world, _| world.count_call(self.0, name))?;
        let result = self.query(act)?;
        self.query(|world, _| world.count_call(self.0, name))?;
        self.query(|_, _| result)
    }
}

/// A dead process waits for ever.
async fn or_hang<T>(result: Option<T>) -> T {
    match result {
        Some(result) => result,
        None => std::future::pending().await,
    }
}
