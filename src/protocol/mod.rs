//! The state machines of the lock, a run and a rollout, and the records that they keep. Nothing
//! here does I/O.

pub mod drift_report;
pub mod job_record;
pub mod keyring;
pub mod lock;
pub mod records;
pub mod restore_detection;
pub mod rollout;
pub mod run;
pub mod seal;
pub mod secret_exchange;
