//! The kinds of sandbox, and the paths that a program of the host finds in a read-only one.

use std::path::Path;

/// Neither kind has a network.
#[derive(Clone, Copy)]
pub enum Kind<'a> {
    /// It has no privileges. With a `pid`, it is that process's binary, in that process's mounts.
    ReadOnly { pid: Option<u32> },
    /// It runs as root, in this folder.
    Offline { folder: &'a Path },
}

/// A directory that it may write to, and that ends with it.
pub const SCRATCH: &str = "/dev/shm";
/// The file in which it finds its input.
pub const INPUT: &str = "/dev/shm/input";
