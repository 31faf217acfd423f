//! The agent's latest observations. Its tasks, its status line and its metrics all read them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::journal::run::Run;
use crate::journal::store::Scan;
use crate::operations::jobs::status;
use crate::plan::drift::{Drift, DriftStatus};
use crate::protocol::drift_report::MasterReport;
use crate::protocol::records::ClusterState;
use crate::protocol::run::state::Phase;

#[derive(Default)]
pub struct AgentStatus {
    /// Why the configuration cannot be read.
    pub config_error: Option<String>,
    /// Why recovery cannot work, such as a damaged journal.
    pub recovery_error: Option<String>,
    /// `None` while etcd does not answer.
    pub cluster_state: Option<ClusterState>,
    pub drift: Vec<Drift>,
    /// The drift report that is published for the other masters.
    pub drift_report: Option<MasterReport>,
    /// How many runs have ended, by outcome.
    pub runs: BTreeMap<String, u64>,
    /// The run that needs a person.
    pub stuck_run: Option<String>,
    /// When this master took its newest proven backup of etcd.
    pub last_backup: Option<jiff::Timestamp>,
    pub jobs: Vec<status::JobStatus>,
    /// Job files and job state files that cannot be used, each with the reason.
    pub invalid_jobs: Vec<(PathBuf, String)>,
}

/// The part of a run's journal that the agent keeps in memory.
pub struct RunSummary {
    pub id: String,
    pub phase: Phase,
    is_stuck: bool,
}

impl RunSummary {
    pub fn of(run: Run) -> Self {
        Self { phase: run.state.phase, is_stuck: run.state.is_stuck(), id: run.start.run }
    }
}

impl AgentStatus {
    pub fn count_runs(&mut self, scan: &Scan<RunSummary>) {
        self.runs.clone_from(&scan.pruned.outcomes);
        let ended =
            |run: &RunSummary| if let Phase::Ended(how) = run.phase { Some(how) } else { None };
        let damaged = scan.damaged.iter().filter_map(|run| run.outcome);
        for outcome in scan.runs.iter().filter_map(ended).chain(damaged) {
            *self.runs.entry(crate::word(outcome)).or_default() += 1;
        }
        let stuck = scan.runs.iter().filter(|run| run.is_stuck).map(|run| &run.id);
        let unknown = scan.damaged.iter().filter(|run| !run.ended).map(|run| &run.id);
        self.stuck_run = stuck.chain(unknown).next_back().cloned();
    }

    pub fn error(&self) -> Option<&String> {
        self.config_error.as_ref().or(self.recovery_error.as_ref())
    }

    /// The line that `systemctl status` shows, with the most important part first.
    pub fn status_line(&self, step: Option<String>) -> String {
        let rollout =
            self.cluster_state.as_ref().and_then(|cluster_state| cluster_state.rollouts.active());
        let drifted = self.drift.iter().filter(|drift| drift.state == DriftStatus::Drifted);
        let parts = [
            self.error().cloned(),
            self.stuck_run.as_ref().map(|run| format!("run {run} needs a person")),
            step,
            rollout.map(|rollout| format!("rollout of {}: {}", rollout.title(), rollout.state())),
            self.cluster_state.is_none().then(|| "waiting for etcd".into()),
        ];
        let parts = parts
            .into_iter()
            .flatten()
            .chain(drifted.map(|drift| format!("{} has drifted", drift.change)))
            .chain(
                self.jobs
                    .iter()
                    .filter(|job| ["running", "suspended"].contains(&job.state))
                    .map(|job| format!("the job {} is {}", job.name, job.state)),
            )
            .chain(
                self.invalid_jobs
                    .iter()
                    .map(|(path, _)| format!("{} is not valid", path.display())),
            );
        let line = parts.collect::<Vec<_>>().join("; ").replace('\n', " ");
        if line.is_empty() { "idle".into() } else { line }
    }
}
