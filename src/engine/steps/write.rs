//! Writing the new files, or restoring the old ones, without overwriting anyone's later edit.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::encryption::one_way_key_change;
use super::force_restart::outgoing_pods;
use super::replace_pod::edited_components;
use super::{Executor, planned};
use crate::change::Component;
use crate::host::{files, logs, side};
use crate::journal::run::Run;
use crate::manifest::Pod;
use crate::observe::local::Node;
use crate::plan::{Access, FileEdit, FileEntry, PermissionEdit, SideEdit, rewrite};
use crate::ports::Fs;
use crate::profile::Profile;
use crate::protocol::run::event::{Direction, Event, Fault, Planned, Step};
use crate::protocol::run::state::{CommandPhase, Phase};
use crate::targets::unmet_setting;

/// What still has to be written.
#[derive(Default)]
struct PendingWrites {
    manifests: Vec<FileEdit>,
    side: Vec<SideEdit>,
    permissions: Vec<PermissionEdit>,
}

impl Executor<'_> {
    pub async fn write(&mut self, run: &mut Run) -> Result<(), Fault> {
        let (planned, direction) = (planned(run)?, run.state.direction);
        // A file whose write was cut short is still old, so a rollback does not write it again.
        planned.paths().for_each(|path| files::remove_temp_file(self.master.env.fs, path));
        let write_restarts = self.restart_command(run).is_none();
        // Even with no file to write, the first attempt may get the kubelet to replace the pod.
        let first =
            direction == Direction::Forward && (!run.state.disrupted || run.state.stage > 0);
        let PendingWrites { manifests: edits, side, .. } =
            pending_writes(self.profile(), run, &planned)?;
        let disrupts = write_restarts && (first || !edits.is_empty());
        let leases = self.leases_to_release(run, &edits).await;
        // A later stage's restart of the apiserver counts too.
        let apiserver = (run.state.planned.as_ref()).and_then(|whole| {
            self.gap_rule(run).apiserver_to_stop_first(self.master.env, &edits, &whole.restarts)
        });
        if write_restarts
            && (apiserver.is_some() || edited_components(&edits).contains(&Component::Apiserver))
        {
            self.arm_apiserver_killer().await;
        }
        // Decided now, because a master whose apiserver has been stopped looks broken.
        let is_strict = apiserver.is_some() && self.needs_etcd(run).await;
        if disrupts {
            self.await_safe_to_disrupt(run, Step::Write).await?;
        }
        match direction {
            Direction::Forward => self.save_etcd_revision(run).await?,
            Direction::Undo if edits.is_empty() && side.is_empty() => {}
            Direction::Undo => self.require_old_keys_suffice(run).await?,
        }

        let mut node = self.master.node().await;
        let rewritten = BTreeSet::from_iter(edited_components(
            &pending_writes(self.profile(), run, &planned)?.manifests,
        ));
        let retired = outgoing_pods(run, &planned, &node, &rewritten);
        node.retired = retired.clone();
        let outgoing = self.outgoing_logs(run, &planned, &node, &rewritten).await;
        run.record(Event::Writing { outgoing })?;
        if write_restarts && !retired.pods.is_empty() {
            run.record(Event::ReplacingInstances(retired))?;
        }
        if disrupts {
            run.record(Event::Disrupting)?;
        }
        // Compare once more, with nothing slow between the comparison and the write.
        let mut left = pending_writes(self.profile(), run, &planned)?;
        if let Some(gap) = self.gap_rule(run).gap_for(self.master.env.fs, &left.manifests) {
            // The apiserver's manifest is put back when this block ends, even on an error.
            let _aside = match &apiserver {
                Some(manifest) => Some(self.stop_apiserver(run, &node, manifest, is_strict).await?),
                None => None,
            };
            left = pending_writes(self.profile(), run, &planned)?;
            left.put_side_files(self.master.env.fs, direction)?;
            self.write_with_gap(gap, &node, &left.manifests, &leases).await?;
            left = pending_writes(self.profile(), run, &planned)?;
        }
        left.write(self.master.env.fs, direction)
    }

    /// The log directory of each pod that is about to be replaced.
    async fn outgoing_logs(
        &self,
        run: &Run,
        planned: &Planned,
        node: &Node,
        rewritten: &BTreeSet<Component>,
    ) -> BTreeMap<Component, String> {
        let unrendered = self.profile().restart.is_some()
            && unmet_setting(self.profile(), planned, run.state.direction, &node.live_manifests)
                .is_some();
        let mut outgoing = BTreeMap::new();
        for &component in &planned.restarts {
            let replacing = unrendered || rewritten.contains(&component);
            if let Some((pod, container)) = node.live_manifests.find(component)
                && (replacing || node.component_status(component).await.has_only_old_process)
            {
                // A rollback returns to the pod that the run found, so that pod is not outgoing.
                let found =
                    planned.original_processes.get(&component).and_then(|found| found.pod.as_ref());
                let returns = |log: &String| {
                    run.state.direction == Direction::Undo
                        && found.is_some_and(|uid| log.ends_with(uid))
                };
                let last = logs::attempts(self.master.env, pod, container)
                    .await
                    .pop()
                    .map(|last| last.pod);
                outgoing.extend(last.filter(|log| !returns(log)).map(|log| (component, log)));
            }
        }
        outgoing
    }
}

