//! A run whose journal cannot be trusted, with what is still known of it.

use std::fmt;
use std::path::{Path, PathBuf};

use super::end_marker::EndMarker;
use crate::change::{ChangeSet, Edit};
use crate::host::Error;
use crate::plan::Plan;
use crate::plan::desired::DesiredChange;
use crate::plan::drift::{Drift, DriftStatus};
use crate::plan::footprint::Footprint;
use crate::ports::Fs;
use crate::protocol::run::event::Start;
use crate::protocol::run::goal::Goal;
use crate::protocol::run::state::Outcome;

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
pub struct DamagedRun {
    pub id: String,
    pub directory: PathBuf,
    pub damage: Damage,
    pub start: Option<Start>,
    pub outcome: Option<Outcome>,
    /// `false` while nothing shows that the run has ended.
    pub ended: bool,
}

impl DamagedRun {
    pub fn write_end_marker(&self, fs: &dyn Fs) -> Result<(), Error> {
        EndMarker::write(fs, &self.directory, self.start.as_ref(), self.outcome, None)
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

    /// Whether the plan of `set` would return a setting or file that this run set to an older
    /// change's value. That change looks like the latest only because this run cannot be read.
    /// `resolve_links` resolves symlinks.
    pub fn is_undone_by(
        &self,
        set: &ChangeSet,
        plan: &Plan,
        all: &[DesiredChange],
        resolve_links: impl Fn(&Path) -> PathBuf,
    ) -> bool {
        // What a rollout did is in the cluster's record.
        if !self.may_have_changed()
            || self.start.as_ref().is_some_and(|it| it.rollout_position.is_some())
        {
            return false;
        }
        let own = self.goal().and_then(Goal::set);
        let goes_back = |names: &dyn Fn(&Edit) -> bool, decides: &dyn Fn(&Footprint) -> bool| {
            let is_in = |set: &ChangeSet| set.changes.iter().flat_map(|it| &it.edits).any(names);
            let mut staying = all.iter().filter(|it| !set.drops(it.name(), it.pass));
            let last = staying.rfind(|it| decides(&it.footprint));
            // With no first line, the run may have decided anything, at any time.
            let is_older = |it: &DesiredChange| {
                self.start.as_ref().is_none_or(|start| it.provenance.since < start.at)
            };
            own.is_none_or(is_in) && !is_in(set) && last.is_some_and(is_older)
        };
        plan.expects.iter().filter(|it| it.before != it.after).any(|moved| {
            let names = |edit: &Edit| {
                edit.component == moved.component
                    && edit.named_settings().iter().any(|it| it.overlaps(&moved.setting))
            };
            goes_back(&names, &|footprint| footprint.has(moved.component, &moved.setting))
        }) || plan.side_files.iter().any(|file| {
            let names =
                |edit: &Edit| edit.files.keys().any(|path| resolve_links(path) == file.path);
            goes_back(&names, &|footprint| footprint.file(&file.path).is_some())
        })
    }

    /// Marks the drift status of this run's changes as unknown, since what it left in force is
    /// unknown.
    pub fn mark_drift_unknown(&self, verdicts: &mut Vec<Drift>) {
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
                "The run had ended. Restore {folder} from a backup, or abandon the run with \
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

impl fmt::Display for DamagedRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let title = self.goal().map(|goal| format!(" ({})", goal.title())).unwrap_or_default();
        write!(f, "the journal of run {}{title} is damaged: {}", self.id, self.damage)
    }
}

impl From<&DamagedRun> for Error {
    fn from(damaged: &DamagedRun) -> Self {
        Self::Unrecognised(format!("{damaged}\n{}", damaged.advice()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::journal::store::tests::History;
    use crate::plan::tests::{Host, KCM, named, pod};

    /// Whether reverting the change `later` would undo a damaged run that came just before it.
    fn is_undone(earlier: &str, damaged: &str, later: &str) -> bool {
        let run = History::new().applied(Goal::Apply(named("damaged", damaged).into()));
        let mut host = Host::new(&pod(KCM, "--v=0"));
        host.declare("earlier", earlier);
        host.declare("later", later);
        let (all, revert) = (host.state.changes.clone(), ChangeSet::reverting("later", 0));
        let plan = host.run(revert.clone()).unwrap();
        DamagedRun::truncated(run).is_undone_by(&revert, &plan, &all, Path::to_path_buf)
    }

    #[test]
    fn a_revert_undoes_a_damaged_run_only_where_it_goes_back_to_an_older_change() {
        let [a, b, c] = [1, 2, 3].map(|value| format!("flags: {{set: {{v: {value}}}}}"));
        let other = "flags: {set: {other: 1}}";
        assert!(is_undone(&a, &b, &c));
        assert!(
            !is_undone(other, &b, &c) && !is_undone(&a, other, &c) && !is_undone(&a, &b, other)
        );
        let [a, b, c] = [1, 2, 3].map(|it| format!("files: [{{path: /etc/f, content: v{it}}}]"));
        assert!(is_undone(&a, &b, &c) && !is_undone(other, &b, &c));
    }
}
