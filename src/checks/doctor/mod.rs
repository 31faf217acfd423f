//! Known faults, each with its evidence and the commands that fix it. Nothing here does I/O.

mod crash;
mod etcd;
mod misparsed_arguments;
mod quota;
#[cfg(test)]
mod tests;

use jiff::Timestamp;
use serde::Serialize;

use super::health::{EXPIRY_WARNING, duplicate_manifests};
use super::{Check, Verdict};
use crate::change::{Component, Flags, Setting};
use crate::manifest::{Pod, is_expanded, shell_word};
use crate::observe::control_plane::Observations;
use crate::observe::cron_job::StuckJob;
use crate::plan::mask;
use crate::profile::Profile;
use crate::protocol::lock;
use crate::protocol::records::Lock;

const CRON_JOB_GATE: &str = "CronJobControllerV2";
const THIS_MASTER: &str = "this master";
const EACH_MASTER: &str = "each master, one at a time";

#[derive(Debug, Clone, Serialize)]
pub struct Diagnosis {
    pub name: &'static str,
    pub summary: String,
    pub evidence: Vec<String>,
    /// The commands that fix the fault, in order.
    #[serde(rename = "cure")]
    pub fix: Vec<FixStep>,
    pub advice: Option<String>,
}

#[derive(Debug, Clone, Serialize)]
pub struct FixStep {
    pub on: String,
    pub command: String,
}

pub struct DiagnosisInput<'a> {
    pub observed: &'a Observations,
    pub profile: &'a Profile,
    pub version: Option<semver::Version>,
    pub stuck_cron_jobs: &'a [StuckJob],
    /// A member has started again as part of an empty cluster.
    pub has_lost_etcd_data: bool,
}

impl Diagnosis {
    fn new(
        name: &'static str,
        summary: String,
        evidence: impl IntoIterator<Item = String>,
    ) -> Self {
        Self {
            name,
            summary,
            evidence: evidence.into_iter().collect(),
            fix: Vec::new(),
            advice: None,
        }
    }

    pub fn from_drift_check(Check { verdict, summary, evidence, .. }: Check) -> Option<Self> {
        let fault =
            Self::new("drift", summary, evidence).with_command(THIS_MASTER, "quorate sync".into());
        (verdict != Verdict::Pass)
            .then(|| fault.advise("If it is no longer wanted, revert it instead."))
    }

    fn with_command(mut self, on: &str, command: String) -> Self {
        self.fix.push(FixStep { on: on.into(), command });
        self
    }

    fn advise(self, advice: impl Into<String>) -> Self {
        Self { advice: Some(advice.into()), ..self }
    }
}

/// The option that sets a flag, unless its value is a secret or is filled in later.
fn set_flag(name: &str, value: &str) -> Option<String> {
    let can_be_shown = mask::values(name, &[value.into()]) == value && !is_expanded(value);
    can_be_shown.then(|| format!("--set-flag {}", shell_word(&format!("{name}={value}"))))
}

