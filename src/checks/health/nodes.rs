//! Nodes, their roles, their clocks, and their pods.

use jiff::SignedDuration;

use super::{Finding, api_unavailable};
use crate::checks::{Check, CheckId, Verdict};
use crate::cluster::api::NodeView;
use crate::list;
use crate::observe::control_plane::{MasterView, Observations, Pods};

/// etcd itself complains at one second.
const SKEW_WARNING: SignedDuration = SignedDuration::from_secs(1);
/// A leader's lease lasts this long.
const SKEW_FAILURE: SignedDuration = SignedDuration::from_secs(15);

pub fn evaluate(observed: &Observations) -> Vec<Finding> {
    let mut findings = Vec::new();
    match &observed.nodes {
        Ok(nodes) => {
            findings.extend(observed.masters.iter().map(|master| node(master).on(master)));
            findings
                .extend([workers(observed, nodes), membership(observed)].map(Check::cluster_wide));
        }
        Err(reason) => {
            findings.push(api_unavailable(CheckId::Node, "the nodes", reason).cluster_wide())
        }
    }
    findings.extend(observed.masters.iter().skip(1).map(|master| clock(master).on(master)));
    findings.push(
        observed
            .pods
            .as_ref()
            .map_or_else(|why| api_unavailable(CheckId::Pods, "the pods", why), pods)
            .cluster_wide(),
    );
    findings
}

fn node(master: &MasterView) -> Check {
    let check = |verdict, summary: &str| Check::new(CheckId::Node, verdict, summary);
    let advice = "See the kubelet's journal there.";
    match &master.node {
        None => check(Verdict::Fail, "it is not registered as a node").next(advice),
        Some(NodeView { not_ready_reason: Some(trouble), .. }) => {
            check(Verdict::Fail, "it is not Ready").evidence([trouble.clone()]).next(advice)
        }
        Some(NodeView { has_master_label: false, name, .. }) => {
            check(Verdict::Warn, "it has no role label")
                .next(format!("kubectl label node {name} node-role.kubernetes.io/control-plane="))
        }
        Some(NodeView { cordoned: true, name, .. }) => check(Verdict::Warn, "it is cordoned")
            .next(format!("If nobody is working on it: kubectl uncordon {name}")),
        Some(_) => check(Verdict::Pass, "it is Ready and has its role label"),
    }
}

fn workers(observed: &Observations, nodes: &[NodeView]) -> Check {
    let workers: Vec<_> = nodes.iter().filter(|node| observed.is_worker(node)).collect();
    let lines = workers
        .iter()
        .filter_map(|node| Some(format!("{}: {}", node.name, node.not_ready_reason.as_ref()?)));
    match (lines.clone().count(), workers.len()) {
        (_, 0) => Check::pass(CheckId::Workers, "there are none"),
        (0, all) => Check::pass(CheckId::Workers, format!("{all} of {all} are Ready")),
        (unready, all) => {
            Check::new(CheckId::Workers, Verdict::Warn, format!("{unready} of {all} are not Ready"))
                .evidence(lines.take(10))
                .next("See `kubectl describe node NAME`.")
        }
    }
}

/// With stacked etcd, every master has a member. That every member has a node is `node`'s check.
fn membership(observed: &Observations) -> Check {
    let members = match &observed.etcd {
        Ok(etcd) => &etcd.members,
        Err(reason) => {
            return Check::with_reason(
                CheckId::Masters,
                Verdict::Unknown,
                "etcd's members are unknown",
                reason,
            )
            .next("Bring etcd back first.");
        }
    };
    let has_member = |master: &&MasterView| {
        let addresses =
            || master.node.iter().flat_map(|node| &node.addresses).chain([&master.address]);
        members.iter().any(|view| addresses().any(|address| view.member.address == Some(*address)))
    };
    let (with, without): (Vec<_>, Vec<_>) = observed.masters.iter().partition(has_member);
    match (with.len(), &without[..]) {
        (count, []) => Check::pass(CheckId::Masters, format!("{count}, each with an etcd member")),
        (0, _) => {
            Check::pass(CheckId::Masters, format!("{}, with etcd on other machines", without.len()))
        }
        _ => Check::new(
            CheckId::Masters,
            Verdict::Warn,
            format!("no etcd member is on {}", list(without.iter().map(|m| &m.name))),
        )
        .next("Add the member, or delete the node if that master has left."),
    }
}

fn clock(master: &MasterView) -> Check {
    let Some((skew, uncertainty)) = master.clock_skew else {
        return Check::new(
            CheckId::Clock,
            Verdict::Unknown,
            "the time could not be read from its apiserver",
        )
        .next("Bring that apiserver back first.");
    };
    let verdict = match skew.abs() - uncertainty {
        least if least > SKEW_FAILURE => Verdict::Fail,
        least if least > SKEW_WARNING => Verdict::Warn,
        _ => return Check::pass(CheckId::Clock, "it agrees with this master's"),
    };
    let way = if skew.is_negative() { "behind" } else { "ahead of" };
    Check::new(
        CheckId::Clock,
        verdict,
        format!("it is {:.0} s {way} this master's", skew.abs().as_secs_f64()),
    )
    .next("See `timedatectl` on both.")
}

fn pods(pods: &Pods) -> Check {
    match pods.unhealthy_count {
        0 => {
            Check::pass(CheckId::Pods, format!("none of {} in kube-system is failing", pods.count))
        }
        some => {
            let summary = format!(
                "{some} of {} in kube-system are not running or keep restarting",
                pods.count
            );
            Check::new(CheckId::Pods, Verdict::Warn, summary)
                .evidence(pods.unhealthy.clone())
                .next("See `kubectl -n kube-system describe pod NAME`.")
        }
    }
}
