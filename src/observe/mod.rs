//! Gathers facts about this master and the cluster. The `checks` module evaluates them.

pub mod clients;
pub mod control_plane;
pub mod cron_job;
pub mod desired;
pub mod election;
pub mod encryption;
pub mod endpoint;
pub mod leader;
pub mod local;
pub mod master;
pub mod masters;
pub mod open_requests;
pub mod peers;
pub mod probes;
pub mod proposal;
pub mod raft;
pub mod reload;
pub mod startup;
