//! The journalled state machine that carries a plan out on this master, or undoes it.

pub mod applied;
mod backups;
pub mod bundle;

pub mod command;
pub mod damage;

pub mod desired;
pub mod drift;
pub mod driver;
pub mod encryption;
mod end;
pub mod event;
pub mod goal;
pub mod id;
pub mod journal;
pub mod kubeadm;
mod lines;
pub mod master;

pub mod outcomes;
pub mod policy;
pub mod preflight;
pub mod proposal;
mod prune;
pub mod recovery;
pub mod report;
pub mod reserve;

pub mod snapshots;
pub mod state;
pub mod steps;
pub mod store;
pub mod upgrade;
