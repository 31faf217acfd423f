//! What a run sets out to do. It is part of the journal's format.

use serde::{Deserialize, Serialize};

use super::command::Script;
use crate::change::{Change, Component, Outcome};
use crate::profile::Profile;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Goal {
    Apply(Change),
    Revert {
        run: String,
        change: Change,
    },
    /// The disruptive part of a job. `attempt` ties the run to the job's own diary.
    Job {
        name: String,
        attempt: String,
        work: Work,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Work {
    /// Nothing can undo it. `reboot` says afterwards whether the master must reboot.
    Command { script: Script, reboot: Option<Script> },
    /// Renews them if one expires within this many days.
    Certificates { days: u32 },
    /// A rollout ends this master's leader, so that a changed copy can lead.
    HandOver { component: Component },
}

impl Goal {
    pub fn change(&self) -> Option<&Change> {
        let (Self::Apply(change) | Self::Revert { change, .. }) = self else { return None };
        Some(change)
    }

    pub fn work(&self) -> Option<&Work> {
        let Self::Job { work, .. } = self else { return None };
        Some(work)
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Apply(change) | Self::Revert { change, .. } => &change.name,
            Self::Job { name, .. } => name,
        }
    }

    pub fn action(&self) -> &'static str {
        match self {
            Self::Apply(_) => "apply",
            Self::Revert { .. } => "revert",
            Self::Job { .. } => "job",
        }
    }

    pub fn title(&self) -> String {
        match self {
            Self::Apply(change) => change.name.clone(),
            Self::Revert { change, .. } => format!("the revert of {}", change.name),
            Self::Job { name, .. } => format!("the job {name}"),
        }
    }

    pub fn outcomes(&self) -> &[Outcome] {
        if let Self::Apply(change) = self { &change.verify } else { &[] }
    }

    /// The same on every master for the same edits, under any name.
    pub fn identity(&self) -> String {
        match self.change() {
            Some(change) => format!("{} {}", self.action(), change.digest()),
            None => job_identity(self.name()),
        }
    }

    /// Whether the run begins with a drain. A job drains only once it knows that it reboots.
    pub fn drains(&self, profile: &Profile) -> bool {
        self.is_reversible() && profile.restart.as_ref().is_some_and(|restart| restart.drains)
    }

    pub fn may_reboot(&self) -> bool {
        matches!(self.work(), Some(Work::Command { reboot: Some(_), .. }))
    }

    pub fn is_reversible(&self) -> bool {
        !matches!(self.work(), Some(Work::Command { .. }))
    }
}

pub fn job_identity(name: &str) -> String {
    format!("job {name}")
}
