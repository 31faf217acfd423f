//! Refusing a change that would let in more than now, turn away those who get in now, or swap the
//! data. The proof after a restart would find most of these, but by then they have done harm.

mod authentication;
mod authorization;
mod config;
mod storage;
#[cfg(test)]
mod tests;
mod tokens;

use jiff::Timestamp;

use crate::change::{Component, Setting};

use crate::health::Check;
use crate::health::local::Node;
use crate::plan::Plan;
use crate::run::goal::Goal;
use crate::run::master::Master;
use config::Config;
use tokens::Peer;

const APISERVER: Component = Component::Apiserver;

/// One component's configuration on each side of a change.
struct Transition<'a> {
    before: &'a Config<'a>,
    after: &'a Config<'a>,
    /// It takes a change back, so its result was in force before.
    reverts: bool,
    /// It takes back the last change to how tokens are signed, so what that added signed none.
    reverts_last_signer: bool,
}

pub async fn checks(master: &Master, node: &Node, goal: &Goal, plan: &Plan) -> Vec<Check> {
    let reverts = matches!(goal, Goal::Revert { .. });
    let mut checks = Vec::new();
    if let Some((before, after)) = config::sides(master.profile(), node, plan, Component::Etcd) {
        checks.extend(authentication::opens_etcd(&before, &after));
    }
    let Some((before, after)) = config::sides(master.profile(), node, plan, APISERVER) else {
        return checks;
    };
    let reverts_last_signer = reverts_last_signer(master, goal);
    let from = |before: &Config| {
        judge(&Transition { before, after: &after, reverts, reverts_last_signer })
    };
    let (mut opened, mut lost) = from(&before);
    checks.extend(storage::other_cluster(node, &before, &after).await);
    let sound = node.sight(APISERVER).await.sound().is_ok();
    let new_signer = tokens::new_issuer(&before, &after);
    if sound && opened.is_empty() && lost.is_empty() && new_signer.is_none() {
        return checks;
    }

    let peers = peers(master, node, &before, sound).await;
    // A master that has strayed is repaired by becoming like the others, whatever it loses by that.
    let known = peers.as_deref().unwrap_or_default();
    if !known.is_empty() {
        let on_peers: Vec<_> = known.iter().flat_map(|peer| from(&peer.config).1).collect();
        lost.retain(|check| on_peers.iter().any(|other| other.guard == check.guard));
    } else if !sound && reverts {
        lost.clear();
    }
    if !sound {
        // What a broken apiserver was meant to allow can only be read from the others.
        opened = match known.first() {
            Some(peer) => from(&peer.config).0,
            None => Vec::from_iter(authorization::allows_everything(&after)),
        };
    }
    checks.extend(opened.into_iter().chain(lost));
    checks.extend(new_signer.and_then(|issuer| tokens::known_to_peers(&issuer, &peers)));
    checks
}

/// What would be opened, and what would be lost.
fn judge(change: &Transition) -> (Vec<Check>, Vec<Check>) {
    let opened = [authorization::opened(change), authentication::opened(change)];
    let lost = [
        storage::swapped(change),
        tokens::voided(change),
        authorization::lost(change),
        authentication::lost(change),
    ];
    (opened.concat(), lost.concat())
}

/// The other apiservers, as their mirror pods show them. Their files are taken to be as here.
async fn peers<'a>(
    master: &Master,
    node: &Node,
    own: &Config<'a>,
    need_all: bool,
) -> Result<Vec<Peer<'a>>, String> {
    let masters = crate::health::peers::masters(node).await?.peers;
    if masters.is_empty() {
        return Ok(Vec::new());
    }
    let mirrors = node.api.clone()?.mirrors().await.map_err(|error| error.to_string())?;
    let board = master.board().await.unwrap_or_default();
    let peers = masters.into_iter().map(|peer| {
        let mirror = mirrors.iter().find(|mirror| {
            mirror.pod.container(APISERVER).is_some()
                && (mirror.address == Some(peer.address) || mirror.node == peer.name)
        });
        let mirror = mirror.ok_or(format!("{} has no mirror pod of its apiserver", peer.name))?;
        Ok(Peer {
            config: own.with_flags(mirror.pod.flags(APISERVER)),
            may_lag: board.fresh_proof(peer.address, Timestamp::now()).is_some(),
            name: peer.name,
        })
    });
    peers.filter(|peer: &Result<_, String>| need_all || peer.is_ok()).collect()
}

fn reverts_last_signer(master: &Master, goal: &Goal) -> bool {
    let Goal::Revert { run: reverted, .. } = goal else { return false };
    let is_about_tokens = |setting: &Setting| setting.flag().is_some_and(tokens::is_flag);
    let runs = master.store.changes().unwrap_or_default();
    let last = runs.iter().rfind(|run| {
        let mut expects = run.state.planned.iter().flat_map(|planned| &planned.expects);
        run.state.disrupted && expects.any(|e| e.before != e.after && is_about_tokens(&e.setting))
    });
    last.is_none_or(|last| last.start.run == *reverted)
}
