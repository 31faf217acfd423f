//! Whether the masters are configured alike, and whether this one runs what its files say.

use std::collections::{BTreeMap, BTreeSet};

use super::components::mirror_of;
use super::{Finding, api_unavailable};
use crate::change::{Component, Flags, Setting};
use crate::checks::{Check, CheckId, Verdict};
use crate::list;
use crate::manifest::{Container, is_expanded};
use crate::observe::control_plane::{MasterView, Observations};
use crate::plan::difference::ETCD_BOOTSTRAP_FLAGS;
use crate::plan::mask;
use crate::spelling::replace_word;

/// A container's values, keyed by `--FLAG` or by `image`.
type Values = BTreeMap<String, Vec<String>>;

pub fn evaluate(observed: &Observations) -> Vec<Finding> {
    vec![
        compare_masters(observed, |_, _| false).cluster_wide(),
        compare_processes_with_manifests(observed).on(&observed.masters[0]),
    ]
}

/// `is_left_out` is asked about each `--FLAG` and about `image`.
pub fn compare_masters(
    observed: &Observations,
    is_left_out: impl Fn(Component, &str) -> bool,
) -> Check {
    let mirrors = match &observed.pods {
        Ok(pods) => &pods.mirrors,
        Err(reason) => {
            return api_unavailable(CheckId::Configuration, "the other masters' pods", reason);
        }
    };
    let (mut differences, mut unseen) = (Vec::new(), BTreeSet::new());
    for component in Component::CONTROL_PLANE {
        let Some(own) =
            observed.host.live_manifests.iter().find_map(|source| source.pod.container(component))
        else {
            continue;
        };
        let mut copies = vec![(&observed.masters[0], values(own))];
        for master in &observed.masters[1..] {
            match mirror_of(mirrors, component, master) {
                Some((_, container)) => copies.push((master, values(container))),
                None => _ = unseen.insert(&master.name),
            }
        }
        let names: BTreeSet<_> = copies.iter().flat_map(|(_, values)| values.keys()).collect();
        let differing = names
            .into_iter()
            .filter(|name| !is_left_out(component, name))
            .filter_map(|name| Some(format!("{component} {name}: {}", difference(name, &copies)?)));
        differences.extend(differing);
    }
    match (differences.len(), unseen.len()) {
        (0, 0) => Check::pass(CheckId::Configuration, "the masters have the same flags and images"),
        (0, _) => Check::new(
            CheckId::Configuration,
            Verdict::Unknown,
            format!("mirror pods of {} are missing", list(unseen)),
        )
        .next("Mirror pods can take up to 2 min to appear after a restart."),
        _ => Check::new(CheckId::Configuration, Verdict::Warn, "the masters differ")
            .evidence(differences)
            .next("`quorate sync` restores changes that have drifted, and `quorate sync --like MASTER` drafts a change for the rest."),
    }
}

fn values(container: &Container) -> Values {
    let flags = Flags::parse(&container.arguments().unwrap_or_default());
    let names = flags.names().filter(|name| !ETCD_BOOTSTRAP_FLAGS.contains(name));
    let entries = names.map(|name| (format!("--{name}"), flags.read(&Setting::Flag(name.into()))));
    entries.chain([("image".into(), vec![container.image.clone()])]).collect()
}

/// Each value with the masters that have it, unless only their own names and addresses differ.
fn difference(name: &str, copies: &[(&MasterView, Values)]) -> Option<String> {
    let written = |values: &Values| values.get(name).cloned().unwrap_or_default();
    let neutral = |(master, values): &(&MasterView, Values)| -> Vec<_> {
        let member = values.get("--name").into_iter().flatten().cloned();
        let node = master
            .node
            .iter()
            .flat_map(|n| n.addresses.iter().map(ToString::to_string).chain([n.name.clone()]));
        let own: Vec<_> =
            node.chain(member).chain([master.name.clone(), master.address.to_string()]).collect();
        written(values)
            .iter()
            .map(|value| {
                own.iter().fold(value.clone(), |value, own| replace_word(&value, own, "<own>"))
            })
            .collect()
    };
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    copies
        .iter()
        .for_each(|(master, values)| groups.entry(written(values)).or_default().push(&master.name));
    let alike = groups.len() == 1 || copies.iter().all(|copy| neutral(copy) == neutral(&copies[0]));
    let group = |(values, masters): (Vec<String>, _)| {
        format!("{} on {}", mask::values(name, &values), list(masters))
    };
    (!alike).then(|| groups.into_iter().map(group).collect::<Vec<_>>().join("; "))
}

fn compare_processes_with_manifests(observed: &Observations) -> Check {
    let (mut stale, mut unrendered) = (Vec::new(), Vec::new());
    for (&component, running) in &observed.host.running {
        let flags = |sources: &[crate::plan::Source]| {
            sources
                .iter()
                .find(|s| s.pod.container(component).is_some())
                .map(|s| s.pod.flags(component))
        };
        let line = |name: &str, file: &[String], process: &[String]| {
            let (file, process) = (mask::values(name, file), mask::values(name, process));
            format!("{component} --{name}: {file} in the file, {process} in the process")
        };
        let read = |file: &Flags, name: &str| {
            let [file, process] =
                [file, running].map(|flags| flags.read(&Setting::Flag(name.into())));
            (!file.iter().any(|value| is_expanded(value))).then_some((file, process))
        };
        // Where a script hides the arguments, there is nothing to compare.
        if let Some(live) =
            flags(&observed.host.live_manifests).filter(|live| !live.all().is_empty())
        {
            for name in live.names().chain(running.names()).collect::<BTreeSet<_>>() {
                stale.extend(
                    read(&live, name).filter(|(a, b)| a != b).map(|(a, b)| line(name, &a, &b)),
                );
            }
        }
        // Rendering adds arguments, and so only those of the template count.
        if let Some(template) = flags(&observed.host.templates) {
            for name in template.names() {
                let lacking =
                    read(&template, name).filter(|(a, b)| !a.iter().all(|value| b.contains(value)));
                unrendered.extend(lacking.map(|(a, b)| line(name, &a, &b)));
            }
        }
    }
    match (stale.len(), unrendered.len()) {
        (0, 0) => Check::pass(CheckId::Manifest, "the processes have the files' arguments"),
        (0, _) => Check::new(
            CheckId::Manifest,
            Verdict::Warn,
            "the template has an edit that is not in effect yet",
        )
        .evidence(unrendered)
        .next("It takes effect at the next restart. Apply it with quorate, or remove it."),
        _ => Check::new(
            CheckId::Manifest,
            Verdict::Fail,
            "a running process does not match its manifest",
        )
        .evidence(stale)
        .next("The kubelet may be about to restart it. If not, see the kubelet's journal."),
    }
}
