//! `apply`, `revert` and `recover`: the commands that change this master.

use std::time::Duration;

use super::args::{RecoverArgs, RunArgs};
use super::failure::Failure;
use super::output::{Exit, Report};
use super::request::RunRequest;
use super::session::CliSession;
use super::{plan, run_result};
use crate::engine::recovery::{self, OpenRun};
use crate::journal::run::Run;
use crate::journal::store::LocalLock;
use crate::observe::encryption::running;
use crate::observe::master::Master;
use crate::operations::request::{OutcomeWait, Task};
use crate::operations::review::Review;
use crate::protocol::lock;
use crate::protocol::run::event::{Direction, Step};
use crate::protocol::run::goal::Goal;
use crate::protocol::run::state::Phase;
use crate::{host, list};

pub async fn change(
    master: &Master,
    request: RunRequest,
    options: RunArgs,
    verify_wait: Option<Duration>,
) -> Result<Report, Failure> {
    if options.dry_run {
        return plan::plan(master, &request, &options.permits, false).await;
    }
    let session = CliSession::new(master, &options.waiting)?;
    // Taking the local lock creates the state directory, which a refused command must not do.
    let mut local_lock =
        if master.store.exists() { Some(session.await_local_lock().await?) } else { None };
    let open = match &local_lock {
        Some(local_lock) => open_run(master, local_lock, false).await?,
        None => None,
    };
    if let Some(run) = open.filter(|run| run.state.phase != Phase::NeedsPerson)
        && let Some(held) = local_lock.take()
    {
        let direction = run.state.default_recovery_direction();
        let task = session.confirm_resume(&run, direction, false).await?;
        if direction == Direction::Forward && request.matches_goal(&run.start.goal) {
            return session.submit_and_report(task, held, direction, verify_wait).await;
        }
        let run = master.store.run(&session.submit(task, held, OutcomeWait::Skip).await?.run)?;
        master.env.terminal.tell(&format!(
            "run {}: {}\n\n",
            run.start.run,
            run_result::outcome_with_step(&run, false)
        ));
        local_lock = Some(session.await_local_lock().await?);
    }
    // A run that is still open needs a person. This change may be the correction for it.
    let stuck = master.store.open_run()?;

    running::publish_if_encrypting(master).await;
    let mut review = plan::review(master, &request, &options.permits, stuck.as_ref()).await?;
    if review.proposal.plan.is_empty() {
        review.refusal().map_or(Ok(()), Err)?;
        if stuck.is_none() {
            record_unchanged(master, &session, &review, local_lock).await?;
        }
        return Ok(match &stuck {
            Some(run) => run_result::report(run, None, Direction::Forward),
            None => run_result::unchanged(master, Some(&review.goal), review.text(master)),
        });
    }
    master.env.terminal.tell(&(review.text(master) + "\n"));
    if let Some(fault) = review.refusal() {
        return Err(fault.into());
    }
    session.operator.confirm(&format!("Change {}?", master.settings.node)).await?;
    if session.operator.asks_for_confirmation() {
        review.options.expect = Some(review.proposal.digest.clone());
    }
    let local_lock = match local_lock {
        Some(local_lock) => local_lock,
        None => session.await_local_lock().await?,
    };
    let stuck = stuck.map(|run| run.start.run);
    let task = Task::Begin { goal: review.goal.into(), options: review.options, stuck, part: None };
    session.submit_and_report(task, local_lock, Direction::Forward, verify_wait).await
}

/// Updates the record of desired changes, which may differ even when the master needs no edit.
async fn record_unchanged(
    master: &Master,
    session: &CliSession<'_>,
    review: &Review,
    local_lock: Option<LocalLock>,
) -> Result<(), Failure> {
    let user = master.env.terminal.user();
    match &review.goal {
        Goal::Revert { run, .. } => master.store.withdraw(run, &user)?,
        Goal::Apply(set) if master.desired_for(&[], true).await?.is_changed_by(set) => {
            let local_lock = match local_lock {
                Some(local_lock) => local_lock,
                None => session.await_local_lock().await?,
            };
            let (who, what) =
                ((&*master.settings.node, &*user), (review.goal.clone(), review.options.clone()));
            master.store.record_unchanged(
                who,
                what,
                review.proposal.plan.footprints.clone(),
                &local_lock,
            )?;
        }
        _ => {}
    }
    Ok(())
}

/// Returns the open run. Fails if its journal is damaged, or if the run is not confirmed to be open
/// and the operator has not `chosen` a direction.
pub async fn open_run(
    master: &Master,
    local_lock: &LocalLock,
    chosen: bool,
) -> Result<Option<Run>, Failure> {
    let message = match recovery::find_open_run(master, local_lock).await? {
        OpenRun::None => return Ok(None),
        OpenRun::Unconfirmed(run) if !chosen => recovery::unconfirmed_message(&run),
        OpenRun::Interrupted(run) | OpenRun::Unconfirmed(run) => return Ok(Some(*run)),
        OpenRun::Damaged(run) => host::Error::from(&*run).to_string(),
    };
    Err(Failure::new(Exit::NeedsPerson, message))
}

