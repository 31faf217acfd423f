//! Encryption at rest: what the files say, what each apiserver runs with, and what etcd holds.

pub mod files;
pub mod running;
pub mod stored;
