//! What the operator asked for, and the goal that it is on this master.

use super::failure::{Exit, Failure};
use crate::change::Change;
use crate::run::applied;
use crate::run::goal::Goal;
use crate::run::journal::Run;
use crate::run::master::Master;
use crate::spelling;

pub enum Wish {
    Apply(Change),
    Revert(String),
}

impl Wish {
    pub fn is(&self, goal: &Goal) -> bool {
        match (self, goal) {
            (Self::Apply(wished), Goal::Apply(change)) => wished.digest() == change.digest(),
            (Self::Revert(name), Goal::Revert { run, change }) => {
                name == run || *name == change.name
            }
            _ => false,
        }
    }

    pub fn goal(&self, master: &Master) -> Result<Goal, Failure> {
        let name = match self {
            Self::Apply(change) if change.has_passes() => {
                let why = format!(
                    "{} has passes, each of which must reach every master before the next",
                    change.name
                );
                return Err(Failure::new(
                    Exit::Usage,
                    format!("{why}\nUse `quorate rollout`, with --dry-run for the plan."),
                ));
            }
            Self::Apply(change) => return Ok(Goal::Apply(change.clone())),
            Self::Revert(name) => name,
        };
        let refuse = |error: crate::host::Error| Failure::new(Exit::Refused, error.to_string());
        master.store.require_intact(name).map_err(refuse)?;
        let runs = master.store.changes()?;
        let named =
            || applied::applying(&runs).filter(|run| run.start.run == *name || run.name() == name);
        if named().any(|run| run.name() == name && run.pass() > 0) {
            let why = format!("{name} has passes, which one master cannot undo by itself");
            return Err(Failure::new(
                Exit::Refused,
                format!("{why}\nUse `quorate rollout revert {name}`."),
            ));
        }
        match (named().find_map(Run::reverse), named().next()) {
            (Some(goal), _) => Ok(goal),
            (None, Some(_)) => Err(Failure::new(
                Exit::Refused,
                format!("{name} changed no file here, so there is no backup to go back to"),
            )),
            (None, None) => {
                if let Some(run) = master.store.damaged()?.iter().find(|run| run.id == *name) {
                    return Err(refuse(run.into()));
                }
                let near = spelling::nearest(name, applied::applying(&runs).map(Run::name));
                let hint = near.map_or("See `quorate history`.".into(), |near| {
                    format!("Did you mean `{near}`?")
                });
                Err(Failure::new(
                    Exit::Usage,
                    format!("`{name}` has not been applied on this master\n{hint}"),
                ))
            }
        }
    }
}
