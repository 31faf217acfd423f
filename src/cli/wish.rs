//! What the operator asked for, and the goal that it is on this master.

use super::failure::{Exit, Failure};
use crate::change::Change;
use crate::run::event::Goal;
use crate::run::master::Master;
use crate::run::state::{Outcome, Phase};
use crate::yaml;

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
            Self::Apply(change) => return Ok(Goal::Apply(change.clone())),
            Self::Revert(name) => name,
        };
        let mut runs = master.store.runs()?;
        // A run that a corrective change took over may have left its edit in place.
        runs.retain(|run| {
            matches!(run.start.goal, Goal::Apply(_))
                && matches!(run.state.phase, Phase::Ended(Outcome::Applied | Outcome::Superseded))
        });
        let named = || {
            runs.iter()
                .rev()
                .filter(|run| [&run.start.run, &run.start.goal.change().name].contains(&name))
        };
        // A later run that only restarted has no old bytes to go back to.
        let edited = named().find(|run| {
            run.state.planned.as_ref().is_some_and(|plan| plan.paths().next().is_some())
        });
        match (edited, named().next()) {
            (Some(run), _) => Ok(Goal::Revert {
                run: run.start.run.clone(),
                change: run.start.goal.change().clone(),
            }),
            (None, Some(_)) => Err(Failure::new(
                Exit::Refused,
                format!("{name} changed no file here, so there is no backup to go back to"),
            )),
            (None, None) => {
                let near = yaml::nearest(
                    name,
                    runs.iter().map(|run| run.start.goal.change().name.as_str()),
                );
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
