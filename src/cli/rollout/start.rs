//! Starting a rollout.

use std::time::Duration;

use tokio::time::Instant;

use super::args::{ProcedureArgs, ProgressFormat, RolloutOptionArgs};
use super::result::{self, headline};
use super::watch::Watch;
use crate::agent::participants;
use crate::change::{ChangeSet, SetPass};
use crate::checks::preflight;
use crate::cli::failure::Failure;
use crate::cli::output::{Exit, Report};
use crate::cli::{operator, request};
use crate::journal::{applied, id};
use crate::list;
use crate::observe::desired::ClusterRecord;
use crate::observe::master::Master;
use crate::operations::encryption::rotation;
use crate::operations::review;
use crate::plan::secrets;
use crate::protocol::records::ClusterState;
use crate::protocol::rollout::{
    CHANGE_PAYLOAD, MAX_CHANGE_BYTES, PassSummary, Pause, Procedure, RecordUpdate, Rollout,
    RolloutOptions, Rollouts, State,
};
use crate::protocol::run::event::RunOptions;
use crate::protocol::run::goal::Goal;

/// What the operator asked to roll out. The details depend on the cluster state at the start.
pub enum Request<'a> {
    Set { set: ChangeSet, prune: bool },
    Revert(&'a str),
    Procedure(Procedure),
}

/// Refuses a change set that is too large for etcd, or that contains an inline secret.
pub fn require_storable_in_etcd(set: ChangeSet) -> Result<ChangeSet, Failure> {
    if serde_json::json!(set).to_string().len() > MAX_CHANGE_BYTES {
        let message = "the change is over the limit of 1 MiB for a rollout\n\
            Put large files on each master, and name them with `source`.";
        return Err(Failure::new(Exit::Usage, message));
    }
    if let Some((part, change)) = set.changes.iter().find_map(|it| Some((secrets::inline(it)?, it)))
    {
        let advice = "Put it in a file on each master, and name that with `source` or `secrets`.";
        let message = format!(
            "in {}, {part} looks like a secret, and a rollout is stored in etcd\n{advice}",
            change.name
        );
        return Err(Failure::new(Exit::Usage, message));
    }
    Ok(set)
}

pub async fn change(
    master: &Master,
    set: ChangeSet,
    prune: bool,
    args: &RolloutOptionArgs,
    form: ProgressFormat,
) -> Result<Report, Failure> {
    start(master, &Request::Set { set, prune }, args, form).await
}

pub async fn revert(
    master: &Master,
    name: &str,
    args: &RolloutOptionArgs,
    form: ProgressFormat,
) -> Result<Report, Failure> {
    start(master, &Request::Revert(name), args, form).await
}

/// Starts a procedure, or goes on with the same one if that is under way.
pub async fn procedure(
    master: &Master,
    procedure: Procedure,
    args: &ProcedureArgs,
) -> Result<Report, Failure> {
    match resume(master, |it| it.procedure.as_ref() == Some(&procedure), args).await? {
        Some(report) => Ok(report),
        None => start(master, &Request::Procedure(procedure), &args.options, args.progress).await,
    }
}

/// Resumes and follows the active rollout, if an earlier use of the same command started it.
pub async fn resume(
    master: &Master,
    is_same: impl Fn(&Rollout) -> bool,
    args: &ProcedureArgs,
) -> Result<Option<Report>, Failure> {
    let (state, terminal) = (master.cluster_state().await?, master.env.terminal);
    let active = state.current_rollouts()?.active_unless_dry_run();
    let Some(active) = active.filter(|it| is_same(it) && !args.options.dry_run) else {
        return Ok(None);
    };
    let (given, old) = (&args.options, &active.options);
    if matches!(active.pause, Some(Pause::By(_))) {
        let message = format!("{}\nGo on with `quorate rollout resume`.", headline(active));
        return Err(Failure::new(Exit::Refused, message));
    } else if given.allow_outage && !old.allow_outage
        || given.accept.iter().any(|guard| !old.accept.contains(guard))
    {
        let message = format!(
            "{}\nIt cannot take more --accept or --allow-outage than it began with. Run `quorate \
             rollout abort`, and then this command again.",
            headline(active)
        );
        return Err(Failure::new(Exit::Refused, message));
    }
    operator::require_terminal_or_yes(terminal, args.options.waiting.yes)?;
    let question = format!("{}\nGo on with it?", headline(active));
    operator::ask(terminal, args.options.waiting.yes, &question).await?;
    let store = master.state_store().await?;
    store.update_rollouts(|all, _| all.update(&active.id, Rollout::resume)).await?;
    let mut watch = Watch::new(master.env, args.progress);
    watch.note(&format!("going on with rollout {}", active.id));
    Ok(Some(result::report_ended(master, &watch.until_stopped(master, &active.id).await?).await))
}

