//! What the agent last saw, for `systemctl status` and the metrics.

use std::collections::BTreeMap;

use crate::cluster::records::Board;
use crate::plan::drift::{Drift, Standing};
use crate::run::journal::Run;
use crate::run::state::Phase;

#[derive(Default)]
pub struct Picture {
    /// Why the configuration cannot be read.
    pub misconfigured: Option<String>,
    /// Why recovery cannot work, such as a damaged journal.
    pub damaged: Option<String>,
    /// `None` while etcd does not answer.
    pub board: Option<Board>,
    pub drift: Vec<Drift>,
    /// How many runs have ended, by outcome.
    pub runs: BTreeMap<String, u64>,
    /// The run that needs a person.
    pub stuck: Option<String>,
}

impl Picture {
    pub fn count(&mut self, runs: &[Run]) {
        self.runs.clear();
        for run in runs {
            if let Phase::Ended(outcome) = run.state.phase {
                *self.runs.entry(crate::word(outcome)).or_default() += 1;
            }
        }
        self.stuck = runs.iter().rfind(|run| run.state.is_stuck()).map(|run| run.start.run.clone());
    }

    pub fn trouble(&self) -> Option<&String> {
        self.misconfigured.as_ref().or(self.damaged.as_ref())
    }

    /// One line, with what matters most first.
    pub fn headline(&self, step: Option<String>) -> String {
        let rollout = self.board.as_ref().and_then(|board| board.rollouts.active());
        let drifted = self.drift.iter().filter(|drift| drift.state == Standing::Drifted);
        let parts = [
            self.trouble().cloned(),
            self.stuck.as_ref().map(|run| format!("run {run} needs a person")),
            step,
            rollout.map(|rollout| format!("rollout of {}: {}", rollout.title(), rollout.state())),
            self.board.is_none().then(|| "waiting for etcd".into()),
        ];
        let parts = parts
            .into_iter()
            .flatten()
            .chain(drifted.map(|drift| format!("{} has drifted", drift.change)));
        let line = parts.collect::<Vec<_>>().join("; ").replace('\n', " ");
        if line.is_empty() { "idle".into() } else { line }
    }
}
