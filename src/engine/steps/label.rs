//! How each step is shown while it runs.

use super::Executor;
use crate::journal::run::Run;
use crate::list;
use crate::protocol::run::event::{Direction, Step};

impl Executor<'_> {
    pub(super) fn default_label(&self, step: Step, run: &Run) -> Option<String> {
        let (profile, planned) = (self.profile(), run.state.plan_so_far().unwrap_or_default());
        let has_agents = run.state.agents.is_some() || !self.agents_to_stop(run).is_empty();
        let undoing = run.state.direction == Direction::Undo;
        let restarting = if undoing { planned.restarts.clone() } else { run.state.restarting() };
        let paths = || {
            let stage = planned.stages.get(run.state.stage).filter(|_| !undoing);
            let paths =
                planned.paths().filter(|path| stage.is_none_or(|s| s.paths.contains(*path)));
            let paths = paths.chain(
                planned
                    .permissions
                    .iter()
                    .map(|it| &it.path)
                    .filter(|_| undoing || run.state.stage == 0),
            );
            Some(list(paths.map(|path| path.display()))).filter(|paths| !paths.is_empty())
        };
        let label = match step {
            Step::Lock => "take the lock".into(),
            Step::Check => "plan and check again under the lock".into(),
            Step::BackUp => "back up".into(),
            Step::StopAgents => {
                has_agents.then(|| format!("stop {}", list(&profile.agents.units)))?
            }
            Step::Drain => "drain the node".into(),
            Step::TakeOut => "take the master out of the balancer".into(),
            Step::Uncordon => "leave the node's cordon as it was".into(),
            Step::PutBack => "put the master back into the balancer".into(),
            Step::Write => format!("{} {}", if undoing { "restore" } else { "write" }, paths()?),
            Step::Restart => {
                match (self.restart_command(run), &restarting & &planned.forced_restarts) {
                    (Some(restart), _) => format!("run {}", restart.command.join(" ")),
                    (None, renewed) if renewed.is_empty() => return None,
                    (None, renewed) => format!("restart {}", list(renewed)),
                }
            }
            Step::Verify if restarting.is_empty() => {
                planned.reloads.first().map(|_| "prove the reload of kube-apiserver".to_owned())?
            }
            Step::Verify => format!("prove {}", list(restarting)),
            Step::RestoreAgents => has_agents.then(|| "restore the host agents".to_owned())?,
            Step::VerifyNode => "verify the node and quorum".into(),
            Step::Hold => return Some("hold the node, which needs a person".into()),
            Step::Release => return run.state.touched.then(|| "release the lock".into()),
        };
        Some(if undoing { format!("undo: {label}") } else { label })
    }
}
