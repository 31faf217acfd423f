//! Starting a rollout.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::args::{Form, TermsArgs};
use super::result::{self, headline};
use super::watch::Watch;
use crate::agent::roster;
use crate::change::Change;
use crate::cli::failure::{Exit, Failure};
use crate::cli::operator;
use crate::cli::output::Report;
use crate::cluster::rollout::State;
use crate::cluster::rollout::{CHANGE, LARGEST_CHANGE, Paper, PassHead, Rollout, Terms};
use crate::health::Check;
use crate::list;
use crate::plan::secrets;
use crate::run::event::Consent;
use crate::run::master::Master;
use crate::run::review::never_undone;
use crate::run::{applied, id, preflight};

/// Refuses what must not, or cannot, travel through etcd.
pub fn sendable(change: Change) -> Result<Change, Failure> {
    if serde_json::json!(change).to_string().len() > LARGEST_CHANGE {
        let message = "the change is over the limit of 1 MiB for a rollout\n\
            Put large files on each master, and name them with `source`.";
        return Err(Failure::new(Exit::Usage, message));
    }
    if let Some(part) = secrets::inline(&change) {
        let advice = "Put it in a file on each master, and name that with `source` or `secrets`.";
        let message =
            format!("{part} looks like a secret, and a rollout is stored in etcd\n{advice}");
        return Err(Failure::new(Exit::Usage, message));
    }
    Ok(change)
}

pub async fn change(
    master: &Master,
    change: Change,
    args: &TermsArgs,
    form: Form,
) -> Result<Report, Failure> {
    let accept = args.accept.iter().chain(change.accepts()).copied().collect();
    let consent = Consent { accept, ..Consent::default() };
    let check = preflight::encryption::check_rewrite(master, &change).await;
    preflight::refusal(&check.map(|it| consent.weigh(it)).filter(Check::blocks))
        .map_or(Ok(()), Err)?;
    let draft =
        Rollout { change: change.name.clone(), passes: heads(&change), ..Rollout::default() };
    start(master, draft, Some(&change), args, form).await
}

pub async fn revert(
    master: &Master,
    name: &str,
    args: &TermsArgs,
    form: Form,
) -> Result<Report, Failure> {
    let (rollouts, runs) =
        (master.board().await?.current_rollouts()?.clone(), master.store.changes()?);
    if rollouts.pinned.contains(name) {
        return Err(Failure::new(Exit::Refused, never_undone(name)));
    }
    let elsewhere = rollouts
        .recent
        .iter()
        .filter(|rollout| rollout.change == name)
        .map(|rollout| rollout.passes.len());
    let here = applied::applying(&runs).filter(|run| run.name() == name).map(|run| run.pass() + 1);
    let mut count = here.chain(elsewhere).max();
    if let Some(standing) = rollouts.standing.iter().find(|standing| standing.change == name) {
        let paper: Paper = master.ledger().await?.paper(&standing.rollout, CHANGE).await?;
        count = count.max(Some(paper.passes().len()));
    }
    let count = count.ok_or_else(|| {
        Failure::new(
            Exit::Usage,
            format!(
                "`{name}` has been neither rolled out nor applied on this master\n\
                 See `quorate drift`."
            ),
        )
    })?;
    let passes = (1..=count)
        .rev()
        .map(|pass| PassHead { name: format!("revert of pass {pass}"), irreversible: false });
    let draft = Rollout {
        change: name.into(),
        reverts: true,
        passes: passes.collect(),
        ..Rollout::default()
    };
    start(master, draft, None, args, form).await
}

fn heads(change: &Change) -> Vec<PassHead> {
    change
        .passes()
        .into_iter()
        .map(|pass| PassHead { name: pass.name, irreversible: pass.irreversible })
        .collect()
}

/// To ask first, it makes a dry run, and then holds the masters to the plans that were shown.
async fn start(
    master: &Master,
    mut draft: Rollout,
    paper: Option<&Change>,
    args: &TermsArgs,
    form: Form,
) -> Result<Report, Failure> {
    operator::require_reachable(args.waiting.yes || args.dry_run)?;
    draft.by = operator::name();
    draft.terms = Terms {
        dry_run: args.dry_run || !args.waiting.yes,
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
    let mut watch = Watch::new(form);
    watch.shows_plans = !args.dry_run;
    let id = launch(master, draft.clone(), paper, &watch).await?;
    let mut ended = watch.until_rest(master, &id).await?;
    if !args.dry_run && ended.state() == State::Planned {
        operator::ask(
            false,
            &format!("Change {}?", list(ended.seats.iter().map(|seat| &seat.node))),
        )
        .await?;
        draft.terms.dry_run = false;
        draft.terms.expect = ended
            .seats
            .into_iter()
            .map(|seat| (seat.node, seat.review.plan.unwrap_or_default()))
            .collect();
        let mut watch = Watch::new(form);
        let id = launch(master, draft, paper, &watch).await?;
        ended = watch.until_rest(master, &id).await?;
    }
    Ok(result::ended(master, &ended).await)
}

/// Queues behind another rollout. The change is in etcd before the record that points to it.
async fn launch(
    master: &Master,
    mut rollout: Rollout,
    paper: Option<&Change>,
    watch: &Watch,
) -> Result<String, Failure> {
    let (ledger, began, mut told) = (master.ledger().await?, Instant::now(), String::new());
    loop {
        let Some(other) = ledger.read().await?.current_rollouts()?.active().cloned() else {
            rollout.seats = roster::seats(master).await?;
            rollout.at = Timestamp::now();
            rollout.id = id::new_id(rollout.at)?;
            if let Some(paper) = paper {
                ledger.file(&rollout.id, CHANGE, paper).await?;
            }
            if ledger.update_rollouts(|all, _| all.start(&rollout).is_ok()).await? {
                tracing::info!(rollout = rollout.id, "{}", headline(&rollout));
                return Ok(rollout.id);
            }
            ledger.discard(&rollout.id).await;
            continue;
        };
        if began.elapsed() >= rollout.terms.lock_wait
            || other.pause.is_some()
            || other.needs_person()
        {
            let advice = "Nothing was changed. See `quorate rollout status`.";
            return Err(Failure::new(
                Exit::LockBusy,
                format!("another rollout is under way\n{}\n{advice}", headline(&other)),
            ));
        }
        if told != other.id {
            watch.note(&format!("waiting for rollout {} of {}", other.id, other.title()));
            told = other.id;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
