//! The paths that a program of the host finds in its sandbox.

/// A directory that it may write to, and that ends with it.
pub const SCRATCH: &str = "/dev/shm";
/// The file in which it finds its input.
pub const INPUT: &str = "/dev/shm/input";
