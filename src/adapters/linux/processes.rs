//! Processes, as `/proc` shows them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::kill;
use nix::unistd::{Pid, gethostname};
use procfs::process::Process;
use procfs::{Current, Uptime};

use super::Linux;
use crate::ports::{ProcessStatus, Processes, Signal};

fn directory(pid: u32) -> PathBuf {
    format!("/proc/{pid}").into()
}

fn open(pid: u32) -> Option<Process> {
    Process::new(pid.cast_signed()).ok()
}

fn in_any_network(is_wanted: &dyn Fn(&[String]) -> bool) -> Vec<(u32, Vec<String>)> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let found = pids.filter_map(|pid| Some((pid, argv(pid).filter(|argv| is_wanted(argv))?)));
    let found = Vec::from_iter(found);
    // A child has its parent's arguments until it has started another program.
    let is_original = |(pid, argv): &&(u32, Vec<String>)| {
        let parent = open(*pid).and_then(|process| process.stat().ok()).map(|it| it.ppid);
        parent.is_some_and(|parent| !found.contains(&(parent.cast_unsigned(), argv.clone())))
    };
    found.iter().filter(is_original).cloned().collect()
}

impl Processes for Linux {
    fn find(&self, is_wanted: &dyn Fn(&[String]) -> bool) -> Vec<(u32, Vec<String>)> {
        let network = |pid| fs::read_link(directory(pid).join("ns/net")).ok();
        let host_network = network(1);
        in_any_network(is_wanted)
            .into_iter()
            .filter(|(pid, _)| network(*pid) == host_network)
            .collect()
    }

    fn status(&self, pid: u32) -> Option<ProcessStatus> {
        // One that has ended has no arguments, although its parent may not have collected it yet.
        argv(pid)?.first()?;
        let (stat, uptime) = (open(pid)?.stat().ok()?, Uptime::current().ok()?.uptime_duration());
        let time =
            |ticks| Duration::from_secs_f64(ticks as f64 / procfs::ticks_per_second() as f64);
        Some(ProcessStatus {
            started: stat.starttime,
            age: uptime.saturating_sub(time(stat.starttime)),
            cpu_time: time(stat.utime + stat.stime),
        })
    }

    fn environment(&self, pid: u32) -> BTreeMap<String, String> {
        let variables = open(pid).and_then(|process| process.environ().ok()).unwrap_or_default();
        let text = |bytes: std::ffi::OsString| bytes.to_string_lossy().into_owned();
        variables.into_iter().map(|(name, value)| (text(name), text(value))).collect()
    }

    fn uid(&self, pid: u32) -> Option<u32> {
        open(pid)?.uid().ok()
    }

    fn pod(&self, pid: u32) -> Option<String> {
        let read = |name| fs::read_to_string(directory(pid).join(name)).ok();
        pod_of_mounts(&read("mountinfo")?).or_else(|| pod_of_cgroups(&read("cgroup")?))
    }

    fn bytes_read(&self, pid: u32) -> Option<u64> {
        open(pid)?.io().ok().map(|io| io.rchar + io.read_bytes)
    }

    fn listens_on(&self, pid: u32, target: SocketAddr) -> bool {
        let table = |name| File::open(directory(pid).join(name)).ok().map(BufReader::new);
        let tables = ["net/tcp", "net/tcp6"].into_iter().filter_map(table);
        let sockets: Vec<_> = tables.flat_map(|table| listeners(table, target)).collect();
        let descriptors = fs::read_dir(directory(pid).join("fd")).into_iter().flatten().flatten();
        descriptors.flat_map(|entry| fs::read_link(entry.path())).any(|to| sockets.contains(&to))
    }

    fn signal(&self, pid: u32, signal: Signal) {
        let _ = kill(Pid::from_raw(pid.cast_signed()), signal);
    }

    fn boot_id(&self) -> String {
        procfs::sys::kernel::random::boot_id().unwrap_or_default().trim().into()
    }

    fn hostname(&self) -> String {
        gethostname().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// By itself, glibc does that only for the top of the heap.
    fn trim_memory(&self) {
        #[cfg(target_env = "gnu")]
        #[expect(unsafe_code, reason = "glibc offers this only as a C function")]
        // SAFETY: it takes no pointer, and any thread may call it at any time.
        unsafe {
            nix::libc::malloc_trim(0);
        }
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

/// With the empty ones, which `procfs` leaves out.
fn argv(pid: u32) -> Option<Vec<String>> {
    let cmdline = fs::read(directory(pid).join("cmdline")).ok()?;
    Some(String::from_utf8_lossy(&cmdline).split_terminator('\0').map(Into::into).collect())
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_fork_is_not_a_second_process_of_its_program() {
        let name = format!("forking-{}", std::process::id());
        let mut shell = Command::new("sh");
        shell.args(["-c", "(echo forked; read line); :", &name]);
        let mut parent = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(parent.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        let found = in_any_network(&|argv| argv.contains(&name));
        parent.wait().unwrap();
        assert_eq!(Vec::from_iter(found.iter().map(|(pid, _)| *pid)), [parent.id()]);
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
    fn a_pods_uid_is_read_from_either_drivers_cgroups() {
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
    }
}
