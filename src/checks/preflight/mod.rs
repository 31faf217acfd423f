//! The checks that come before a run. They only read, and the run repeats them under the lock.

mod accept;
mod access;
pub mod cluster;
mod config_files;
pub mod drain;
mod election;
pub mod encryption;
mod endpoint;
mod etcd;
mod etcd_urls;
mod eviction;
mod exposure;
pub mod health_gates;
pub mod host;
pub mod image;
mod kubelet;
mod oidc;
pub mod paths;
mod pod_gc;
mod probes;
mod rehearsal;
pub mod second_etcd;
mod skew;
pub mod unknown_flag;

use super::{Check, CheckId, Verdict};
use crate::change::Component;
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::plan::{Plan, mask};
use crate::protocol::run::event::{Fault, RunOptions};
use crate::protocol::run::goal::{Goal, JobAction};
use crate::protocol::run::policy::Policy;
use paths::Paths;

/// `own_runs` names the runs on this node that count as this run when they hold the lock.
pub async fn checks(
    master: &Master,
    goal: &Goal,
    plan: &Plan,
    options: &RunOptions,
    policy: Policy,
    own_runs: &[String],
) -> Vec<Check> {
    let node = master.node().await;
    let policy = policy.with_broken_master(is_broken(&node, plan).await);
    let (is_broken, repairing) = (policy.is_repair(), policy.skips_checks_of_others());
    let mut checks = check_edited_pods(master, &node, goal, plan).await;
    if goal.applies() {
        for (&component, intended) in &plan.intended {
            checks.extend(probes::checks(component, intended));
            checks.extend(probes::check_probe_address(
                component,
                intended,
                node.pod_address().await,
            ));
        }
    }
    checks.extend(election::checks(&node, plan).await);
    // These checks contact other machines, so a rollback skips them: nothing may delay it.
    if !options.rolling_back {
        checks.extend(check_side_effects(&node, plan, repairing).await);
        checks.extend(host::check_kubeadm_running(master.env.processes));
        if plan.disrupts.contains(&Component::Apiserver) && !is_broken {
            let takes_out = master.takes_out(plan).await;
            let mut endpoints = endpoint::checks(&master.settings, &node, takes_out).await;
            endpoints.retain(|check| !check.blocks() || goal.applies());
            checks.extend(endpoints);
        }
        let drains = goal.drains(plan);
        if drains || goal.may_reboot() {
            checks.extend(drain::checks(&node, drains && !is_broken).await);
        }
    }
    checks.extend(host::checks(master, plan, options).await);
    // An unhealthy component blocks a certificate renewal: the renewal, and then its rollback,
    // would fail verification because of a fault that they did not cause.
    if goal.renews_certificates() {
        let unhealthy = checks
            .iter_mut()
            .filter(|check| check.id == CheckId::Node && check.verdict == Verdict::Warn);
        unhealthy.for_each(|check| check.verdict = Verdict::Unknown);
    }
    checks.extend(encryption::check(master, &node, plan).await);
    // A rotation of the signing key has checks of its own, which know whose tokens it invalidates.
    if !matches!(goal.job_action(), Some(JobAction::SigningKey { .. })) {
        checks.extend(mask_secrets(access::checks(master, &node, goal, plan).await, plan));
    }
    checks.extend(etcd_urls::checks(&node, plan).await);
    checks.extend(super::snapshot_space::check(master, &node, plan, policy).await);
    let (mut health, cluster) = tokio::join!(
        health_gates::before(master, goal, plan, repairing),
        cluster::checks(master, goal, &plan.disrupts, options, own_runs),
    );
    if cluster::is_deferred(&cluster) {
        cluster::defer(&mut health);
    }
    checks.extend(health.into_iter().chain(cluster));
    checks.into_iter().map(|check| options.apply_accepted_guards(check)).collect()
}

