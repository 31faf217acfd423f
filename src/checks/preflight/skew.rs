//! Checks a component's new image against the version skew policy of Kubernetes.

use semver::Version;

use super::image;
use crate::change::{Component, Guard, parse_version};
use crate::checks::{Check, CheckId, Verdict};
use crate::manifest::image::version_in_tag;
use crate::observe::local::Node;
use crate::observe::masters;
use crate::observe::proposal::running_version;
use crate::plan::{Intended, Plan};
use crate::ports::Env;

const APISERVER: Component = Component::Apiserver;
const UPGRADE_ADVICE: &str = "Upgrade Kubernetes with the cluster's own tool.";

/// An image that has yet to be pulled is judged by its tag, and again once its binary can be asked.
pub async fn check(
    node: &Node,
    plan: &Plan,
    component: Component,
    intended: &Intended,
) -> Option<Check> {
    let (_, image) = intended.images(component)?;
    let Some(new) = new_version(node.env, component, intended).await else {
        let summary = format!("{image} does not show the version of {component}");
        let check = Check::guard(Guard::Image, summary).next("Give a tag such as v1.34.3.");
        return (image::is_present(node.env, image).await != Ok(false)).then_some(check);
    };
    let (local, mut apiservers) = tokio::join!(minor_at(node, node.apiserver()), peer_minors(node));
    apiservers.extend(local);
    if let Some(own) = plan.intended.get(&APISERVER).filter(|_| component != APISERVER)
        && let Some(next) = new_version(node.env, APISERVER, own).await
    {
        apiservers = vec![next.minor];
    }
    if apiservers.is_empty() {
        // No apiserver answers, so this goes by the image tag. That tag may be the mistake that is
        // being repaired, so the refusal can be accepted.
        let tagged = running_version(node).await.ok()?.minor;
        return check_skew(component, new.minor, &[tagged])
            .map(|it| Check { guard: Some(Guard::Image), ..it });
    }
    let replaced = local.filter(|_| component == APISERVER);
    check_skew(component, new.minor, &apiservers).or_else(|| check_downgrade(new.minor, replaced?))
}

/// Refuses to downgrade the apiserver, even to the version of a master that is not upgraded yet.
fn check_downgrade(new: u64, own: u64) -> Option<Check> {
    (new < own).then(|| {
        Check::guard(Guard::Image, format!("{APISERVER} would go back from 1.{own} to 1.{new}"))
            .next("The older version may not be able to read what the current one has stored.")
    })
}

/// The binary's own version, or else the tag if it is 1.x: a vendor may number its tags
/// differently.
async fn new_version(env: Env, component: Component, intended: &Intended) -> Option<Version> {
    let tagged = || version_in_tag(intended.images(component)?.1).filter(|it| it.major == 1);
    image::binary_version(env, component, intended).await.or_else(tagged)
}

/// The minor version of each other apiserver that answers.
async fn peer_minors(node: &Node) -> Vec<u64> {
    let peers = masters::find(node).await.unwrap_or_default().peers;
    let asked = peers.iter().map(|peer| minor_at(node, node.apiserver_at(peer.address)));
    futures_util::future::join_all(asked).await.into_iter().flatten().collect()
}

async fn minor_at(node: &Node, server: std::net::SocketAddr) -> Option<u64> {
    Some(parse_version(&node.api.as_ref().ok()?.version(server).await.ok()?)?.minor)
}

fn check_skew(component: Component, new: u64, apiservers: &[u64]) -> Option<Check> {
    let (oldest, newest) = (*apiservers.iter().min()?, *apiservers.iter().max()?);
    let beside = |minor| {
        format!("{component} would be Kubernetes 1.{new}, beside an apiserver of 1.{minor}")
    };
    let refuse = |minor, rule: &str| {
        Some(
            Check::new(CheckId::Image, Verdict::Fail, beside(minor))
                .next(format!("{rule} {UPGRADE_ADVICE}")),
        )
    };
    match component {
        APISERVER if apiservers.contains(&new) => None,
        APISERVER if new == oldest + 1 => {
            Some(Check::guard(Guard::Image, beside(oldest)).next(format!(
                "It may store objects that the old one cannot read after a rollback. {UPGRADE_ADVICE}"
            )))
        }
        APISERVER => refuse(oldest, "An apiserver goes up by one minor version, and never down."),
        _ if new > oldest => refuse(oldest, "It must not be newer than any apiserver."),
        _ if new + 1 < newest => refuse(newest, "It may be one minor version older at most."),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `Some(true)` is a refusal that can be accepted.
    fn refusal(component: Component, new: u64, apiservers: &[u64]) -> Option<bool> {
        check_skew(component, new, apiservers).map(|check| check.guard.is_some())
    }

    #[test]
    fn a_scheduler_has_the_apiservers_minor_version_or_is_one_older() {
        let of = |new| refusal(Component::Scheduler, new, &[34, 34]);
        assert_eq!([32, 33, 34, 35].map(of), [Some(false), None, None, Some(false)]);
        assert_eq!(refusal(Component::Scheduler, 34, &[33, 34]), Some(false));
    }

    #[test]
    fn an_apiserver_keeps_its_minor_version_or_takes_that_of_another_master() {
        let of = |new| refusal(APISERVER, new, &[34, 34]);
        assert_eq!([33, 34, 35, 36].map(of), [Some(false), None, Some(true), Some(false)]);
        assert_eq!(refusal(APISERVER, 34, &[34, 33]), None);
        assert!(check_downgrade(34, 33).is_none() && check_downgrade(33, 34).is_some());
    }
}
