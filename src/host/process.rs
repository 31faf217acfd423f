//! Control-plane processes, as `/proc` shows them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, SysconfVar, sysconf};
use procfs_core::FromRead;
use procfs_core::process::Io;
use serde::{Deserialize, Serialize};

use super::manifests::Manifests;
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
        environment(Path::new(&format!("/proc/{}", self.identity.pid)))
    }

    /// The user that it runs as.
    pub fn uid(&self) -> u32 {
        fs::metadata(format!("/proc/{}", self.identity.pid)).map_or(0, |entry| entry.uid())
    }

    /// The uid of its pod, which changes with the manifest.
    pub fn pod(&self) -> Option<String> {
        let read = |name| fs::read_to_string(format!("/proc/{}/{name}", self.identity.pid)).ok();
        pod_of_mounts(&read("mountinfo")?).or_else(|| pod_of_cgroups(&read("cgroup")?))
    }

    /// Whether a connection to this address and port would reach it.
    pub fn listens_on(&self, target: SocketAddr) -> bool {
        let directory = format!("/proc/{}", self.identity.pid);
        let table = |name| File::open(format!("{directory}/net/{name}")).ok().map(BufReader::new);
        let tables = ["tcp", "tcp6"].into_iter().filter_map(table);
        let sockets: Vec<_> = tables.flat_map(|table| listeners(table, target)).collect();
        let descriptors = fs::read_dir(format!("{directory}/fd")).into_iter().flatten().flatten();
        descriptors.flat_map(|entry| fs::read_link(entry.path())).any(|to| sockets.contains(&to))
    }

    /// In user and kernel mode together.
    pub fn cpu_time(&self) -> Option<Duration> {
        let directory = format!("/proc/{}", self.identity.pid);
        in_seconds(stat_field(Path::new(&directory), 14)? + stat_field(Path::new(&directory), 15)?)
    }

    /// From files, mapped or not, and from sockets.
    pub fn bytes_read(&self) -> Option<u64> {
        let io = Io::from_file(format!("/proc/{}/io", self.identity.pid)).ok()?;
        Some(io.rchar + io.read_bytes)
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

/// The kubelet's own mounts show it, unless its folder for pods is a file system of its own.
fn pod_of_mounts(mountinfo: &str) -> Option<String> {
    mountinfo.split("/pods/").skip(1).find_map(|rest| {
        let (uid, rest) = rest.split_once('/')?;
        (rest.starts_with("etc-hosts ") || rest.starts_with("containers/")).then(|| uid.into())
    })
}

fn pod_of_cgroups(cgroups: &str) -> Option<String> {
    let found = crate::pattern(r"kubepods.*[/-]pod([0-9a-f_-]{32,36})").captures(cgroups)?;
    Some(found[1].replace('_', "-"))
}

/// From a table such as `/proc/net/tcp`, the sockets that take connections to `target`, as their
/// descriptors show them. Listeners come first, before what may be very many connections.
fn listeners(table: impl BufRead, target: SocketAddr) -> Vec<PathBuf> {
    const LISTEN: &str = "0A";
    let listener = |line: String| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (address, port) =
            fields.get(1).filter(|_| fields.get(3) == Some(&LISTEN))?.split_once(':')?;
        let word = |word: &[u8; 4]| u32::from_be_bytes(*word).to_ne_bytes();
        let bytes: Vec<u8> =
            hex::decode(address).ok()?.as_chunks().0.iter().flat_map(word).collect();
        let address = <[u8; 4]>::try_from(&bytes[..])
            .map(IpAddr::from)
            .or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
        let bound =
            SocketAddr::new(address.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?);
        Some((bound, format!("socket:[{}]", fields.get(9)?)))
    };
    let all = table.lines().skip(1).map_while(|line| listener(line.ok()?));
    all.filter(|(bound, _)| {
        *bound == target || bound.ip().is_unspecified() && bound.port() == target.port()
    })
    .map(|(_, socket)| socket.into())
    .collect()
}

/// This master's own components: the processes of its static pods, and the etcd that serves
/// `member` where that is in no pod. Another etcd or apiserver may well run beside them.
pub fn own(live: &Manifests, member: Option<SocketAddr>) -> Vec<Process> {
    candidates().into_iter().filter(|process| is_own(process, live, member)).collect()
}

fn is_own(process: &Process, live: &Manifests, member: Option<SocketAddr>) -> bool {
    match member {
        Some(member)
            if process.component == Component::Etcd && live.find(Component::Etcd).is_none() =>
        {
            process.listens_on(member)
        }
        _ => process.pod().is_some_and(|uid| is_static(&uid, live)),
    }
}

