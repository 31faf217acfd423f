//! Refuses a change that would widen access, lock out existing clients, or make the apiserver serve
//! different data. Verification after the restart would find most of these, but only after they
//! have done harm.

mod authentication;
mod authorization;
mod config;
mod reach;
mod sign_in;
mod storage;
#[cfg(test)]
mod tests;
mod tokens;

use crate::change::{Component, Guard, Setting};
use crate::checks::Check;
use crate::journal::run::Run;
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::observe::proposal::running_version;
use crate::plan::{Plan, template_flags};
use crate::protocol::run::goal::Goal;
use config::Config;
use tokens::Peer;

const APISERVER: Component = Component::Apiserver;

/// One component's configuration before and after a change.
struct Transition<'a> {
    before: &'a Config<'a>,
    after: &'a Config<'a>,
    /// This is a revert, so the resulting configuration has been in force before.
    reverts: bool,
    /// This reverts the latest change to token signing, so an issuer or key that it added only for
    /// verification has never signed a token.
    reverts_last_signer: bool,
}

/// The refusals for a transition: the access that it would open, and the access or data that it
/// would lose.
struct AccessRisks {
    opened: Vec<Check>,
    lost: Vec<Check>,
}

pub async fn checks(master: &Master, node: &Node, goal: &Goal, plan: &Plan) -> Vec<Check> {
    let reverts = goal.is_revert();
    let mut checks = Vec::new();
    if let Some((before, after)) =
        config::before_and_after(master.profile(), node, plan, Component::Etcd)
    {
        checks.extend(authentication::check_etcd_client_auth(&before, &after));
    }
    let Some((before, after)) = config::before_and_after(master.profile(), node, plan, APISERVER)
    else {
        return checks;
    };
    if tokens::changes_issuers(&before, &after)
        && running_version(node)
            .await
            .is_ok_and(|version| version.minor < tokens::MULTIPLE_ISSUERS_SINCE)
    {
        checks.extend(tokens::check_single_issuer(&before, &after));
    }
    let reverts_last_signer = reverts_last_signer(master, goal);
    let from = |before: &Config| {
        assess_risks(&Transition { before, after: &after, reverts, reverts_last_signer })
    };
    let own = from(&before);
    checks.extend(storage::check_new_etcd_servers(node, &before, &after).await);
    let status = node.component_status(APISERVER).await;
    if status.is_healthy() && !reverts {
        checks.extend(reach::checks(&before, &after));
    }
    let is_healthy = status.check_running_as_intended().is_ok();
    let new_signer = tokens::new_issuer(&before, &after);
    if is_healthy && own.opened.is_empty() && own.lost.is_empty() && new_signer.is_none() {
        return checks;
    }

    let peers = peers(master, node, &before, is_healthy).await;
    let known = peers.as_deref().unwrap_or_default();
    let on_peers: Vec<_> = known.iter().map(|peer| from(&peer.config)).collect();
    checks.extend(match is_healthy {
        true => refusals_when_healthy(own, &on_peers),
        false => refusals_when_broken(own, &on_peers, &after, reverts),
    });
    checks.extend(new_signer.and_then(|issuer| tokens::check_peers_accept_issuer(&issuer, &peers)));
    checks
}

/// The refusals for a healthy apiserver. A master that differs from its peers may be made like
/// them, whatever it loses by that, so a loss counts only if a peer would have it too.
fn refusals_when_healthy(own: AccessRisks, on_peers: &[AccessRisks]) -> Vec<Check> {
    let is_real = |check: &Check| {
        on_peers.is_empty() || on_peers.iter().any(|peer| has_guard_of(&peer.lost, check))
    };
    own.opened.into_iter().chain(own.lost.into_iter().filter(is_real)).collect()
}

