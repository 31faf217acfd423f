//! The journalled state machine that carries a plan out on this master, or undoes it.

mod backups;
pub mod driver;
pub mod event;
pub mod journal;
pub mod master;
pub mod outcomes;
pub mod preflight;
pub mod report;
pub mod state;
pub mod steps;
pub mod store;
