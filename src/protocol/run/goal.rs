//! What a run sets out to do. It is part of the journal's format.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::change::{ChangeSet, Component, Outcome};
use crate::plan::Plan;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Goal {
    /// Applies changes. The set may also revert changes by name.
    Apply(ChangeSet),
    /// The exact reverse of one run.
    Revert { run: String, change: ChangeSet },
    /// The disruptive part of a job. `attempt` links the run to the job's own state.
    Job {
        name: String,
        attempt: String,
        #[serde(rename = "work")]
        job_action: JobAction,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum JobAction {
    /// A command, which cannot be undone. `reboot` decides afterwards whether the master must
    /// reboot.
    Command {
        script: Script,
        reboot: Option<Script>,
    },
    /// Renews the certificates if any expires within this many days.
    Certificates {
        days: u32,
    },
    /// A rollout restarts the leader on this master, so that a changed copy can take over.
    HandOver {
        component: Component,
    },
    /// Defragments each etcd member in turn, or only those that pass the threshold.
    Defragment {
        compact: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        threshold: Option<DefragmentThreshold>,
    },
    /// `certs renew`, in a rollout.
    RenewCertificates,
    /// `certs renew`, on a master whose certificates have expired.
    Revive,
    AddNames {
        names: Vec<String>,
    },
    SigningKey {
        step: SigningKeyStep,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum SigningKeyStep {
    Trust,
    Sign,
    DropOld,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DefragmentThreshold {
    pub unused_percent: u8,
    pub min_bytes: i64,
}

impl DefragmentThreshold {
    pub fn is_passed(self, size: i64, in_use: i64) -> bool {
        size >= self.min_bytes && (size - in_use) * 100 >= size * i64::from(self.unused_percent)
    }
}

impl Goal {
    /// Whether the goal applies, reverts or syncs the named change.
    pub fn concerns_or_syncs(&self, name: &str) -> bool {
        self.concerns(name) || self.set().is_some_and(|set| set.syncs(name))
    }

    pub fn is_revert(&self) -> bool {
        matches!(self, Self::Revert { .. }) || self.set().is_some_and(ChangeSet::only_reverts)
    }

    pub fn applies(&self) -> bool {
        self.set().is_some() && !self.is_revert()
    }

    pub fn concerns(&self, change: &str) -> bool {
        self.set().is_some_and(|set| set.names().any(|name| name == change))
    }

    pub fn set(&self) -> Option<&ChangeSet> {
        let (Self::Apply(change) | Self::Revert { change, .. }) = self else { return None };
        Some(change)
    }

    pub fn job_action(&self) -> Option<&JobAction> {
        let Self::Job { job_action: work, .. } = self else { return None };
        Some(work)
    }

    /// Whether `rotate` or `certs` asked for it.
    pub fn is_procedure(&self) -> bool {
        use JobAction::{AddNames, RenewCertificates, Revive, SigningKey};
        matches!(
            self.job_action(),
            Some(RenewCertificates | Revive | AddNames { .. } | SigningKey { .. })
        )
    }

    pub fn renews_certificates(&self) -> bool {
        matches!(
            self.job_action(),
            Some(JobAction::Certificates { .. } | JobAction::RenewCertificates)
        )
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Apply(change) | Self::Revert { change, .. } => &change.name,
            Self::Job { name, .. } => name,
        }
    }

    pub fn action(&self) -> &'static str {
        match self {
            Self::Job { job_action: JobAction::Defragment { .. }, .. } => "defrag",
            Self::Job { job_action: JobAction::SigningKey { .. }, .. } => "rotate",
            Self::Job { .. } if self.is_procedure() => "certs",
            Self::Job { .. } => "job",
            _ if self.is_revert() => "revert",
            _ if self.set().is_some_and(ChangeSet::only_syncs) => "sync",
            _ => "apply",
        }
    }

    pub fn title(&self) -> String {
        match self {
            Self::Job { job_action: JobAction::Defragment { .. }, .. } => {
                "the defragmentation of etcd".into()
            }
            Self::Job { name, .. } if !self.is_procedure() => format!("the job {name}"),
            _ if self.is_revert() => format!("the revert of {}", self.name()),
            _ => self.name().into(),
        }
    }

    pub fn outcomes(&self) -> Vec<&Outcome> {
        if let Self::Apply(set) = self { set.outcomes().collect() } else { Vec::new() }
    }

    /// Identifies the goal across masters: the same edits give the same value, under any name.
    pub fn identity(&self) -> String {
        match self.set() {
            Some(change) => format!("{} {}", self.action(), change.digest()),
            None => job_identity(self.name()),
        }
    }

    /// Whether the run begins with a drain. A job drains only once it knows that it reboots.
    pub fn drains(&self, plan: &Plan) -> bool {
        self.is_reversible() && plan.drains
    }

    pub fn may_reboot(&self) -> bool {
        matches!(self.job_action(), Some(JobAction::Command { reboot: Some(_), .. }))
    }

    pub fn is_reversible(&self) -> bool {
        !matches!(self.job_action(), Some(JobAction::Command { .. }))
    }
}

pub fn job_identity(name: &str) -> String {
    format!("job {name}")
}

/// An operator's command, from a job file. It is part of the journal's format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Script {
    pub argv: Vec<String>,
    pub environment: BTreeMap<String, String>,
    #[serde(with = "humantime_serde")]
    pub timeout: Duration,
}