/// The refusals for a broken apiserver. What it was meant to allow and serve can only be learned
/// from its peers.
fn refusals_when_broken(
    own: AccessRisks,
    on_peers: &[AccessRisks],
    after: &Config,
    reverts: bool,
) -> Vec<Check> {
    let Some((first, others)) = on_peers.split_first() else {
        // An apiserver that fails its probes or rejects quorate is repaired by undoing exactly
        // these settings.
        let is_repair = |check: &Check| {
            matches!(
                check.guard,
                Some(Guard::Authentication | Guard::ClientCertificates | Guard::SignIn)
            )
        };
        let mut checks = own.opened;
        checks.extend(own.lost.into_iter().filter(|_| !reverts));
        checks.retain(|check| !is_repair(check));
        let open = authorization::check_always_allow(after).filter(|open| !checks.contains(open));
        checks.extend(open);
        return checks;
    };
    // The others may be half-way through a change that this master has not had yet.
    let lost = first.lost.iter();
    let lost = lost.filter(|c| c.guard == Some(Guard::Storage) || has_guard_of(&own.lost, c));
    let on_all = |check: &&Check| {
        others
            .iter()
            .all(|peer| has_guard_of(&peer.opened, check) || has_guard_of(&peer.lost, check))
    };
    first.opened.iter().chain(lost).filter(on_all).cloned().collect()
}

fn has_guard_of(checks: &[Check], check: &Check) -> bool {
    checks.iter().any(|other| other.guard == check.guard)
}

fn assess_risks(change: &Transition) -> AccessRisks {
    let opened =
        [authorization::check_widened_access(change), authentication::check_widened_access(change)];
    let lost = [
        storage::check_data_location(change),
        tokens::check_invalidated_tokens(change),
        authorization::check_removed_authorizers(change),
        authentication::check_removed_cas(change),
        sign_in::check_removed_methods(change),
    ];
    AccessRisks { opened: opened.concat(), lost: lost.concat() }
}

/// The other apiservers, as their mirror pods show them. Their files are assumed to be the same as
/// this master's.
async fn peers<'a>(
    master: &Master,
    node: &Node,
    own: &Config<'a>,
    need_all: bool,
) -> Result<Vec<Peer<'a>>, String> {
    let masters = crate::observe::masters::find(node).await?.peers;
    if masters.is_empty() {
        return Ok(Vec::new());
    }
    let mirrors = node.api.clone()?.mirror_pods().await.map_err(|error| error.to_string())?;
    let cluster_state = master.cluster_state().await.unwrap_or_default();
    let peers = masters.into_iter().map(|peer| {
        let mirror = mirrors.iter().find(|mirror| {
            mirror.pod.container(APISERVER).is_some()
                && (mirror.address == Some(peer.address) || mirror.node == peer.name)
        });
        let mirror = mirror.ok_or(format!("{} has no mirror pod of its apiserver", peer.name))?;
        let args = mirror.pod.container(APISERVER).and_then(|container| container.arguments());
        Ok(Peer {
            config: own.with_flags(template_flags(
                master.profile(),
                APISERVER,
                &args.unwrap_or_default(),
            )),
            may_lag: cluster_state.fresh_proof(peer.address, master.env.now()).is_some(),
            name: peer.name,
        })
    });
    peers.filter(|peer: &Result<_, String>| need_all || peer.is_ok()).collect()
}

fn reverts_last_signer(master: &Master, goal: &Goal) -> bool {
    let is_about_tokens = |setting: &Setting| setting.flag().is_some_and(tokens::is_token_flag);
    let Ok(runs) = master.store.changes() else { return false };
    let last = runs.iter().rfind(|run| {
        let mut expects = run.state.planned.iter().flat_map(|planned| &planned.expects);
        run.state.disrupted && expects.any(|e| e.before != e.after && is_about_tokens(&e.setting))
    });
    let is_reverted = |last: &Run| match goal {
        Goal::Revert { run, .. } => last.start.run == *run,
        _ => {
            goal.set().is_some_and(|set| set.reverts.iter().any(|it| last.start.goal.concerns(it)))
        }
    };
    goal.is_revert() && last.is_none_or(is_reverted)
}