pub async fn recover(master: &Master, options: RecoverArgs) -> Result<Report, Failure> {
    let waiting =
        super::args::WaitArgs { yes: options.waiting.yes, wait: options.waiting.lock_wait };
    let is_for_a_run = options.undo || options.abandon;
    if !is_for_a_run && let Some(result) = super::etcd::recovery::resume(master, waiting).await {
        return result;
    }
    let session = CliSession::new(master, &options.waiting)?;
    let local_lock = session.await_local_lock().await?;
    if options.abandon {
        return abandon(master, &session, &local_lock).await;
    }
    let chosen = options.finish || options.undo;
    let Some(run) = open_run(master, &local_lock, chosen).await? else {
        recovery::clean_up_journals(master, &local_lock).await;
        return acknowledge(master).await;
    };
    let direction = match (options.finish, options.undo) {
        (true, _) => Direction::Forward,
        (_, true) => Direction::Undo,
        _ => run.state.default_recovery_direction(),
    };
    if run.state.phase == Phase::At(Step::Release)
        && direction != run.state.direction
        && !run.state.can_reverse_at_release()
    {
        let message = format!(
            "run {} has only the lock left to release\nRun `quorate recover` without --finish or --undo.",
            run.start.run
        );
        return Err(Failure::new(Exit::Refused, message));
    }
    // The release may have succeeded with its reply lost, so another master may hold the lock now.
    if run.state.phase == Phase::At(Step::Release)
        && direction != run.state.direction
        && let Err(error) = master.cluster_state().await
        && let working = crate::engine::steps::working_components(master).await
        && run.state.planned.as_ref().is_some_and(|planned| planned.required.is_subset(&working))
    {
        let message = format!(
            "cannot change the run's direction: this master is healthy, and another may hold the lock by now: {error}"
        );
        return Err(Failure::new(Exit::Refused, message));
    }
    let task = session.confirm_resume(&run, direction, options.allow_outage).await?;
    let is_corrective = !run.start.inherits.is_empty();
    let report = session.submit_and_report(task, local_lock, direction, None).await?;
    // A corrective run that did not succeed leaves the earlier run open, so report that one.
    Ok(match if is_corrective { master.store.open_run()? } else { None } {
        Some(stuck) => run_result::report(&stuck, None, Direction::Forward),
        None => report,
    })
}

async fn abandon(
    master: &Master,
    session: &CliSession<'_>,
    local_lock: &LocalLock,
) -> Result<Report, Failure> {
    recovery::find_open_run(master, local_lock).await?;
    let damaged = master.store.damaged()?;
    if damaged.is_empty() {
        return Ok(run_result::unchanged(
            master,
            None,
            "nothing to do: no journal is damaged\n".into(),
        ));
    }
    let ids = list(damaged.iter().map(|run| &run.id));
    session
        .operator
        .confirm(&format!("Abandon {ids}? Their changes can then no longer be reverted."))
        .await?;
    tracing::warn!("{} abandons the damaged runs {ids}", master.env.terminal.user());
    let held = recovery::held_agents(master);
    let moved = recovery::abandon(master, &master.env.terminal.user(), local_lock).await?;
    let mut text: String = moved
        .iter()
        .map(|path| format!("abandoned the run, and moved its files to {}\n", path.display()))
        .collect();
    if held != recovery::held_agents(master) {
        text += &format!(
            "{} can be started again; start them if they were running before\n",
            list(held)
        );
    }
    if master.settings.balancer.put_back.is_some() {
        text += "if the run took this master out of the balancer, run balancer.putBack\n";
    }
    if let Ok((_, own)) = master.node().await.own_node().await
        && own.cordoned
    {
        text += &format!(
            "{0} is cordoned; if the run did that, run `kubectl uncordon {0}`\n",
            own.name
        );
    }
    Ok(run_result::unchanged(master, None, text))
}

/// Tells the other masters that this one has no open run: clears its down marker, and releases a
/// lock that one of its ended runs still holds.
pub async fn acknowledge(master: &Master) -> Result<Report, Failure> {
    let (node, scan) = (&master.settings.node, master.store.scan(|run| Some(run.start.run))?);
    let ended =
        scan.runs.into_iter().chain(scan.damaged.iter().map(|run| run.id.clone())).collect();
    let mut cleared = false;
    let clear = |cluster_state: &_| {
        let writes = lock::acknowledge(cluster_state, node, &ended);
        cleared |= !writes.is_empty();
        (writes, ())
    };
    let mut text = match async { master.state_store().await?.update(clear).await }.await {
        Ok(()) if cleared => {
            format!("{node} has no open run, and the other masters now know that\n")
        }
        Ok(()) => format!("nothing to do: {node} has no open run\n"),
        Err(_) => format!(
            "nothing to do: {node} has no open run, and etcd could not be asked about the lock\n"
        ),
    };
    text.extend(scan.damaged.iter().map(super::history::damaged_run_warning));
    Ok(run_result::unchanged(master, None, text))
}
