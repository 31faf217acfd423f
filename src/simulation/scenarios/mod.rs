//! Scripted cases of the protocols. The safety rules are checked throughout each of them.

mod balancer;
mod cis;
mod declared;
mod etcd;
mod harness;
mod jobs;
mod journals;
mod keys;
mod leaders;
mod quorum;
mod recovery;
mod reload;
mod rollback;
mod rollout;
mod services;