impl DiagnosisInput<'_> {
    pub fn faults(&self) -> Vec<Diagnosis> {
        let etcd = self.observed.etcd.as_ref().ok().and_then(|etcd| self.quota(etcd));
        let single = [
            self.cron_jobs(),
            etcd,
            self.peer_port(),
            self.restore(),
            self.certificates(),
            self.lock(),
        ];
        let typos =
            Component::CONTROL_PLANE.into_iter().filter_map(|component| self.typos(component));
        let local = self.shadows().chain(typos).chain(self.crashes());
        local.chain(self.lost_members()).chain(single.into_iter().flatten()).collect()
    }

    fn cron_jobs(&self) -> Option<Diagnosis> {
        let gate = self
            .flags(Component::ControllerManager)?
            .read(&Setting::Gate(CRON_JOB_GATE.into()))
            .pop();
        let fix = match (self.version.as_ref()?.minor, gate.as_deref()) {
            (..20, _) => None,
            (20, None | Some("false")) => {
                Some("quorate apply --recipe cronjob-controller-v2".into())
            }
            (21, Some("false")) => Some(format!(
                "quorate apply --component kube-controller-manager --feature-gate {CRON_JOB_GATE}=true"
            )),
            _ => return None,
        };
        let line = |job: &StuckJob| {
            format!("{}/{} has not started since {:.0}", job.namespace, job.name, job.since)
        };
        let summary =
            "CronJobs have missed more than 100 starts, so the controller no longer starts them"
                .into();
        let fault = Diagnosis::new(
            "stuck-cronjob",
            summary,
            self.stuck_cron_jobs.first().and(Some(self.stuck_cron_jobs))?.iter().map(line),
        );
        if let Some(command) = fix {
            return Some(fault.with_command(EACH_MASTER, command));
        }
        let patch = |fault: Diagnosis, StuckJob { namespace, name, deadline, .. }: &StuckJob| {
            let spec = format!(r#"{{"spec":{{"startingDeadlineSeconds":{deadline}}}}}"#);
            fault.with_command(
                THIS_MASTER,
                format!("kubectl -n {namespace} patch cronjob {name} -p '{spec}'"),
            )
        };
        Some(
            self.stuck_cron_jobs
                .iter()
                .fold(fault, patch)
                .advise("Only the starts missed within that deadline are then counted."),
        )
    }

    fn shadows(&self) -> impl Iterator<Item = Diagnosis> {
        duplicate_manifests(&self.observed.host.live_manifests).into_iter().map(|(stray, own)| {
            let (stray, own) = (stray.path.to_string_lossy(), own.path.to_string_lossy());
            let outside = self.profile.manifests.parent().unwrap_or(&self.profile.manifests);
            let summary = "a second file defines a pod, and the kubelet may run either".into();
            Diagnosis::new("shadowing-file", summary, [format!("{stray} beside {own}")])
                .with_command(
                    THIS_MASTER,
                    format!(
                        "mv --backup=numbered {} {}/",
                        shell_word(&stray),
                        shell_word(&outside.to_string_lossy())
                    ),
                )
                .advise("The pod restarts.")
        })
    }

    fn can_edit_etcd(&self) -> bool {
        !self.profile.unmanaged.contains_key(&Component::Etcd)
    }

    fn pod(&self, component: Component) -> Option<&Pod> {
        let mut pods = self.observed.host.live_manifests.iter().map(|source| &source.pod);
        pods.find(|pod| pod.container(component).is_some())
    }

    fn flags(&self, component: Component) -> Option<Flags> {
        Some(self.pod(component)?.flags(component))
    }

    fn certificates(&self) -> Option<Diagnosis> {
        let is_due = |expires: Timestamp| expires.duration_since(self.observed.at) < EXPIRY_WARNING;
        let due: Vec<_> =
            self.observed.host.certificates.iter().filter(|c| is_due(c.expires)).collect();
        let past = due.iter().map(|c| c.expires).min()? < self.observed.at;
        let summary =
            if past { "certificates have expired" } else { "certificates expire within 30 days" };
        let evidence = due.iter().map(|c| format!("{}: {:.0}", c.path.display(), c.expires));
        let fault = Diagnosis::new("certificates", summary.into(), evidence);
        let restarts = Component::CONTROL_PLANE
            .into_iter()
            .filter(|c| self.profile.restart.is_none() && self.flags(*c).is_some());
        let restarts =
            restarts.map(|component| format!("quorate apply --component {component} --restart"));
        // Without agents, `certs renew` only revives a master that is down.
        let can_renew =
            self.observed.cluster_state.as_ref().map_or(past, |it| !it.agents.is_empty());
        let renewal = &self.profile.renew_certificates;
        let advice = self
            .profile
            .renewal_advice
            .iter()
            .map(|advice| format!("{advice} "))
            .collect::<String>();
        Some(match (due.iter().any(|certificate| certificate.is_ca), renewal.len()) {
            (true, _) => fault.advise(
                "One is a certificate authority. \
                 Rotating it involves every node, and no single command does that.",
            ),
            _ if self.profile.renew_command.is_some() && can_renew => {
                fault.with_command(THIS_MASTER, "quorate certs renew".into())
            }
            (_, 0) => fault.advise("Renew them with the tool that built the cluster."),
            _ => renewal
                .iter()
                .cloned()
                .chain(restarts)
                .fold(fault, |fault, command| fault.with_command(THIS_MASTER, command))
                .advise(advice + "Then run `quorate doctor` on the next master."),
        })
    }

    fn lock(&self) -> Option<Diagnosis> {
        let cluster_state = self.observed.cluster_state.as_ref().ok()?;
        let advice = lock::advice(cluster_state)?;
        let fault = Diagnosis::new(
            "abandoned-lock",
            "the lock will not be released automatically".into(),
            [lock::describe(cluster_state, self.observed.at)],
        );
        Some(match &cluster_state.lock {
            Lock::Held(holder) => {
                fault.with_command(&holder.who.node, "quorate recover".into()).advise(advice)
            }
            _ => fault.advise(advice),
        })
    }
}