impl Request<'_> {
    fn distributes_secrets(&self) -> bool {
        match self {
            Self::Set { set, .. } => !set.shared_secrets().is_empty(),
            Self::Procedure(procedure) => *procedure == Procedure::RotateSigningKey,
            Self::Revert(_) => false,
        }
    }

    /// Fills in the rollout's change, passes and effect, and returns its payload.
    async fn resolve(
        &self,
        master: &Master,
        cluster_state: &ClusterState,
        rollout: &mut Rollout,
    ) -> Result<ChangeSet, Failure> {
        let in_force =
            async || master.record_of(&cluster_state.rollouts, cluster_state.ever_restored).await;
        let set = match self {
            Self::Set { set, prune: false } if set.with_passes().is_none() => set.clone(),
            Self::Set { set, prune } => {
                let in_force = in_force().await?.changes;
                rotation::without_outdated(request::resolve_set(set, *prune, &in_force)?, &in_force)
            }
            Self::Revert(name) => ChangeSet::reverting(name, 0),
            Self::Procedure(it) => ChangeSet { name: it.name().into(), ..ChangeSet::default() },
        };
        let mut checks =
            Vec::from_iter(review::check_pinned(master, &Goal::Apply(set.clone())).await);
        let accept = rollout.options.accept.iter().copied().chain(set.accepts()).collect();
        let options = RunOptions { accept, ..RunOptions::default() };
        if let Some(change) = set.with_passes() {
            checks.extend(
                preflight::encryption::check_rewrite(master, change)
                    .await
                    .map(|it| options.apply_accepted_guards(it)),
            );
        }
        preflight::refusal(checks.iter().filter(|check| check.blocks())).map_or(Ok(()), Err)?;

        rollout.passes = match self {
            Self::Set { .. } => {
                let head = |pass: SetPass| PassSummary {
                    name: pass.name,
                    irreversible: pass.irreversible,
                };
                set.passes().into_iter().map(head).collect()
            }
            Self::Procedure(procedure) => rollout.procedure.insert(procedure.clone()).passes(),
            Self::Revert(name) => {
                let head = |pass| PassSummary {
                    name: format!("revert of pass {pass}"),
                    irreversible: false,
                };
                (1..=pass_count(master, name, cluster_state, &in_force().await?)?)
                    .rev()
                    .map(head)
                    .collect()
            }
        };
        rollout.effect = Some(RecordUpdate::of(&set, &master.state_store().await?.key));
        (rollout.change, rollout.reverts) = (set.name.clone(), matches!(self, Self::Revert(_)));
        Ok(set)
    }
}

fn pass_count(
    master: &Master,
    name: &str,
    cluster_state: &ClusterState,
    record: &ClusterRecord,
) -> Result<usize, Failure> {
    let (here, runs) = (master.desired(Some(record))?.changes, master.store.changes()?);
    let in_force = here.iter().chain(&record.changes).filter(|it| it.name() == name);
    let elsewhere = cluster_state.reports.iter().flat_map(|report| &report.changes);
    let is_known = elsewhere.map(|status| &status.drift.change).any(|it| it == name)
        || cluster_state.rollouts.cleared.contains_key(name)
        || cluster_state
            .rollouts
            .recent
            .iter()
            .any(|rollout| rollout.change == name && rollout.effect.is_none())
        || applied::applying_runs(&runs).any(|run| run.start.goal.concerns(name));
    let count = in_force.map(|desired| desired.pass + 1).max().or(is_known.then_some(1));
    count.ok_or_else(|| {
        request::unknown_change(name, "has been neither rolled out nor applied", &here)
    })
}

