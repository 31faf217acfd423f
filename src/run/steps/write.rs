//! Bringing the files to one side of the run, without overwriting anybody's later edit.

use std::collections::BTreeMap;

use super::verify::unmet;
use super::{Live, planned};
use crate::change::{Flags, Setting};
use crate::host::{files, logs};
use crate::manifest::Pod;
use crate::plan::{FileEdit, rewrite};
use crate::run::event::{Cause, Direction, Event, Fault, Planned, Step};
use crate::run::journal::Run;

impl Live<'_> {
    pub(super) async fn write(&mut self, run: &mut Run) -> Result<(), Fault> {
        let (planned, direction, edits) = (planned(run)?, run.state.direction, run.files()?);
        let write_restarts = self.profile().restart.is_none();
        // With no file to write, the first pass may still get the kubelet to replace the pod.
        let first = direction == Direction::Forward && !run.state.disrupted;
        let disrupts = write_restarts && (first || !self.due(run, &planned, &edits)?.is_empty());
        if disrupts {
            self.clear_to_disrupt(run, Step::Write).await?;
        }

        let node = self.master.node().await;
        let replacing = !self.due(run, &planned, &edits)?.is_empty()
            || unmet(self.profile(), &planned, direction, &node.live).is_some();
        let mut outgoing = BTreeMap::new();
        for &component in &planned.restarts {
            if let Some((pod, container)) = node.live.find(component)
                && (replacing || node.sight(component).await.stale)
            {
                outgoing
                    .extend(logs::attempts(pod, container).pop().map(|last| (component, last.pod)));
            }
        }
        run.record(Event::Writing { outgoing })?;
        if disrupts {
            run.record(Event::Disrupting)?;
        }
        // Compared once more, with nothing slow between the look and the write.
        for edit in self.due(run, &planned, &edits)? {
            files::replace(&edit.path, direction.pick(&edit.before, &edit.after))?;
        }
        Ok(())
    }

    /// The files that still have to be written.
    fn due<'e>(
        &self,
        run: &Run,
        planned: &Planned,
        edits: &'e [FileEdit],
    ) -> Result<Vec<&'e FileEdit>, Fault> {
        let direction = run.state.direction;
        let mut due = Vec::new();
        for (index, edit) in edits.iter().enumerate() {
            let (target, origin) =
                direction.pick((&edit.before, &edit.after), (&edit.after, &edit.before));
            let current = files::read(&edit.path)?;
            let is = |known: &str| rewrite::same(known, &current, self.profile().rewrites());
            if is(origin) && !is(target) {
                due.push(edit);
            } else if !is(target) && !reads_as(&current, target, planned) {
                let path = edit.path.display();
                return Err(Fault::new(
                    Cause::Refused,
                    match direction {
                        Direction::Forward => {
                            format!("someone else edited {path} after this run planned its change")
                        }
                        Direction::Undo => format!(
                            "someone else edited {path} during this run, and quorate does not overwrite that\n\
                             Take the change out of it by hand. The old version is {}.",
                            run.copy(index, &edit.path, "before").display()
                        ),
                    },
                ));
            }
        }
        Ok(due)
    }
}

/// Whether somebody's version of a file already has this run's settings as `target` has them.
fn reads_as(current: &str, target: &str, planned: &Planned) -> bool {
    let (Ok(current), Ok(target)) = (Pod::parse(current), Pod::parse(target)) else { return false };
    let read = |pod: &Pod, component, setting: &Setting| {
        Some(Flags::parse(&pod.container(component)?.arguments()?).read(setting))
    };
    planned
        .expects
        .iter()
        .all(|e| read(&current, e.component, &e.setting) == read(&target, e.component, &e.setting))
}