/// At boot, before anything reads them, writes the version of an interrupted run's files that
/// recovery will need. The journal already has the intent, so nothing is added to it.
pub fn reconcile_files_at_boot(profile: &Profile, mut run: Run) -> Result<(), Fault> {
    // A command that was cut short may have left a key without its certificate.
    if run.state.command_phase == CommandPhase::Begun {
        return PendingWrites { side: run.load_edits()?.side_files, ..PendingWrites::default() }
            .write(run.env.fs, Direction::Undo);
    }
    let mut last_step =
        run.records.iter().rev().take_while(|record| !matches!(record.event, Event::Began { .. }));
    let was_writing = last_step.any(|record| matches!(record.event, Event::Writing { .. }));
    run.state.direction = run.state.default_recovery_direction();
    let under_way = matches!(run.state.phase, Phase::At(step) if step < Step::Hold);
    // Only etcd can tell whether an encryption key may go, so that is left to the recovery.
    let may_write = match run.state.direction {
        Direction::Forward => was_writing,
        Direction::Undo => !run.state.disrupted || one_way_key_change(profile, &run)?.is_none(),
    };
    if under_way && run.state.touched && may_write {
        pending_writes(profile, &run, &planned(&run)?)?.write(run.env.fs, run.state.direction)?;
    }
    Ok(())
}

impl PendingWrites {
    fn put_side_files(&self, fs: &dyn Fs, direction: Direction) -> Result<(), Fault> {
        for edit in &self.side {
            if let Some(entry) = direction.pick(&edit.before, &edit.after) {
                side::write_entry(fs, &edit.path, entry)?;
            }
        }
        Ok(())
    }

    /// The order ensures that each file that a manifest refers to exists at every moment.
    fn write(&self, fs: &dyn Fs, direction: Direction) -> Result<(), Fault> {
        self.put_side_files(fs, direction)?;
        for edit in &self.manifests {
            files::replace(fs, &edit.path, direction.pick(&edit.before, &edit.after))?;
        }
        for edit in &self.permissions {
            side::set_access(fs, &edit.path, direction.pick(edit.before, edit.after))?;
        }
        let mut removed =
            self.side.iter().rev().filter(|e| direction.pick(&e.before, &e.after).is_none());
        Ok(removed.try_for_each(|edit| side::remove(fs, &edit.path))?)
    }
}

fn pending_writes(profile: &Profile, run: &Run, planned: &Planned) -> Result<PendingWrites, Fault> {
    let direction = run.state.direction;
    let mut due = PendingWrites::default();
    for (index, edit) in run.files()?.into_iter().enumerate() {
        if !planned.files.iter().any(|file| file.path == edit.path) {
            continue;
        }
        let (target, origin) =
            direction.pick((&edit.before, &edit.after), (&edit.after, &edit.before));
        let current = files::read(run.env.fs, &edit.path)?;
        let is = |known: &str| rewrite::same(known, &current, profile.rewrites());
        if is(origin) && !is(target) {
            due.manifests.push(edit);
        } else if !is(target) && !has_same_settings(&current, target, planned) {
            return Err(foreign_edit(run, &edit.path, Some(index)));
        }
    }
    for (index, edit) in run.side_files()? {
        if !planned.side_files.iter().any(|file| file.path == edit.path) {
            continue;
        }
        let (target, origin) =
            direction.pick((&edit.before, &edit.after), (&edit.after, &edit.before));
        let current = side::read_entry(run.env.fs, &edit.path)?;
        // Only content is compared, since nothing else can be lost. A directory is created in
        // several steps, and the kubelet creates some itself.
        let content = |entry: &Option<FileEntry>| entry.as_ref().and_then(|e| e.content.clone());
        if ![target, origin].map(content).contains(&content(&current)) {
            let copy = content(&edit.before).map(|_| index);
            return Err(foreign_edit(run, &edit.path, copy));
        }
        due.side.extend((current != *target).then_some(edit.clone()));
    }
    for edit in &planned.permissions {
        let current = side::read_entry(run.env.fs, &edit.path)?.as_ref().map(Access::of);
        let is_due = current.is_some_and(|it| it != direction.pick(edit.before, edit.after));
        due.permissions.extend(is_due.then(|| edit.clone()));
    }
    Ok(due)
}

fn foreign_edit(run: &Run, path: &Path, copy: Option<usize>) -> Fault {
    let old = match copy {
        Some(index) => {
            format!("The old version is {}.", run.backup_path(index, path, "before").display())
        }
        None => "It was not there before.".into(),
    };
    let path = path.display();
    let message = match run.state.direction {
        Direction::Forward => {
            format!("someone else edited {path} after this run planned its change")
        }
        Direction::Undo => format!(
            "someone else edited {path} during this run, and quorate does not overwrite that\n\
             Take the change out of it by hand. {old}"
        ),
    };
    Fault::refusal(message)
}

/// Whether somebody's version of a file already has this run's settings as `target` has them.
fn has_same_settings(current: &str, target: &str, planned: &Planned) -> bool {
    let (Ok(current), Ok(target)) = (Pod::parse(current), Pod::parse(target)) else { return false };
    planned.expects.iter().filter(|e| e.setting.is_in_pod()).all(|e| {
        let read = |pod: &Pod| {
            let readable = pod.container(e.component).map(|c| c.arguments().is_some());
            (readable, pod.read(e.component, &e.setting))
        };
        read(&current) == read(&target)
    })
}
