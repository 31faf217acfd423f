//! Refuses a change after which this master's controller-manager or scheduler could be leader at
//! the same time as another master's.

use std::path::PathBuf;

use serde_json::Value;

use crate::change::{Component, Flags, Guard};
use crate::checks::Check;
use crate::host::files;
use crate::observe::local::Node;
use crate::observe::{leader, masters};
use crate::plan::Plan;
use crate::ports::Fs;
use crate::yaml;

/// The flags that select a leader election, each with its field in the scheduler's `--config`.
const SETTINGS: [(&str, &str); 4] = [
    ("leader-elect", "leaderElect"),
    ("leader-elect-resource-lock", "resourceLock"),
    ("leader-elect-resource-name", "resourceName"),
    ("leader-elect-resource-namespace", "resourceNamespace"),
];

pub async fn checks(node: &Node, plan: &Plan) -> Vec<Check> {
    let mut checks = Vec::new();
    for (&component, intended) in &plan.intended {
        let old = node
            .live_manifests
            .host_file(component, "config")
            .and_then(|path| files::read(node.env.fs, &path).ok());
        let path = intended.flags.last("config").zip(intended.pod.container(component));
        let path = path.and_then(|(path, container)| intended.pod.host_path(container, path));
        let new = path.and_then(|path| content_after(node.env.fs, plan, path));
        let (before, after) = (
            effective_settings(&node.live_manifests.flags(component), old),
            effective_settings(&intended.flags, new),
        );
        let Some(how) = leaves_election(component, &before, &after) else { continue };
        if is_alone_or_rejoins(node, component, &after).await {
            continue;
        }
        let summary = format!(
            "{component} would {how}, and be leader at the same time as another master's copy"
        );
        checks.push(Check::guard(Guard::LeaderElection, summary).next(
            "Two leaders create pods twice and undo each other's work. \
             To move to another lease, first stop this component on every other master.",
        ));
    }
    checks
}

fn content_after(fs: &dyn Fs, plan: &Plan, path: PathBuf) -> Option<String> {
    let path = fs.canonicalize(&path).unwrap_or(path);
    match plan.side_files.iter().find(|edit| edit.path == path) {
        Some(edit) => String::from_utf8(edit.after.clone()?.content?).ok(),
        None => files::read(fs, &path).ok(),
    }
}

/// The effective leader election settings, as flags. A flag overrides the config file.
fn effective_settings(flags: &Flags, config: Option<String>) -> Flags {
    let config: Value = config.and_then(|text| yaml::read(&text).ok()).unwrap_or_default();
    let argument = |(flag, field): (&str, &str)| {
        let value = match (flags.last(flag), &config["leaderElection"][field]) {
            (Some(given), _) => given.to_owned(),
            (None, Value::Bool(on)) => on.to_string(),
            (None, Value::String(text)) if !text.is_empty() => text.clone(),
            _ => return None,
        };
        Some(format!("--{flag}={value}"))
    };
    Flags::parse(&Vec::from_iter(SETTINGS.into_iter().filter_map(argument)))
}

/// Whether this is the only master, or the change returns it to the election that all the others
/// use.
async fn is_alone_or_rejoins(node: &Node, component: Component, after: &Flags) -> bool {
    let (Ok(masters), Ok(api)) = (masters::find(node).await, &node.api) else { return false };
    if masters.peers.is_empty() {
        return true;
    }
    let mirrors = api.mirror_pods().await.unwrap_or_default();
    masters.peers.iter().all(|peer| {
        let theirs =
            mirrors.iter().filter(|m| m.address == Some(peer.address) || m.node == peer.name);
        let mut copies = theirs.filter(|mirror| mirror.pod.container(component).is_some());
        // Another master's config file cannot be read from here.
        let flags = copies.next().map(|copy| copy.pod.flags(component));
        flags.is_some_and(|flags| {
            flags.last("config").is_none() && share_a_lock(component, &flags, after)
        })
    })
}

/// Describes how a copy with the flags `after` would leave the election of the copies with
/// `before`. `None` if it would stay in it.
fn leaves_election(component: Component, before: &Flags, after: &Flags) -> Option<String> {
    let old = leader::lease_name(component, before)?;
    match leader::lease_name(component, after) {
        None => Some("run without leader election".into()),
        Some((namespace, name)) if (&namespace, &name) != (&old.0, &old.1) => {
            Some(format!("take the lease {namespace}/{name} in place of {}/{}", old.0, old.1))
        }
        Some(_) => (!share_a_lock(component, before, after)).then(|| {
            format!("keep its lock in {} in place of {}", lock_kind(after), lock_kind(before))
        }),
    }
}

fn share_a_lock(component: Component, one: &Flags, other: &Flags) -> bool {
    // `endpointsleases` and `configmapsleases` lock both objects, for migration from one kind of
    // lock to the other.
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
        leaves_election(Component::Scheduler, &flags(before), &flags(after))
    }

    #[test]
    fn leaving_the_election_or_its_lease_would_make_two_leaders() {
        assert_eq!(departs("=true", "=false").unwrap(), "run without leader election");
        assert_eq!(
            departs("=true", "-resource-name=new").unwrap(),
            "take the lease kube-system/new in place of kube-system/kube-scheduler"
        );
        assert!(departs("-resource-namespace=old", "=true").is_some());
        assert!(departs("-resource-lock=endpoints", "=true").is_some());
    }

    #[test]
    fn the_schedulers_file_can_leave_the_election_too_unless_a_flag_overrules_it() {
        let departs = |args: &[String], fields: &str| {
            let config = format!("leaderElection: {{{fields}}}");
            let after = effective_settings(&Flags::parse(args), Some(config));
            leaves_election(Component::Scheduler, &Flags::parse(&[]), &after).is_some()
        };
        assert!(departs(&[], "leaderElect: false") && departs(&[], "resourceName: new"));
        assert!(!departs(&[], "leaderElect: true, resourceName: kube-scheduler"));
        assert!(!departs(&["--leader-elect=true".into()], "leaderElect: false"));
    }

    #[test]
    fn joining_the_election_setting_a_default_and_migrating_between_locks_pass() {
        let allowed = [
            ("=false", "=true"),
            ("=true", "-resource-name=kube-scheduler"),
            ("=true", "-lease-duration=30s"),
            ("-resource-lock=endpoints", "-resource-lock=endpointsleases"),
            ("-resource-lock=endpointsleases", "=true"),
        ];
        for (before, after) in allowed {
            assert_eq!(departs(before, after), None, "{before} to {after}");
        }
    }
}
