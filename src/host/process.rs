//! Control-plane processes, as `/proc` shows them.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, SysconfVar, sysconf};
use serde::{Deserialize, Serialize};

use crate::change::{Component, Flags};

/// A pid with its start time, since pids are reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub pid: u32,
    pub started: u64,
}

#[derive(Debug, Clone)]
pub struct Process {
    pub identity: Identity,
    pub component: Component,
    /// The words that start it: its binary, and for hyperkube a command.
    pub launcher: Vec<String>,
    /// The arguments after those.
    pub args: Vec<String>,
    pub age: Duration,
}

impl Process {
    pub fn environment(&self) -> BTreeMap<String, String> {
        let bytes = fs::read(format!("/proc/{}/environ", self.identity.pid)).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let pairs = text.split('\0').filter_map(|entry| entry.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// The user that it runs as.
    pub fn uid(&self) -> u32 {
        fs::metadata(format!("/proc/{}", self.identity.pid)).map_or(0, |entry| entry.uid())
    }

    /// The uid of its pod, which changes with the manifest. The kubelet's own mounts show it.
    pub fn pod(&self) -> Option<String> {
        let mounts = fs::read_to_string(format!("/proc/{}/mountinfo", self.identity.pid)).ok()?;
        mounts.split("/pods/").skip(1).find_map(|rest| {
            let (uid, rest) = rest.split_once('/')?;
            (rest.starts_with("etc-hosts ") || rest.starts_with("containers/")).then(|| uid.into())
        })
    }

    /// In user and kernel mode together.
    pub fn cpu_time(&self) -> Option<Duration> {
        let directory = format!("/proc/{}", self.identity.pid);
        in_seconds(stat_field(Path::new(&directory), 14)? + stat_field(Path::new(&directory), 15)?)
    }

    pub fn is_alive(&self) -> bool {
        let Identity { pid, .. } = self.identity;
        inspect(pid, Path::new(&format!("/proc/{pid}")))
            .is_some_and(|now| now.identity == self.identity)
    }

    /// Does nothing if it has gone, or if its pid is now another's.
    pub fn signal(&self, signal: Signal) {
        if self.is_alive() {
            let _ = kill(Pid::from_raw(self.identity.pid.cast_signed()), signal);
        }
    }

    /// Whether there is anything at a path in its container.
    pub fn sees(&self, path: &str) -> bool {
        fs::symlink_metadata(format!("/proc/{}/root{path}", self.identity.pid)).is_ok()
    }
}

/// The components that run as root's pods do, in the host's network. A tenant's own apiserver or
/// etcd on this node has a network of its own.
pub fn components() -> Vec<Process> {
    let host_network = fs::read_link("/proc/1/ns/net").ok();
    let Ok(entries) = fs::read_dir("/proc") else { return Vec::new() };
    entries
        .filter_map(|entry| {
            let entry = entry.ok()?;
            let process = inspect(entry.file_name().to_str()?.parse().ok()?, &entry.path())?;
            (fs::read_link(entry.path().join("ns/net")).ok() == host_network).then_some(process)
        })
        .collect()
}

/// A flag of this host's kubelet.
pub fn kubelet_flag(name: &str) -> Option<String> {
    let host_network = fs::read_link("/proc/1/ns/net").ok();
    fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path()).find_map(|directory| {
        let argv = argv(&directory).filter(|argv| {
            argv.first().is_some_and(|program| Path::new(program).ends_with("kubelet"))
        })?;
        let value = Flags::parse(&argv[1..]).last(name)?.to_owned();
        (fs::read_link(directory.join("ns/net")).ok() == host_network).then_some(value)
    })
}

pub fn is_running(program: &str) -> bool {
    let directories = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut programs = directories.filter_map(|entry| argv(&entry.path())?.into_iter().next());
    programs.any(|path| Path::new(&path).ends_with(program))
}

fn argv(directory: &Path) -> Option<Vec<String>> {
    let cmdline = fs::read(directory.join("cmdline")).ok()?;
    Some(String::from_utf8_lossy(&cmdline).split_terminator('\0').map(Into::into).collect())
}

fn inspect(pid: u32, directory: &Path) -> Option<Process> {
    let argv = argv(directory)?;
    let (component, args) = Component::launched_by(&argv)?;

    let started = stat_field(directory, 22)?;
    let age = uptime()?.saturating_sub(in_seconds(started)?);
    let launcher = argv[..argv.len() - args.len()].to_vec();
    Some(Process {
        identity: Identity { pid, started },
        component,
        launcher,
        args: args.to_vec(),
        age,
    })
}

/// By its number in proc(5). The second field, a name in brackets, may hold spaces.
fn stat_field(directory: &Path, number: usize) -> Option<u64> {
    let stat = fs::read_to_string(directory.join("stat")).ok()?;
    stat.rsplit_once(')')?.1.split_whitespace().nth(number - 3)?.parse().ok()
}

fn in_seconds(ticks: u64) -> Option<Duration> {
    Some(Duration::from_secs_f64(ticks as f64 / sysconf(SysconfVar::CLK_TCK).ok()?? as f64))
}

fn uptime() -> Option<Duration> {
    let text = fs::read_to_string("/proc/uptime").ok()?;
    Some(Duration::from_secs_f64(text.split_whitespace().next()?.parse().ok()?))
}

/// Changes at every boot.
pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}
