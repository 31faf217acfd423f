//! The real agents and commands, on simulated masters. See `docs/developers/simulator.md`.

mod campaign;
pub mod cluster;
mod command;
mod process;
mod random_run;
mod rest;
mod scenarios;
