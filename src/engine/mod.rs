//! The executor for every kind of run. It takes an `Operation` through the steps, forward or in
//! rollback, and records each step in the journal before it starts.

pub mod command;
pub mod progress_log;
pub mod verify_list;

pub mod driver;

pub mod recovery;

pub mod steps;
