//! Turns the operator's request to apply or revert into a `Goal` for this master.

use super::failure::Failure;
use super::output::Exit;
use crate::change::ChangeSet;
use crate::journal::applied;
use crate::journal::run::Run;
use crate::observe::master::Master;
use crate::plan::desired::DesiredChange;
use crate::protocol::run::goal::Goal;
use crate::spelling;

pub enum RunRequest {
    Apply {
        set: ChangeSet,
        prune: bool,
    },
    /// A change's name, or a run ID.
    Revert(String),
}

impl RunRequest {
    pub fn matches_goal(&self, goal: &Goal) -> bool {
        match (self, goal) {
            (Self::Apply { set, prune: false }, Goal::Apply(own)) => set.digest() == own.digest(),
            (Self::Revert(name), _) => {
                goal.is_revert()
                    && (goal.name() == name
                        || matches!(goal, Goal::Revert { run, .. } if run == name))
            }
            _ => false,
        }
    }

    pub async fn goal(&self, master: &Master) -> Result<Goal, Failure> {
        let desired = async || match self {
            Self::Apply { prune: true, .. } => master.desired(Some(&master.record().await?)),
            _ => master.desired(master.record_if_reachable().await.ok().as_ref()),
        };
        match self {
            Self::Apply { set, prune: false } if set.with_passes().is_none() => {
                Ok(Goal::Apply(set.clone()))
            }
            Self::Apply { set, prune } => {
                let set = resolve_set(set, *prune, &desired().await?.changes)?;
                let Some(change) = set.with_passes() else { return Ok(Goal::Apply(set)) };
                let why = format!(
                    "{} has passes, each of which must reach every master before the next",
                    change.name
                );
                Err(Failure::new(
                    Exit::Usage,
                    format!("{why}\nUse `quorate rollout`, with --dry-run for the plan."),
                ))
            }
            Self::Revert(name) => revert(master, name, &desired().await?.changes),
        }
    }
}

/// Compares the set with the changes in effect. With `prune`, adds reverts for the changes that the
/// set no longer has. A multi-pass change in a set that has already been fully rolled out is only
/// synced to its final state, so its passes are not repeated.
pub fn resolve_set(
    given: &ChangeSet,
    prune: bool,
    in_force: &[DesiredChange],
) -> Result<ChangeSet, Failure> {
    let mut set = given.clone();
    let is_settled = |change: &mut crate::change::Change| {
        (given.is_named || given.changes.len() > 1)
            && change.has_passes()
            && in_force.iter().rfind(|it| it.name() == change.name).is_some_and(|it| {
                it.given == *change && it.provenance.is_shared && it.provenance.is_complete
            })
    };
    set.syncs.extend(set.changes.extract_if(.., is_settled).map(|change| change.name));
    if let [first, second, ..] = Vec::from_iter(set.changes.iter().filter(|it| it.has_passes()))[..]
    {
        let message = format!(
            "{} and {} both have passes; roll one of them out by itself first",
            first.name, second.name
        );
        return Err(Failure::new(Exit::Usage, message));
    }
    let is_gone = |it: &&DesiredChange| {
        prune
            && it.provenance.set.as_ref() == Some(&given.name)
            && !given.names().any(|name| name == it.name())
    };
    for name in in_force.iter().filter(is_gone).map(DesiredChange::name) {
        if in_force.iter().any(|it| it.name() == name && it.given.has_passes()) {
            let advice = format!(
                "Put its file back. If none of its passes is irreversible, `quorate rollout revert \
                 {name}` undoes it."
            );
            return Err(Failure::new(
                Exit::Refused,
                format!("{name} has passes, which --prune does not undo\n{advice}"),
            ));
        }
        set.reverts.insert(name.into());
    }
    Ok(set)
}

