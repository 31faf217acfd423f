//! Running a component's own binary, from its own container's files, where it can do no harm: no
//! network, nothing writable, no privileges and a deadline.
//!
//! quorate starts itself again to set that up, since a process with threads cannot change its mount
//! namespace.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Duration;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};

use super::process::Process;

/// The hidden command that calls `enter`.
pub const COMMAND: &str = "internal-sandbox";
/// Its exit code when it could not start the binary. No component uses it.
pub const NOT_STARTED: u8 = 125;
const DEADLINE: Duration = Duration::from_secs(10);
const NOBODY: u32 = 65534;

pub struct Answer {
    pub accepted: bool,
    pub output: String,
}

/// Runs the binary of `process` with other arguments. The error says why it could not be asked.
pub async fn ask(process: &Process, args: &[String]) -> Result<Answer, String> {
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command
        .args([COMMAND, &process.identity.pid.to_string(), "--"])
        .args(&process.launcher)
        .args(args);
    // In a group of its own, so that the operator's Ctrl-C does not read as a rejection.
    command.env_clear().stdin(Stdio::null()).process_group(0).kill_on_drop(true);
    let ended = tokio::time::timeout(DEADLINE, command.output()).await;
    let ended = ended.map_err(|_| format!("it did not end in {} s", DEADLINE.as_secs()))?;
    let ended = ended.map_err(|error| error.to_string())?;
    let output = String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into_owned();
    match ended.status.code() {
        None => Err(format!("it ended with {}", ended.status)),
        Some(code) if code == i32::from(NOT_STARTED) => Err(output.trim().into()),
        Some(code) => Ok(Answer { accepted: code == 0, output }),
    }
}

/// Becomes the binary that `pid` runs, or says why not.
pub fn enter(pid: u32, argv: &[String]) -> io::Result<Infallible> {
    let binary = fs::read_link(format!("/proc/{pid}/exe"))?;
    let mounts = fs::read_to_string(format!("/proc/{pid}/mountinfo"))?;
    setns(File::open(format!("/proc/{pid}/ns/mnt"))?, CloneFlags::CLONE_NEWNS)?;
    // From here on the mounts are a private copy, and the container's own stay as they are.
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWIPC)?;
    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
    let read_only =
        MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY | MsFlags::MS_NOSUID;
    // Without `nosuid`, a binary with a file capability that this process lacks would not start.
    for point in writable_mounts(&mounts).chain(["/".into()]) {
        match mount(none, point.as_str(), none, read_only, none) {
            // One that another mount covers, or whose file was deleted, is out of reach anyway.
            Err(nix::Error::ENOENT | nix::Error::EINVAL) if point != "/" => {}
            other => other?,
        }
    }
    setgroups(&[])?;
    setgid(Gid::from_raw(NOBODY))?;
    setuid(Uid::from_raw(NOBODY))?;
    prctl::set_no_new_privs()?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    let (name, args) = argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    Err(std::process::Command::new(binary).arg0(name).args(args).exec())
}

fn writable_mounts(mountinfo: &str) -> impl Iterator<Item = String> {
    mountinfo.lines().filter_map(|line| {
        let mut fields = line.split(' ').skip(4);
        let (point, options) = (fields.next()?, fields.next()?);
        let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
        let point =
            escapes.iter().fold(point.to_owned(), |point, (from, to)| point.replace(from, to));
        options.starts_with("rw").then_some(point)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_writable_mount_is_found_under_its_real_name() {
        let mountinfo = "1 0 0:1 / / rw,relatime - overlay overlay rw\n\
                         2 1 8:1 /pki /etc/pki ro,relatime - ext4 /dev/sda rw\n\
                         3 1 8:1 /l /var/my\\040logs rw - ext4 /dev/sda rw\n";
        assert_eq!(super::writable_mounts(mountinfo).collect::<Vec<_>>(), ["/", "/var/my logs"]);
    }
}