/// Without `--yes`, does a dry run first and asks for confirmation. The real rollout then requires
/// each master's plan to match the one that was shown. A dry run also comes before secrets are
/// distributed, so that a refusal leaves none behind.
pub async fn start(
    master: &Master,
    request: &Request<'_>,
    args: &RolloutOptionArgs,
    form: ProgressFormat,
) -> Result<Report, Failure> {
    operator::require_terminal_or_yes(master.env.terminal, args.waiting.yes || args.dry_run)?;
    let mut draft = Rollout {
        by: master.env.terminal.user(),
        reason: args.reason.clone(),
        ..Rollout::default()
    };
    draft.options = RolloutOptions {
        dry_run: args.dry_run || !args.waiting.yes || request.distributes_secrets(),
        expect: Default::default(),
        retry: args.retry,
        allow_outage: args.allow_outage,
        accept: args.accept.iter().copied().collect(),
        only_halt: args.halt_only,
        canary: args.canary.map(Into::into),
        between: args.between,
        windows: args.window.clone(),
        lock_wait: args.waiting.lock_wait,
        verify_wait: args.verify_wait,
    };
    let mut watch = Watch::new(master.env, form);
    watch.shows_plans = !args.dry_run;
    let (id, alters_record) = launch(master, draft.clone(), request, &watch).await?;
    let mut ended = watch.until_stopped(master, &id).await?;
    if !args.dry_run && ended.state() == State::Planned {
        operator::ask(
            master.env.terminal,
            args.waiting.yes,
            &format!("Change {}?", list(ended.nodes.iter().map(|status| &status.node))),
        )
        .await?;
        draft.options.dry_run = false;
        draft.options.expect = ended
            .nodes
            .into_iter()
            .map(|status| (status.node, status.review.confirmed()))
            .collect();
        let mut watch = Watch::new(master.env, form);
        let (id, _) = launch(master, draft, request, &watch).await?;
        ended = watch.until_stopped(master, &id).await?;
    }
    let mut reviews = ended.nodes.iter().map(|status| &status.review);
    let has_work = reviews.any(|it| it.plan.is_some() || it.writes_config || it.has_later_work);
    let report = result::report_ended(master, &ended).await;
    Ok(match ended.state() {
        State::Planned if args.exit_code && has_work => report.with_exit(Exit::Pending),
        State::Planned if alters_record && !has_work => {
            let report = report.with_appended_text(
                "No master has anything to do, but the cluster's record of changes would be updated.\n",
            );
            if args.exit_code { report.with_exit(Exit::Pending) } else { report }
        }
        _ => report,
    })
}

/// Starts the rollout, after waiting for any other. The payload is written to etcd before the
/// record that points to it. Returns the rollout's ID, and whether it would alter the record of
/// desired changes.
async fn launch(
    master: &Master,
    mut rollout: Rollout,
    request: &Request<'_>,
    watch: &Watch,
) -> Result<(String, bool), Failure> {
    let (state_store, began, mut announced_id) =
        (master.state_store().await?, Instant::now(), String::new());
    loop {
        let cluster_state = state_store.read().await?;
        let Some(other) = cluster_state.current_rollouts()?.active().cloned() else {
            let set = request.resolve(master, &cluster_state, &mut rollout).await?;
            rollout.nodes = participants::nodes(master, &set).await?;
            rollout.nodes.retain(|status| rollout.procedure.is_none() || !status.etcd_only);
            rollout.at = master.env.now();
            rollout.id = id::new_id(master.env.clock, rollout.at);
            if !rollout.reverts {
                state_store.put_payload(&rollout.id, CHANGE_PAYLOAD, &set).await?;
            }
            let start = |all: &mut Rollouts, _: &ClusterState| {
                let is_current = all.version() == cluster_state.rollouts.version();
                all.get(&rollout.id).is_some() || is_current && all.start(&rollout).is_ok()
            };
            if state_store.update_rollouts(start).await? {
                tracing::info!(rollout = rollout.id, "{}", headline(&rollout));
                let alters = rollout
                    .effect
                    .iter()
                    .any(|effect| cluster_state.rollouts.is_changed_by(effect));
                return Ok((rollout.id, alters));
            }
            state_store.delete_payloads(&rollout.id).await;
            continue;
        };
        if began.elapsed() >= rollout.options.lock_wait
            || other.pause.is_some()
            || other.needs_person()
        {
            let advice = "Nothing was changed. See `quorate rollout status`.";
            return Err(Failure::new(
                Exit::LockBusy,
                format!("another rollout is under way\n{}\n{advice}", headline(&other)),
            ));
        }
        if announced_id != other.id {
            watch.note(&format!("waiting for rollout {} of {}", other.id, other.title()));
            announced_id = other.id;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
