//! The operations that quorate performs on a master. Every run is started through `request`.
//!
//! To add one, give it a `Goal`, implement `Operation`, and list it in `of`.

pub mod bundle;
pub mod certificates;
mod change;
mod defragment;
pub mod drift;
pub mod encryption;
pub mod jobs;
pub mod kubeadm;
mod leader_handover;
pub mod request;
pub mod review;
mod script;
pub mod upgrade;

use crate::engine::steps::Operation;
use crate::protocol::run::goal::{Goal, Work};

pub use change::require_no_undo_of_damaged_run;

pub fn of(goal: &Goal) -> Box<dyn Operation> {
    match goal.clone() {
        Goal::Apply(set) => Box::new(change::Apply(set)),
        Goal::Revert { run, .. } => Box::new(change::Revert { run }),
        Goal::Job { work, .. } => match work {
            Work::Command { script, reboot } => Box::new(script::RunScript { script, reboot }),
            Work::Certificates { days } => Box::new(certificates::Renew { days }),
            Work::HandOver { component } => Box::new(leader_handover::HandOver(component)),
            Work::Defragment { compact } => Box::new(defragment::Defragment { compact }),
        },
    }
}
