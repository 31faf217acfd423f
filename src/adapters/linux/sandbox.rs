//! Setting up the sandbox that `host::sandbox` asks for, in a process that has no threads yet.

use nix::mount::MsFlags;
use nix::mount::mount;
use nix::sched::CloneFlags;
use nix::sched::setns;
use nix::sched::unshare;
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::Gid;
use nix::unistd::Uid;
use nix::unistd::setgid;
use nix::unistd::setgroups;
use nix::unistd::setuid;
use std::convert::Infallible;
use std::fs;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;

use crate::ports::sandbox::{INPUT, Kind, SCRATCH};

const NOBODY: u32 = 65534;

/// Becomes the program, or says why not.
pub fn enter(kind: Kind, argv: &[String]) -> io::Result<Infallible> {
    let (name, args) = argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    match kind {
        Kind::ReadOnly { pid } => enter_read_only(pid, name, args),
        Kind::Offline { folder } => enter_offline(folder, name, args),
    }
}

fn enter_offline(folder: &Path, name: &str, args: &[String]) -> io::Result<Infallible> {
    unshare(CloneFlags::CLONE_NEWNET)?;
    // If memory runs out, this process must go before the real etcd does.
    fs::write("/proc/self/oom_score_adj", "1000")?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    Err(std::process::Command::new(name).args(args).current_dir(folder).exec())
}

fn enter_read_only(pid: Option<u32>, name: &str, args: &[String]) -> io::Result<Infallible> {
    let mounts =
        fs::read_to_string(format!("/proc/{}/mountinfo", pid.unwrap_or(std::process::id())))?;
    // An open file can be run even from a directory that only root may enter.
    let program;
    let binary = match pid {
        Some(pid) => {
            let binary = fs::read_link(format!("/proc/{pid}/exe"))?;
            setns(File::open(format!("/proc/{pid}/ns/mnt"))?, CloneFlags::CLONE_NEWNS)?;
            binary
        }
        None => {
            program = File::open(name)?;
            format!("/proc/self/fd/{}", program.as_raw_fd()).into()
        }
    };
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
    if pid.is_none() {
        mount(Some("tmpfs"), SCRATCH, Some("tmpfs"), MsFlags::MS_NOSUID, Some("size=32m"))?;
        io::copy(&mut io::stdin(), &mut File::create(INPUT)?)?;
        std::os::unix::fs::chown(INPUT, Some(NOBODY), None)?;
    }
    setgroups(&[])?;
    setgid(Gid::from_raw(NOBODY))?;
    setuid(Uid::from_raw(NOBODY))?;
    prctl::set_no_new_privs()?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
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
