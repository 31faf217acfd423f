//! A run whose journal cannot be trusted, with what is still known of it.

use std::fmt;
use std::path::PathBuf;

use super::end::EndNote;
use super::event::Start;
use super::goal::Goal;
use super::journal::Run;
use super::state::{Outcome, Phase};
use super::store::Store;
use crate::health::{Check, Verdict};
use crate::host::Error;
use crate::plan::drift::{Drift, DriftStatus};

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Damage {
    #[error("it has format {0}, from a newer quorate")]
    Newer(u64),
    #[error("line {0} is damaged or from a newer quorate")]
    Line(usize),
    #[error("it was cut short or altered after the run had ended")]
    Altered,
    #[error("{0}")]
    Unreadable(String),
}

#[derive(Debug, Clone)]
pub struct Damaged {
    pub id: String,
    pub directory: PathBuf,
    pub damage: Damage,
    pub start: Option<Start>,
    pub outcome: Option<Outcome>,
    /// `false` while nothing shows that it has.
    pub ended: bool,
}

impl Damaged {
    /// For a journal that reads as open, although its run is known to have ended.
    pub fn truncated(run: Run) -> Self {
        Self {
            id: run.start.run.clone(),
            directory: run.directory,
            damage: Damage::Altered,
            start: Some(run.start),
            outcome: None,
            ended: true,
        }
    }

    pub fn note_end(&self) -> Result<(), Error> {
        EndNote::write(&self.directory, self.start.as_ref(), self.outcome, None)
    }

    /// The run with none of its records.
    pub(super) fn outline(&self) -> Option<Run> {
        let mut run = Run::empty(self.directory.clone(), self.start.clone()?);
        if self.ended {
            run.state.phase = Phase::Ended(self.outcome.unwrap_or(Outcome::Error));
        }
        Some(run)
    }

    pub fn goal(&self) -> Option<&Goal> {
        self.start.as_ref().map(|start| &start.goal)
    }

    pub fn sequence(&self) -> Option<u64> {
        self.start.as_ref().map(|start| start.sequence)
    }

    pub fn lineage(&self) -> Vec<String> {
        let inherited = self.start.iter().flat_map(|start| start.inherits.clone());
        [self.id.clone()].into_iter().chain(inherited).collect()
    }

    /// Whether it may have left a change applied or reverted.
    pub fn may_have_changed(&self) -> bool {
        self.goal().is_none_or(|goal| goal.set().is_some())
            && matches!(self.outcome, None | Some(Outcome::Applied | Outcome::Superseded))
    }

    /// Nobody knows what a damaged run left in force.
    pub(super) fn add_doubt(&self, verdicts: &mut Vec<Drift>) {
        let names = match self.goal() {
            Some(goal) => goal.set().iter().flat_map(|set| set.names()).collect(),
            None => vec![&self.id],
        };
        for name in names {
            match verdicts.iter_mut().find(|verdict| verdict.change == *name) {
                Some(verdict) => verdict.note(DriftStatus::Unknown, self.to_string()),
                None => verdicts.push(Drift::new(name, DriftStatus::Unknown, self.to_string())),
            }
        }
    }

    pub fn advice(&self) -> String {
        let folder = self.directory.display();
        if self.ended {
            format!(
                "The run had ended. Restore {folder} from a backup, or give the run up with \
                 `quorate recover --abandon`."
            )
        } else {
            format!(
                "The run may not have ended, so no other can begin here. Both versions of each \
                 file are in {folder}.\nPut the one that you want in place, and once the master \
                 is healthy, run `quorate recover --abandon`."
            )
        }
    }
}

/// For `health`. `None` if every journal can be read.
pub fn check(store: &Store) -> Option<Check> {
    let damaged = store.damaged().ok()?;
    let worst = damaged.iter().min_by_key(|run| run.ended)?;
    let verdict = if worst.ended { Verdict::Warn } else { Verdict::Fail };
    let check = Check::new("journals", verdict, "a run's journal is damaged");
    Some(
        check
            .evidence(damaged.iter().map(Damaged::to_string))
            .next(worst.advice().replace('\n', " ")),
    )
}

impl fmt::Display for Damaged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let title = self.goal().map(|goal| format!(" ({})", goal.title())).unwrap_or_default();
        write!(f, "the journal of run {}{title} is damaged: {}", self.id, self.damage)
    }
}

impl From<&Damaged> for Error {
    fn from(damaged: &Damaged) -> Self {
        Self::Unrecognised(format!("{damaged}\n{}", damaged.advice()))
    }
}