/// The kubelet gives a static pod a hash for a uid, unless its manifest has one. The API gives UUIDs.
fn is_static(uid: &str, live: &Manifests) -> bool {
    !uid.contains('-') || live.sources.iter().any(|source| source.text.contains(uid))
}

/// The components that run in pods, for where the manifests are not at hand.
pub fn components() -> Vec<Process> {
    candidates().into_iter().filter(|process| process.pod().is_some()).collect()
}

/// Whatever is named like a component and is in the host's network, as static pods are.
fn candidates() -> Vec<Process> {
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

/// The folder in `/proc` and the arguments of each process of a program. One in a network of its
/// own belongs to a pod, and not to this host.
fn of_host(program: &str) -> impl Iterator<Item = (PathBuf, Vec<String>)> {
    let host_network = fs::read_link("/proc/1/ns/net").ok();
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let (directory, mut argv) = (entry.path(), argv(&entry.path())?);
        let fits = Path::new(argv.first()?).ends_with(program)
            && fs::read_link(directory.join("ns/net")).ok() == host_network;
        fits.then(|| (directory, argv.split_off(1)))
    })
}

/// A flag of this host's kubelet.
pub fn kubelet_flag(name: &str) -> Option<String> {
    of_host("kubelet").find_map(|(_, args)| Some(Flags::parse(&args).last(name)?.into()))
}

pub fn kubelet_environment() -> BTreeMap<String, String> {
    of_host("kubelet").next().map(|(directory, _)| environment(&directory)).unwrap_or_default()
}

pub fn is_running(program: &str) -> bool {
    of_host(program).next().is_some()
}

fn environment(directory: &Path) -> BTreeMap<String, String> {
    let bytes = fs::read(directory.join("environ")).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let pairs = text.split('\0').filter_map(|entry| entry.split_once('='));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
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

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::os::fd::OwnedFd;
    use std::os::unix::process::CommandExt;
    use std::process::Command;
    use std::time::Instant;

    use super::*;

    #[test]
    fn an_etcd_in_no_pod_counts_only_if_it_serves_the_member() {
        let [served, other] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let member = served.local_addr().unwrap();
        let start = |socket: TcpListener| {
            Command::new("sleep")
                .arg0("etcd")
                .arg("600")
                .stdin(OwnedFd::from(socket))
                .spawn()
                .unwrap()
        };
        let mut children = [served, other].map(start);
        let deadline = Instant::now() + Duration::from_secs(30);
        let seen = children.each_ref().map(|child| {
            loop {
                // Its arguments may show a moment after it has started.
                match inspect(child.id(), Path::new(&format!("/proc/{}", child.id()))) {
                    None if Instant::now() < deadline => std::thread::yield_now(),
                    found => {
                        break found.map(|etcd| is_own(&etcd, &Manifests::default(), Some(member)));
                    }
                }
            }
        });
        children.iter_mut().for_each(|child| _ = (child.kill(), child.wait()));
        assert_eq!(seen, [Some(true), Some(false)]);
    }

    #[test]
    fn a_wildcard_listener_serves_every_address_on_its_port_and_another_address_does_not() {
        let row = |address: &str, inode| format!("0: {address} 0:0 0A 0:0 0:0 0 0 0 {inode} 1\n");
        let loopback = format!("{:08X}:0FA1", u32::from_ne_bytes([127, 0, 0, 1]));
        let table = ["sl\n".into(), row(&loopback, 1), row(&format!("{:032}:0FA1", 0), 2)].concat();
        let found = |target: &str| listeners(table.as_bytes(), target.parse().unwrap());
        assert_eq!(found("192.0.2.1:4001"), [Path::new("socket:[2]")]);
        assert!(found("192.0.2.1:2379").is_empty());
    }

    #[test]
    fn only_the_pods_of_the_kubelets_own_files_are_static() {
        let (hash, uuid) =
            ("c3cbff041f1dcbe028caf5614993ad67", "600ff28f-a8e6-45e2-9987-6cc7fa311a7c");
        let by_systemd =
            format!("0::/kubepods.slice/kubepods-pod{}.slice/a", uuid.replace('-', "_"));
        assert_eq!(pod_of_cgroups(&by_systemd).unwrap(), uuid);
        assert_eq!(
            pod_of_cgroups(&format!("4:cpu:/kubepods/burstable/pod{hash}/a")).unwrap(),
            hash
        );
        assert_eq!(pod_of_cgroups("0::/system.slice/etcd.service"), None);
        assert_eq!([hash, uuid].map(|uid| is_static(uid, &Manifests::default())), [true, false]);
    }
}
