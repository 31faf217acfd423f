//! Checks of the cluster: the lock, failures on other masters, quorum and the last working copies.

use std::collections::BTreeSet;

use crate::cause;
use crate::change::Component;
use crate::checks::{Check, CheckId, Verdict, quorum};
use crate::cluster::Error;
use crate::observe::master::Master;
use crate::observe::masters;
use crate::observe::peers::{self, CopyStatus, PeerSurvey};
use crate::protocol::lock;
use crate::protocol::records::{ClusterState, Failure, Lock};
use crate::protocol::run::event::RunOptions;
use crate::protocol::run::goal::{Goal, JobAction};

pub async fn checks(
    master: &Master,
    goal: &Goal,
    disrupts: &BTreeSet<Component>,
    options: &RunOptions,
    own_runs: &[String],
) -> Vec<Check> {
    let locked_by_other = |cluster_state: &ClusterState| match &cluster_state.lock {
        Lock::Free => false,
        Lock::Held(holder) => !own_runs.contains(&holder.who.run),
        Lock::Unreadable(_) => true,
    };
    let (cluster_state, mut checks) = match master.cluster_state().await {
        Ok(cluster_state) => {
            let full = async { master.etcd().await?.is_full().await }.await.unwrap_or(false);
            let lock = match (full, locked_by_other(&cluster_state)) {
                (true, _) => lock_unavailable(&Error::NoSpace, options),
                (_, true) => Check::new(
                    CheckId::Lock,
                    Verdict::Warn,
                    lock::describe(&cluster_state, master.env.now()),
                )
                .evidence(lock::advice(&cluster_state)),
                _ => Check::new(CheckId::Lock, Verdict::Pass, "no other master holds it"),
            };
            (cluster_state, vec![lock])
        }
        Err(error) if options.break_glass.is_none() => {
            return vec![lock_unavailable(&error, options)];
        }
        Err(error) => (ClusterState::default(), vec![lock_unavailable(&error, options)]),
    };
    if !cluster_state.unreadable.is_empty() {
        let summary = "some records in etcd cannot be read; see `quorate lock status`";
        checks.push(
            Check::new(CheckId::Records, Verdict::Warn, summary)
                .evidence(cluster_state.unreadable.iter().map(ToString::to_string)),
        );
    }
    checks.extend(check_earlier_failure(master, goal, &cluster_state, options).await);

    let mut gates = check_safe_to_stop(master, &cluster_state, disrupts, options).await;
    if let Some(JobAction::Command { .. }) = goal.job_action() {
        gates
            .extend(super::second_etcd::checks(master, &cluster_state, options.allow_outage).await);
    }
    if gates.iter().any(Check::blocks)
        && (locked_by_other(&cluster_state)
            || master.cluster_state().await.is_ok_and(|now| locked_by_other(&now)))
    {
        defer(&mut gates);
    }
    checks.extend(gates);
    checks
}

/// Whether another run holds the lock. The cluster may then look unhealthy, so only the checks made
/// later, under the lock, count.
pub fn is_deferred(checks: &[Check]) -> bool {
    checks.iter().any(|check| check.id == CheckId::Lock && check.verdict == Verdict::Warn)
}

/// Marks blocking gates as unknown. Another master's run can make the cluster look unhealthy, so
/// only the result under the lock counts.
pub fn defer(gates: &mut [Check]) {
    for gate in gates.iter_mut().filter(|gate| gate.blocks()) {
        (gate.verdict, gate.next) =
            (Verdict::Unknown, Some("It is checked again under the lock.".into()));
    }
}

/// The id of the failed run that `--retry` overrides.
pub async fn failed_run(master: &Master, goal: &Goal) -> Option<String> {
    Some(recorded_failure(master, goal, &master.cluster_state().await.ok()?).await?.who.run)
}

/// The failure that a master has recorded in etcd for this goal.
async fn recorded_failure(
    master: &Master,
    goal: &Goal,
    cluster_state: &ClusterState,
) -> Option<Failure> {
    if cluster_state.failures.is_empty() && cluster_state.unreadable.is_empty() {
        return None;
    }
    cluster_state.failure(&master.state_store().await.ok()?.key.keyed_hash(&goal.identity()))
}

