//! The one executor. It takes an `Operation` through the steps of a run, forwards or back, with each
//! step in the journal before it starts.

pub mod command;
pub mod progress_log;

pub mod driver;

pub mod outcomes;
pub mod recovery;

pub mod steps;
