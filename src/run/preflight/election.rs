//! Refusing a change under which this master's controller-manager or scheduler would lead beside
//! another master's.

use crate::change::{Component, Flags, Guard};
use crate::health::local::Node;
use crate::health::{Check, leader, peers};
use crate::plan::Plan;

pub async fn checks(node: &Node, plan: &Plan) -> Vec<Check> {
    let mut checks = Vec::new();
    for (&component, intended) in &plan.intended {
        let before = node.live.flags(component);
        let Some(how) = departure(component, &before, &intended.flags) else { continue };
        if is_alone_or_rejoins(node, component, &intended.flags).await {
            continue;
        }
        let summary = format!("{component} would {how}, and lead beside another master's copy");
        checks.push(Check::guard(Guard::LeaderElection, summary).next(
            "Two leaders create pods twice and undo each other's work. \
             To move to another lease, first stop this component on every other master.",
        ));
    }
    checks
}

/// A master that had left the election may return to the one that all the others are in.
async fn is_alone_or_rejoins(node: &Node, component: Component, after: &Flags) -> bool {
    let (Ok(masters), Ok(api)) = (peers::masters(node).await, &node.api) else { return false };
    if masters.peers.is_empty() {
        return true;
    }
    let mirrors = api.mirrors().await.unwrap_or_default();
    masters.peers.iter().all(|peer| {
        let theirs =
            mirrors.iter().filter(|m| m.address == Some(peer.address) || m.node == peer.name);
        let mut copies = theirs.filter(|mirror| mirror.pod.container(component).is_some());
        copies.next().is_some_and(|copy| share_a_lock(component, &copy.pod.flags(component), after))
    })
}

/// How a copy with the flags `after` stays out of the election of those with `before`, if it does.
fn departure(component: Component, before: &Flags, after: &Flags) -> Option<String> {
    let old = leader::lease_name(component, before)?;
    match leader::lease_name(component, after) {
        None => Some("hold no election".into()),
        Some((namespace, name)) if (&namespace, &name) != (&old.0, &old.1) => {
            Some(format!("take the lease {namespace}/{name} in place of {}/{}", old.0, old.1))
        }
        Some(_) => (!share_a_lock(component, before, after)).then(|| {
            format!("keep its lock in {} in place of {}", lock_kind(after), lock_kind(before))
        }),
    }
}

fn share_a_lock(component: Component, one: &Flags, other: &Flags) -> bool {
    // `endpointsleases` and `configmapsleases` take both objects, as a bridge from one to the other.
    let both_use =
        |object: &str| lock_kind(one).contains(object) && lock_kind(other).contains(object);
    let lease = leader::lease_name(component, one);
    lease.is_some()
        && lease == leader::lease_name(component, other)
        && (lock_kind(one) == lock_kind(other)
            || ["leases", "endpoints", "configmaps"].into_iter().any(both_use))
}

fn lock_kind(flags: &Flags) -> &str {
    flags.last("leader-elect-resource-lock").unwrap_or("leases")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn departs(before: &str, after: &str) -> Option<String> {
        let flags = |flag: &str| Flags::parse(&[format!("--leader-elect{flag}")]);
        departure(Component::Scheduler, &flags(before), &flags(after))
    }

    #[test]
    fn leaving_the_election_or_its_lease_would_make_two_leaders() {
        assert_eq!(departs("=true", "=false").unwrap(), "hold no election");
        assert_eq!(
            departs("=true", "-resource-name=new").unwrap(),
            "take the lease kube-system/new in place of kube-system/kube-scheduler"
        );
        assert!(departs("-resource-namespace=old", "=true").is_some());
        assert!(departs("-resource-lock=endpoints", "=true").is_some());
    }

    #[test]
    fn joining_the_election_spelling_out_a_default_and_a_bridge_between_locks_pass() {
        let sound = [
            ("=false", "=true"),
            ("=true", "-resource-name=kube-scheduler"),
            ("=true", "-lease-duration=30s"),
            ("-resource-lock=endpoints", "-resource-lock=endpointsleases"),
            ("-resource-lock=endpointsleases", "=true"),
        ];
        for (before, after) in sound {
            assert_eq!(departs(before, after), None, "{before} to {after}");
        }
    }
}