pub async fn check_earlier_failure(
    master: &Master,
    goal: &Goal,
    cluster_state: &ClusterState,
    options: &RunOptions,
) -> Option<Check> {
    // A master with expired certificates has nothing to lose by another try.
    if goal.job_action() == Some(&JobAction::Revive) {
        return None;
    }
    // An unreadable failure record counts as a failure of every goal, but must not block a
    // rollback.
    let is_named =
        |failure: &Failure| cluster_state.failures.values().any(|known| known == failure);
    let failure = recorded_failure(master, goal, cluster_state)
        .await
        .filter(|f| !options.rolling_back || is_named(f))?;
    let (what, next) = match goal {
        _ if goal.is_procedure() => ("command", "Fix the cause, and pass --retry.".into()),
        Goal::Job { name, .. } => {
            ("job", format!("Fix the cause, then run `quorate jobs resume {name}`."))
        }
        _ => ("change", "Fix the change, or pass --retry to try it here anyway.".into()),
    };
    let summary = format!("this {what} failed on {} in run {}", failure.who.node, failure.who.run);
    let check = |verdict| {
        Check::new(CheckId::Failure, verdict, summary)
            .evidence(failure.reason.lines().map(Into::into))
    };
    Some(if options.retry.as_ref() == Some(&failure.who.run) {
        check(Verdict::Warn)
    } else {
        check(Verdict::Fail).next(next)
    })
}

fn lock_unavailable(error: &Error, options: &RunOptions) -> Check {
    let check = |verdict| {
        Check::new(CheckId::Lock, verdict, "the lock cannot be taken in etcd")
            .evidence(cause::chain(error).lines().map(Into::into))
    };
    match options.break_glass {
        Some(_) => check(Verdict::Warn),
        None => check(Verdict::Fail).next(
            "If this change is the repair, pass --break-glass --reason TEXT to \
             change this master alone.",
        ),
    }
}

async fn quorum(
    master: &Master,
    cluster_state: &ClusterState,
    allow_outage: bool,
) -> Result<Check, Error> {
    let (name, etcd) = (&master.settings.node, master.etcd().await?);
    etcd.refresh_members().await?;
    let voters = peers::voters(&etcd, cluster_state, &etcd.peer_urls().await?).await;
    let quorum = quorum::quorum(name, &voters, allow_outage);
    Ok(quorum::only_reachable_voter(name, &voters).filter(|_| !quorum.blocks()).unwrap_or(quorum))
}

/// Checks whether the components in `disrupts` may be stopped on this master now.
pub async fn check_safe_to_stop(
    master: &Master,
    cluster_state: &ClusterState,
    disrupts: &BTreeSet<Component>,
    options: &RunOptions,
) -> Vec<Check> {
    let name = &master.settings.node;
    let mut checks = Vec::new();
    if disrupts.contains(&Component::Etcd) {
        checks.push(quorum(master, cluster_state, options.allow_outage).await.unwrap_or_else(
            |error| {
                Check::new(CheckId::Quorum, Verdict::Unknown, "etcd's members cannot be listed")
                    .evidence(cause::chain(&error).lines().map(Into::into))
            },
        ));
    } else if let Ok(etcd) = master.etcd().await {
        // The member list identifies the other masters. If the refresh fails, the last known list
        // is good enough.
        let _ = etcd.refresh_members().await;
    }

    let node = master.node().await;
    let here = node.components();
    // If the local etcd is not in the member list, the effect of stopping it on quorum is unknown.
    if disrupts.contains(&Component::Etcd)
        && node.etcd.is_ok()
        && node.member().is_none()
        && node.processes.iter().any(|process| process.component == Component::Etcd)
    {
        let summary = "etcd runs here, but no member advertises an address of this host";
        checks.push(Check::new(CheckId::Member, Verdict::Fail, summary));
    }
    let masters = masters::find(&node).await;
    let survey = PeerSurvey::new(
        &node,
        cluster_state,
        masters.as_ref().map_or(&[], |masters| &masters.peers),
    );
    // A standby controller-manager or scheduler looks healthy even when its apiserver is down. That
    // must not block the repair of the apiserver.
    let repairs_apiserver = disrupts.contains(&Component::Apiserver)
        && here.contains(&Component::Apiserver)
        && !node.component_status(Component::Apiserver).await.is_healthy();
    let guarded = |component: &&Component| match component {
        Component::Etcd | Component::Kubelet => false,
        Component::Apiserver => true,
        Component::ControllerManager | Component::Scheduler => !options.after_failure,
    };
    for &component in disrupts.intersection(&here).filter(guarded) {
        let mut copies = survey.component_statuses(component).await;
        copies.extend(masters.as_ref().err().map(|reason| CopyStatus::Unknown(reason.clone())));
        if !copies.is_empty() && !copies.iter().any(|copy| matches!(copy, CopyStatus::Up(_))) {
            copies.extend(survey.leader_elsewhere(component).await);
        }
        let works = !repairs_apiserver && node.component_status(component).await.is_healthy();
        checks.push(quorum::last_copy(name, component, works, &copies, options.allow_outage));
    }
    checks
}
