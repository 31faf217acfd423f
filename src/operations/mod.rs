//! The operations that quorate performs on a master. Every run is started through `request`.
//!
//! To add one, give it a `Goal`, implement `Operation`, and list it in `for_goal`.

pub mod bundle;
pub mod certificates;
mod change;
pub mod cis;
mod defragment;
pub mod drift;
pub mod encryption;
pub mod etcd;
pub mod etcd_host;
pub mod jobs;
pub mod kubeadm;
mod leader_handover;
pub mod procedure;
pub mod questions;
pub mod request;
pub mod review;
mod script;
pub mod secret_files;
pub mod signing_key;
pub mod upgrade;

use crate::engine::steps::Operation;
use crate::protocol::run::goal::{Goal, JobAction};

pub use change::require_no_undo_of_damaged_run;

pub fn for_goal(goal: &Goal) -> Box<dyn Operation> {
    match goal.clone() {
        Goal::Apply(set) => Box::new(change::Apply(set)),
        Goal::Revert { run, .. } => Box::new(change::Revert { run }),
        Goal::Job { job_action: work, .. } => match work {
            JobAction::Command { script, reboot } => Box::new(script::RunScript { script, reboot }),
            JobAction::Certificates { days } => Box::new(certificates::Renew { days }),
            JobAction::RenewCertificates => {
                Box::new(certificates::Renew { days: certificates::EVERY_CERTIFICATE })
            }
            JobAction::Revive => Box::new(certificates::revive::Revive),
            JobAction::AddNames { names } => Box::new(certificates::names::AddNames(names)),
            JobAction::SigningKey { step } => Box::new(signing_key::ReplaceSigningKey(step)),
            JobAction::HandOver { component } => Box::new(leader_handover::HandOver(component)),
            JobAction::Defragment { compact, threshold } => {
                Box::new(defragment::Defragment { compact, threshold })
            }
        },
    }
}
