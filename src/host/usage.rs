//! How much work a process has done.

use procfs_core::FromRead;
use procfs_core::process::Io;

use super::process::Process;

impl Process {
    /// From files, mapped or not, and from sockets.
    pub fn bytes_read(&self) -> Option<u64> {
        let io = Io::from_file(format!("/proc/{}/io", self.identity.pid)).ok()?;
        Some(io.rchar + io.read_bytes)
    }
}