/// The checks that need the new images to be pulled, or are too expensive for a dry run.
pub async fn checks_under_lock(
    master: &Master,
    goal: &Goal,
    plan: &Plan,
    options: &RunOptions,
    policy: Policy,
) -> Vec<Check> {
    let (node, mut checks) = (master.node().await, Vec::new());
    if plan.intended.iter().any(|(&component, intended)| intended.images(component).is_some()) {
        checks = check_edited_pods(master, &node, goal, plan).await;
    }
    if plan.restarts.contains(&Component::Etcd)
        && policy.with_broken_master(is_broken(&node, plan).await).must_pass_gates_afterwards()
    {
        checks.extend(health_gates::etcd_data(master).await);
    }
    checks.into_iter().map(|check| options.apply_accepted_guards(check)).collect()
}

/// Whether a component that the plan restarts is unhealthy already.
async fn is_broken(node: &Node, plan: &Plan) -> bool {
    let mut is_broken = false;
    for &component in &plan.restarts {
        is_broken |= node.component_status(component).await.check_running_as_intended().is_err();
    }
    is_broken
}

/// Checks a later pass of a change. Its files do not exist yet, so this only asks the binaries
/// whether they accept the new arguments.
pub async fn rehearse_later_pass(master: &Master, plan: &Plan) -> Option<Fault> {
    let (node, mut checks) = (master.node().await, Vec::new());
    for (&component, intended) in &plan.intended {
        checks.push(rehearsal::check(master.profile(), &node, component, intended).await);
    }
    refusal(mask_secrets(checks, plan).iter().filter(|check| check.blocks()))
}

/// Whether each edited pod can start: its arguments, its paths and its image.
async fn check_edited_pods(master: &Master, node: &Node, goal: &Goal, plan: &Plan) -> Vec<Check> {
    let mut checks = Vec::new();
    for (&component, intended) in &plan.intended {
        let process = node.processes.iter().find(|process| process.component == component);
        checks.push(rehearsal::check(master.profile(), node, component, intended).await);
        let sees = |path: &str| process.map(|process| process.has_path(path));
        checks.extend(
            Paths {
                env: node.env,
                component,
                intended,
                side: &plan.side_files,
                exists_in_container: &sees,
            }
            .checks(),
        );
        checks.extend(config_files::checks(node, plan, component, intended).await);
        checks.extend(image::check_presence(node.env, component, intended).await);
        if !goal.is_revert() {
            checks.extend(exposure::checks(intended, &plan.side_files));
        }
        if component == Component::Etcd {
            checks.extend(etcd::checks(node, intended, process).await);
        } else if !goal.is_revert() && component != Component::Kubelet {
            checks.extend(skew::check(node, plan, component, intended).await);
        }
    }
    mask_secrets(checks, plan)
}

/// Checks for harm that a component would do to the cluster while passing its own health checks.
async fn check_side_effects(node: &Node, plan: &Plan, repairing: bool) -> Vec<Check> {
    let mut checks = Vec::new();
    for (&component, intended) in &plan.intended {
        let process = node.processes.iter().find(|process| process.component == component);
        match component {
            Component::Apiserver => {
                let apiserver =
                    oidc::Apiserver { env: node.env, intended, side: &plan.side_files, process };
                checks.extend(apiserver.check_flags(repairing).await);
                checks.extend(apiserver.check_file().await);
            }
            Component::ControllerManager => {
                checks.extend(pod_gc::check(node, intended, process).await)
            }
            Component::Kubelet => checks.extend(kubelet::checks(node, plan, intended).await),
            Component::Etcd | Component::Scheduler => {}
        }
    }
    mask_secrets(checks, plan)
}

fn mask_secrets(mut checks: Vec<Check>, plan: &Plan) -> Vec<Check> {
    for check in &mut checks {
        for line in [&mut check.summary].into_iter().chain(&mut check.evidence) {
            *line = mask::hide(line, &plan.expects);
        }
    }
    checks
}

/// Joins the blocking checks into one fault. Its first line says what is wrong, and the rest give
/// the evidence and the next step.
pub fn refusal<'a>(blocking: impl IntoIterator<Item = &'a Check>) -> Option<Fault> {
    let lines =
        |check: &'a Check| [&check.summary].into_iter().chain(&check.evidence).chain(&check.next);
    let lines: Vec<&str> = blocking.into_iter().flat_map(lines).map(String::as_str).collect();
    (!lines.is_empty()).then(|| Fault::refusal(lines.join("\n")))
}
