//! The apiservers, controller-managers and schedulers, their leaders, and quorate's own lock.

use jiff::{SignedDuration, Timestamp};

use super::{Finding, api_unavailable};
use crate::change::Component;
use crate::checks::{Check, CheckId, Verdict};
use crate::cluster::api::Lease;
use crate::observe::control_plane::{MasterView, Observations, PodView, QueryResult};
use crate::protocol::lock;
use crate::protocol::records::{ClusterState, Lock};

const DOCTOR: &str = "Run `quorate doctor` there.";

pub fn evaluate(observed: &Observations) -> Vec<Finding> {
    let served = |name: CheckId, health: &QueryResult<()>, what: &str, next: &str| match health {
        Ok(()) => Check::pass(name, format!("{what} is ready")),
        Err(reason) => {
            Check::with_reason(name, Verdict::Fail, &format!("{what} is not ready"), reason)
                .next(next)
        }
    };
    let apiserver = |master: &MasterView| {
        served(Component::Apiserver.into(), &master.apiserver, "it", DOCTOR).on(master)
    };
    let mut findings: Vec<_> = observed.masters.iter().map(apiserver).collect();
    findings.extend(observed.endpoint.iter().map(|(url, health)| {
        served(
            CheckId::Endpoint,
            health,
            url,
            "If the apiservers are ready, check the load balancer.",
        )
        .cluster_wide()
    }));
    for component in [Component::ControllerManager, Component::Scheduler] {
        findings.extend(observed.masters.iter().enumerate().map(|(index, master)| match index {
            0 => local_component(observed, component).on(master),
            _ => remote_component(observed, component, master).on(master),
        }));
    }
    findings.extend(
        observed.leases.iter().map(|(component, lease)| leader(*component, lease).cluster_wide()),
    );
    findings.push(lock(&observed.cluster_state, observed.at).cluster_wide());
    findings
}

fn local_component(observed: &Observations, component: Component) -> Check {
    let fail =
        |summary| Check::new(component, Verdict::Fail, summary).next("Run `quorate doctor`.");
    match observed.host.statuses.get(&component) {
        None => fail("no manifest here runs it"),
        Some(Err(reason)) => {
            Check::with_reason(component, Verdict::Unknown, "it could not be checked", reason)
                .next("Run this again.")
        }
        Some(Ok(status)) => match status.check_health_and_probes() {
            Ok(()) => Check::pass(component, "it answers, and passes its probes"),
            Err(reason) => fail("it does not work").evidence(
                [reason].into_iter().chain(observed.host.exit_reasons.get(&component).cloned()),
            ),
        },
    }
}

/// Checks another master's copy. Most listen only on loopback, which leaves just the mirror pod.
fn remote_component(observed: &Observations, component: Component, master: &MasterView) -> Check {
    let check = |verdict, summary: &str| Check::new(component, verdict, summary).next(DOCTOR);
    let pods = match (master.component_health.get(&component), &observed.pods) {
        (Some(Ok(())), _) => return Check::pass(component, "it answers"),
        (Some(Err(reason)), _) => {
            return check(Verdict::Fail, "it is not healthy").evidence([reason.clone()]);
        }
        (None, Err(_)) => {
            return check(Verdict::Unknown, "neither it nor the API can be reached");
        }
        (None, Ok(pods)) => pods,
    };
    // A kubelet that is cut off leaves its mirror pods as they were.
    if master.apiserver.is_err()
        || master.node.as_ref().is_none_or(|node| node.not_ready_reason.is_some())
    {
        return check(Verdict::Unknown, "its master is unhealthy, so its mirror pod may be stale");
    }
    let Some((PodView { mirror, stopped }, container)) =
        mirror_of(&pods.mirrors, component, master)
    else {
        return check(Verdict::Fail, "it has no mirror pod");
    };
    let proof = observed
        .cluster_state
        .iter()
        .find_map(|cluster_state| cluster_state.fresh_proof(master.address, observed.at));
    match stopped.iter().find(|(name, _)| *name == container.name) {
        Some((_, reason)) => check(Verdict::Fail, &format!("its mirror pod says {reason}")),
        None if mirror.ready_containers.contains(&container.name) => {
            Check::pass(component, "its mirror pod is ready")
        }
        None if proof.is_some_and(|proof| proof.healthy.contains(&component)) => {
            Check::pass(component, "its master recently verified it; its mirror pod lags")
        }
        None => check(
            Verdict::Unknown,
            "its mirror pod is not ready; that can take up to 2 min after a restart",
        ),
    }
}

pub fn mirror_of<'a>(
    mirrors: &'a [PodView],
    component: Component,
    master: &MasterView,
) -> Option<(&'a PodView, &'a crate::manifest::Container)> {
    let node = master.node.as_ref().map_or(&master.name, |node| &node.name);
    let mut own = mirrors.iter().filter(|view| view.mirror.node == *node);
    own.find_map(|view| Some((view, view.mirror.pod.container(component)?)))
}

fn leader(component: Component, lease: &QueryResult<Option<Lease>>) -> Check {
    let name = match component {
        Component::Scheduler => CheckId::SchedulerLeader,
        _ => CheckId::ControllerManagerLeader,
    };
    let fail = |summary: String| {
        Check::new(name, Verdict::Fail, summary).next("Run `quorate doctor` on each master.")
    };
    let lease = match lease {
        Ok(Some(lease)) if !lease.holder_identity.is_empty() => lease,
        Ok(_) => return fail("nobody leads".into()),
        Err(reason) => return api_unavailable(name, "the lease", reason),
    };
    let age = lease.read_at.duration_since(lease.renew_time.unwrap_or(Timestamp::UNIX_EPOCH));
    if age > SignedDuration::from_secs(lease.lease_duration_seconds.unwrap_or(15)) {
        return fail(format!(
            "the last leader, {}, has not renewed its lease for {} s",
            lease.host(),
            age.as_secs()
        ));
    }
    Check::pass(
        name,
        format!("{} leads; transitions so far: {}", lease.host(), lease.lease_transitions),
    )
}

pub fn lock(cluster_state: &QueryResult<ClusterState>, now: Timestamp) -> Check {
    let cluster_state = match cluster_state {
        Ok(cluster_state) => cluster_state,
        Err(reason) => {
            return Check::with_reason(
                CheckId::Lock,
                Verdict::Unknown,
                "it cannot be read",
                reason,
            )
            .next("Bring etcd back first.");
        }
    };
    let check = |verdict| Check::new(CheckId::Lock, verdict, lock::describe(cluster_state, now));
    match (lock::advice(cluster_state), &cluster_state.lock) {
        (Some(advice), _) => check(Verdict::Fail).next(advice),
        (None, Lock::Free) => check(Verdict::Pass),
        (None, _) => check(Verdict::Warn).next("Wait for that run to end."),
    }
}
