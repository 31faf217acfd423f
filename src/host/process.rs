//! Control-plane processes, as `/proc` shows them.

use std::fs;
use std::path::Path;
use std::time::Duration;

use nix::unistd::{SysconfVar, sysconf};

use crate::change::Component;

/// A pid with its start time, since pids are reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Identity {
    pub pid: u32,
    pub started: u64,
}

#[derive(Debug, Clone)]
pub struct Process {
    pub identity: Identity,
    pub component: Component,
    /// The arguments after the binary.
    pub args: Vec<String>,
    pub age: Duration,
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

fn inspect(pid: u32, directory: &Path) -> Option<Process> {
    let cmdline = fs::read(directory.join("cmdline")).ok()?;
    let argv: Vec<String> =
        String::from_utf8_lossy(&cmdline).split_terminator('\0').map(Into::into).collect();
    let (component, args) = Component::launched_by(&argv)?;

    let stat = fs::read_to_string(directory.join("stat")).ok()?;
    // The start time is field 22; the name before it, in brackets, may hold spaces.
    let started: u64 = stat.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()?;
    let ticks = sysconf(SysconfVar::CLK_TCK).ok()??;
    let age = uptime()?.saturating_sub(Duration::from_secs_f64(started as f64 / ticks as f64));
    Some(Process { identity: Identity { pid, started }, component, args: args.to_vec(), age })
}

fn uptime() -> Option<Duration> {
    let text = fs::read_to_string("/proc/uptime").ok()?;
    Some(Duration::from_secs_f64(text.split_whitespace().next()?.parse().ok()?))
}

/// Changes at every boot.
pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}
