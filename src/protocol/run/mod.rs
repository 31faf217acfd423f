//! One run on one master: its goal, the events in its journal, and the state that they lead to.

pub mod baseline;
pub mod event;
pub mod goal;
pub mod policy;
pub mod state;
