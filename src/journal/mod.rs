//! The runs on this master's disk: their journals, backups and reserved space, and the changes that
//! they leave in force.

pub mod applied;
pub mod backups;
pub mod damage;
pub mod end_marker;
pub mod etcd;
pub mod id;
pub mod lines;
pub mod merge;
pub mod reserve;
pub mod run;
pub mod store;
