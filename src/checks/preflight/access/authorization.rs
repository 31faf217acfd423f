//! What the apiserver lets a client do, once it knows who that is.

use super::Transition;
use super::config::Config;
use crate::change::Guard;
use crate::checks::Check;
use crate::cluster::api::items;
use crate::list;

const ALWAYS_ALLOW: &str = "AlwaysAllow";

/// Admission plugins that are on by default, and through which a cluster's own policies act.
const POLICY_PLUGINS: [&str; 4] = [
    "MutatingAdmissionWebhook",
    "PodSecurity",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionWebhook",
];

/// `None` if they come from `--authorization-config` and that file cannot be read.
fn authorizers(config: &Config) -> Option<Vec<String>> {
    if config.value("authorization-config").is_some() {
        let document = config.document("authorization-config")?;
        let kinds = items(&document["authorizers"]).filter_map(|entry| entry["type"].as_str());
        return Some(kinds.map(Into::into).collect());
    }
    Some(match &config.list("authorization-mode")[..] {
        [] => vec![ALWAYS_ALLOW.into()],
        modes => modes.iter().map(ToString::to_string).collect(),
    })
}

fn has_authorizer(config: &Config, authorizer: &str) -> bool {
    authorizers(config).is_some_and(|all| all.iter().any(|one| one == authorizer))
}

pub fn check_always_allow(config: &Config) -> Option<Check> {
    let cause = match config.value("authorization-mode") {
        None => "with no --authorization-mode",
        Some(_) => "with AlwaysAllow",
    };
    has_authorizer(config, ALWAYS_ALLOW).then(|| {
        let summary = format!("{cause}, the apiserver would let every account do everything");
        Check::guard(Guard::Authorization, summary).next(
            "Set authorization-mode=Node,RBAC in the same change, and grant rights with RBAC.",
        )
    })
}

pub fn check_widened_access(change: &Transition) -> Vec<Check> {
    let Transition { before, after, reverts, .. } = *change;
    let mut checks =
        Vec::from_iter(check_always_allow(after).filter(|_| !has_authorizer(before, ALWAYS_ALLOW)));
    let insecure = |config: &Config| config.value("insecure-port").is_some_and(|port| port != "0");
    if insecure(after) && !insecure(before) {
        let summary = "on --insecure-port, the apiserver would serve anybody with no check at all";
        checks.push(Check::guard(Guard::Authorization, summary).next("Leave it at 0."));
    }
    let plugins = POLICY_PLUGINS.into_iter().chain(["NodeRestriction"]);
    let off: Vec<_> = plugins
        .filter(|name| is_plugin_enabled(before, name) && !is_plugin_enabled(after, name))
        .collect();
    if !off.is_empty() && !reverts {
        let summary =
            format!("without {}, the apiserver would admit what it refuses now", list(off));
        checks.push(Check::guard(Guard::Authorization, summary).next(
            "To add a plugin and keep the others, use the recipe admission-plugins or --add-member.",
        ));
    }
    checks
}

fn is_plugin_enabled(config: &Config, plugin: &str) -> bool {
    config.list("enable-admission-plugins").contains(&plugin)
        || POLICY_PLUGINS.contains(&plugin)
            && !config.list("disable-admission-plugins").contains(&plugin)
}

pub fn check_removed_authorizers(
    &Transition { before, after, reverts, .. }: &Transition,
) -> Vec<Check> {
    let decided = authorizers(after).is_some() && !has_authorizer(after, ALWAYS_ALLOW);
    let gone = |authorizer| {
        decided && has_authorizer(before, authorizer) && !has_authorizer(after, authorizer)
    };
    let holders = [("RBAC", "everyone who has rights through a role"), ("Node", "the kubelets")];
    let added = [("Webhook", "everyone who has rights through the webhook")];
    let holders = holders.into_iter().chain(added.into_iter().filter(|_| !reverts));
    let checks = holders.filter(|(authorizer, _)| gone(authorizer));
    let checks = checks.map(|(authorizer, who)| {
        let summary = format!("without the {authorizer} authorizer, {who} would be refused");
        Check::guard(Guard::Authorization, summary).next(format!("Keep {authorizer} in the list."))
    });
    checks.collect()
}
