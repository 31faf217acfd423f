//! Finds and inspects the control-plane processes on this host.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::change::{Component, Flags};
use crate::ports::{Env, ProcessStatus, Processes, Signal};
use crate::protocol::run::baseline::ProcessIdentity;

#[derive(Debug, Clone)]
pub struct Process {
    pub env: Env,
    pub identity: ProcessIdentity,
    pub component: Component,
    /// The start of its command line: the binary, and for hyperkube a subcommand.
    pub launcher: Vec<String>,
    /// The arguments after the launcher.
    pub args: Vec<String>,
    pub age: Duration,
}

impl Process {
    pub fn environment(&self) -> BTreeMap<String, String> {
        self.env.processes.environment(self.identity.pid)
    }

    /// The user that it runs as.
    pub fn uid(&self) -> u32 {
        self.env.processes.uid(self.identity.pid).unwrap_or(0)
    }

    /// The uid of its pod, which changes with the manifest.
    pub fn pod_uid(&self) -> Option<String> {
        self.env.processes.pod(self.identity.pid)
    }

    /// Whether a connection to this address and port would reach it.
    pub fn listens_on(&self, target: SocketAddr) -> bool {
        self.env.processes.listens_on(self.identity.pid, target)
    }

    /// In user and kernel mode together.
    pub fn cpu_time(&self) -> Option<Duration> {
        Some(self.env.processes.status(self.identity.pid)?.cpu_time)
    }

    /// Counts reads from files, including memory-mapped ones, and from sockets.
    pub fn bytes_read(&self) -> Option<u64> {
        self.env.processes.bytes_read(self.identity.pid)
    }

    pub fn is_alive(&self) -> bool {
        let ProcessIdentity { pid, started } = self.identity;
        self.env.processes.status(pid).is_some_and(|now| now.started == started)
    }

    /// Does nothing if the process has exited, or if its pid has been reused.
    pub fn signal(&self, signal: Signal) {
        if self.is_alive() {
            self.env.processes.signal(self.identity.pid, signal);
        }
    }

    /// Whether there is anything at a path in its container.
    pub fn has_path(&self, path: &str) -> bool {
        self.env.fs.symlink_metadata(&self.host_path(path)).is_ok()
    }

    /// The host path through which a path in its container can be reached.
    pub fn host_path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root/{path}", self.identity.pid).into()
    }
}

/// The components that run in pods. For callers that do not have the manifests.
pub fn components(env: Env) -> Vec<Process> {
    candidates(env).into_iter().filter(|process| process.pod_uid().is_some()).collect()
}

/// Every process that is named like a component and uses the host network, as static pods do.
pub fn candidates(env: Env) -> Vec<Process> {
    let found = env.processes.find(&|argv| Component::launched_by(argv).is_some());
    found.into_iter().filter_map(|(pid, argv)| inspect(env, pid, argv)).collect()
}

pub fn inspect(env: Env, pid: u32, mut argv: Vec<String>) -> Option<Process> {
    let (component, args) = Component::launched_by(&argv)?;
    let args = argv.split_off(argv.len() - args.len());
    let ProcessStatus { started, age, .. } = env.processes.status(pid)?;
    Some(Process {
        env,
        identity: ProcessIdentity { pid, started },
        component,
        launcher: argv,
        args,
        age,
    })
}

/// The pid and the arguments of each process of a program.
fn find_by_program(
    processes: &dyn Processes,
    program: &str,
) -> impl Iterator<Item = (u32, Vec<String>)> {
    let is_it = |argv: &[String]| argv.first().is_some_and(|it| Path::new(it).ends_with(program));
    processes.find(&is_it).into_iter().map(|(pid, mut argv)| (pid, argv.split_off(1)))
}

/// A flag of this host's kubelet.
pub fn kubelet_flag(processes: &dyn Processes, name: &str) -> Option<String> {
    find_by_program(processes, "kubelet")
        .find_map(|(_, args)| Some(Flags::parse(&args).last(name)?.into()))
}

pub fn kubelet_environment(processes: &dyn Processes) -> BTreeMap<String, String> {
    find_by_program(processes, "kubelet")
        .next()
        .map(|(pid, _)| processes.environment(pid))
        .unwrap_or_default()
}

pub fn is_running(processes: &dyn Processes, program: &str) -> bool {
    find_by_program(processes, program).next().is_some()
}
