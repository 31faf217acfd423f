//! Applying a set of changes, and reverting one run. The executor's own steps do the rest.

use async_trait::async_trait;

use crate::change::{ChangeSet, Component};
use crate::engine::steps::Operation;
use crate::observe::master::Master;
use crate::observe::proposal::{Proposal, refused};
use crate::plan::desired::DesiredChange;
use crate::plan::{self, Disk, Facts, Plan};
use crate::protocol::run::event::Fault;
use crate::targets;

pub struct Apply(pub ChangeSet);

#[async_trait(?Send)]
impl Operation for Apply {
    async fn plan(&self, master: &Master, is_local: bool) -> Result<Proposal, Fault> {
        let facts = targets::facts(master).await?;
        let state = master.desired_for(std::slice::from_ref(&self.0), is_local).await?;
        if let Some(component) = only_elsewhere(&self.0, &state.changes, &facts) {
            let message =
                format!("{component} does not run on this host; use `quorate rollout` on a master");
            return Err(Fault::refusal(message));
        }
        let (set, profile, version) =
            (self.0.clone(), master.profile().clone(), facts.version.clone().ok());
        let planning = move || (plan::update(&set, &state, &profile, &facts), state.changes);
        let (plan, in_force) = master.env.exec.off_thread(planning).await;
        let plan = plan.map_err(|error| refused(&error))?;
        require_no_undo_of_damaged_run(master, &self.0, &plan, &in_force)?;
        Ok(Proposal::new(master, plan, version))
    }
}

/// A component of the set's edits, if the set has nothing for this host.
fn only_elsewhere(set: &ChangeSet, in_force: &[DesiredChange], facts: &Facts) -> Option<Component> {
    let edit = set.changes.first()?.edits.first()?;
    let drops_earlier = !set.reverts.is_empty()
        || in_force
            .iter()
            .any(|it| set.drops(it.name(), it.pass) && !facts.is_all_elsewhere(&it.change));
    (!drops_earlier && set.changes.iter().all(|it| facts.is_all_elsewhere(it)))
        .then_some(edit.component)
}

pub fn require_no_undo_of_damaged_run(
    master: &Master,
    set: &ChangeSet,
    plan: &Plan,
    in_force: &[DesiredChange],
) -> Result<(), Fault> {
    let damaged = master.store.damaged()?;
    let place = |path: &std::path::Path| {
        master.side_file_folders().resolve_allowed(path).unwrap_or_else(|_| path.into())
    };
    let Some(run) = damaged.iter().find(|run| run.is_undone_by(set, plan, in_force, place)) else {
        return Ok(());
    };
    Err(Fault::refusal(format!("this could undo a change, since {run}\n{}", run.advice())))
}

/// The exact reverse of one run, from its backups.
pub struct Revert {
    pub run: String,
}

#[async_trait(?Send)]
impl Operation for Revert {
    async fn plan(&self, master: &Master, _: bool) -> Result<Proposal, Fault> {
        let (facts, done) =
            (targets::facts(master).await?, master.store.run(&self.run)?.load_edits()?);
        let (profile, version) = (master.profile().clone(), facts.version.clone().ok());
        let plan = master.env.exec.off_thread(move || plan::revert(&done, &profile, &facts)).await;
        Ok(Proposal::new(master, plan.map_err(|error| refused(&error))?, version))
    }
}
