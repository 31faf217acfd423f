//! The ports that the kernel and systemd serve.

mod clock;
mod exec;
mod fs;
mod network;
mod processes;
pub mod resolver;
pub mod sandbox;
mod systemd;
#[cfg(test)]
mod systemd_219;
mod terminal;

pub struct Linux;
