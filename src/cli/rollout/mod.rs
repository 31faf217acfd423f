//! `rollout`: writes the rollout record that the agents follow, and pauses, resumes or aborts it.

mod args;
pub mod result;
pub mod start;
mod watch;

use super::failure::Failure;
use super::output::{Exit, Report};
use super::{change, operator};
use crate::observe::master::Master;
use crate::ports::Env;
use crate::protocol::rollout::{Rollout, State};
use args::{Command, ConfirmArgs};
use watch::Watch;

pub use args::{ProcedureArgs, ProgressFormat, RolloutArgs, RolloutOptionArgs};
pub use result::headline;

pub async fn rollout(
    env: Env,
    args: RolloutArgs,
    master: impl FnOnce() -> Result<Master, Failure>,
) -> Result<Report, Failure> {
    let Some(command) = args.command else {
        let set = start::require_storable_in_etcd(change::load(env.fs, &args.change)?)?;
        return start::change(&master()?, set, args.change.prune, &args.options, args.progress)
            .await;
    };
    let (master, by) = (&master()?, &env.terminal.user());
    let watch = async |id: &str| Watch::new(env, args.progress).until_stopped(master, id).await;
    match command {
        Command::Revert { name, options } => {
            start::revert(master, &name, &options, args.progress).await
        }
        Command::Status { id, follow } => {
            let cluster_state = master.cluster_state().await?;
            let mut recent = cluster_state.rollouts.recent.iter().rev();
            let found = recent.find(|r| {
                id.as_ref().map_or(!r.options.dry_run || r.is_active(), |id| r.id == *id)
            });
            match (found, id) {
                (Some(found), _) if follow => {
                    Ok(result::report_ended(master, &watch(&found.id).await?).await)
                }
                (Some(found), _) => Ok(result::status(master, found, &cluster_state).await),
                (None, Some(id)) => {
                    cluster_state.readable_rollouts()?;
                    Err(Failure::new(Exit::Usage, format!("{id} is not among the recent rollouts")))
                }
                (None, None) => Ok(result::no_rollout(&cluster_state)),
            }
        }
        Command::Pause => {
            let paused =
                update_active_rollout(master, "Pause", &ConfirmArgs { yes: true }, |rollout| {
                    rollout.pause(by)
                })
                .await?;
            let report = result::status(master, &paused, &master.cluster_state().await?).await;
            Ok(match paused.rolling_back && paused.pause.is_none() {
                true => report.with_error(
                    Exit::Refused,
                    "the rollout is rolling back, and a rollback is never paused\n\
                     `quorate rollout abort --force` ends it now, without finishing the rollback."
                        .into(),
                ),
                false => report,
            })
        }
        Command::Resume(sure) => {
            let resumed = update_active_rollout(master, "Resume", &sure, Rollout::resume).await?;
            Ok(result::report_ended(master, &watch(&resumed.id).await?).await)
        }
        Command::Abort { force: true, sure } => {
            let ended =
                update_active_rollout(master, "Abandon", &sure, |rollout| rollout.abandon(by))
                    .await?;
            Ok(result::status(master, &ended, &master.cluster_state().await?).await)
        }
        Command::Abort { force: false, sure } => {
            let aborted =
                update_active_rollout(master, "Abort", &sure, |rollout| rollout.abort(by)).await?;
            let ended = watch(&aborted.id).await?;
            // A rollback that was asked for is a success.
            match ended.state() {
                State::Aborted => {
                    Ok(result::status(master, &ended, &master.cluster_state().await?).await)
                }
                State::Done | State::Unchanged => {
                    let message = format!(
                        "the rollout finished before it could be aborted\nRun `quorate rollout revert {}` to undo it.",
                        ended.change
                    );
                    Ok(result::report_ended(master, &ended)
                        .await
                        .with_error(Exit::Refused, message))
                }
                _ => Ok(result::report_ended(master, &ended).await),
            }
        }
    }
}

pub async fn follow(master: &Master, id: &str) -> Result<Report, Failure> {
    Ok(result::report_ended(
        master,
        &Watch::new(master.env, ProgressFormat::Auto).until_stopped(master, id).await?,
    )
    .await)
}

async fn update_active_rollout(
    master: &Master,
    verb: &str,
    sure: &ConfirmArgs,
    act: impl Fn(&mut Rollout),
) -> Result<Rollout, Failure> {
    operator::require_terminal_or_yes(master.env.terminal, sure.yes)?;
    let none = || Failure::new(Exit::Refused, "no rollout is under way");
    let active =
        master.cluster_state().await?.current_rollouts()?.active().cloned().ok_or_else(none)?;
    operator::ask(master.env.terminal, sure.yes, &format!("{}\n{verb} it?", headline(&active)))
        .await?;
    let steer = |rollout: &mut Rollout| {
        if rollout.is_active() {
            act(rollout);
        }
        rollout.clone()
    };
    let steered =
        master.state_store().await?.update_rollouts(|all, _| all.update(&active.id, steer)).await?;
    tracing::info!(
        rollout = active.id,
        "{}, by {}",
        verb.to_lowercase(),
        master.env.terminal.user()
    );
    steered.ok_or_else(none)
}
