//! The real agents and commands, on simulated masters. See `docs/developers/simulator.md`.

#![allow(dead_code)]
mod campaign;
mod cluster;
mod process;
mod random_run;
mod rest;