fn revert(master: &Master, name: &str, in_force: &[DesiredChange]) -> Result<Goal, Failure> {
    let refuse = |message: String| Err(Failure::new(Exit::Refused, message));
    master.store.require_intact(name).or_else(|error| refuse(error.to_string()).map(drop))?;
    let runs = master.store.changes()?;
    if let Some(run) = applied::applying_runs(&runs).find(|run| run.start.run == name) {
        // If the run is the whole change, revert by name, which keeps what other changes need.
        let mut named = in_force.iter().filter(|it| it.name() == run.name()).peekable();
        let is_all = named.peek().is_some() && named.all(|it| it.provenance.id == name);
        return match (is_all, run.reverse_goal()) {
            (true, _)
                if run
                    .start
                    .goal
                    .set()
                    .is_some_and(|set| set.names().count() == 1 && !set.is_declarative) =>
            {
                Ok(Goal::Apply(ChangeSet::reverting(run.name(), 0)))
            }
            (_, Some(goal)) => Ok(goal),
            (_, None) => {
                refuse(format!("{name} changed no file here, so there is no backup to go back to"))
            }
        };
    }
    let named = || in_force.iter().filter(|desired| desired.name() == name);
    let earlier = applied::effective_runs(&runs).into_iter().chain(applied::applying_runs(&runs));
    let earlier: Vec<&Run> = earlier.collect();
    if named().any(|desired| {
        desired.pass > 0 && (desired.given.has_passes() || !desired.provenance.is_shared)
    }) {
        return refuse(format!(
            "{name} has passes, which one master cannot undo by itself\nUse `quorate rollout revert {name}`."
        ));
    } else if named().next().is_some() || earlier.iter().any(|run| run.start.goal.concerns(name)) {
        return Ok(applied::revert_goal(&runs, name, 0, named().next().is_some()));
    } else if let Some(run) = master.store.damaged()?.iter().find(|run| run.id == name) {
        return refuse(crate::host::Error::from(run).to_string());
    }
    Err(unknown_change(name, "has not been applied on this master", in_force))
}

/// Picks a name for a generated change. Reusing a name would replace the change that has it.
pub fn unused_name(stem: &str, in_force: &[DesiredChange]) -> String {
    let mut names = std::iter::once(stem.to_owned()).chain((2..).map(|n| format!("{stem}-{n}")));
    names.find(|name| in_force.iter().all(|it| it.name() != name)).unwrap_or_default()
}

pub fn unknown_change(name: &str, what: &str, in_force: &[DesiredChange]) -> Failure {
    let near = spelling::nearest(name, in_force.iter().map(DesiredChange::name));
    let hint =
        near.map_or("See `quorate changes`.".into(), |near| format!("Did you mean `{near}`?"));
    Failure::new(Exit::Usage, format!("`{name}` {what}\n{hint}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::Change;
    use crate::change::tests::recipe;
    use crate::plan::desired::Provenance;

    fn rolled_out(change: &Change) -> DesiredChange {
        let provenance = Provenance { is_shared: true, is_complete: true, ..Default::default() };
        DesiredChange::new(change, 0, Default::default(), provenance)
    }

    #[test]
    fn a_multi_pass_change_is_repeated_unless_it_is_the_latest_change_with_its_name() {
        let first = recipe("encryption-at-rest");
        let second = crate::journal::store::tests::change_with(&first.name, "a: 1");
        let set = ChangeSet { is_named: true, ..first.clone().into() };
        let is_settled =
            |in_force: &[_]| resolve_set(&set, false, in_force).is_ok_and(|it| it.only_syncs());
        assert!(is_settled(&[rolled_out(&first)]));
        assert!(!is_settled(&[rolled_out(&first), rolled_out(&second)]));
    }

    #[test]
    fn a_generated_change_gets_a_name_that_is_not_in_use() {
        let in_force = [rolled_out(&recipe("audit-logging"))];
        assert_eq!(
            ["a", "audit-logging"].map(|it| unused_name(it, &in_force)),
            ["a", "audit-logging-2"]
        );
    }
}
