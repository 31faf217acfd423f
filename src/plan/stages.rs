//! The order of restarts: each component only once what it depends on has been proven.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Facts, Plan, dependencies};
use crate::change::Component;
use crate::profile::Profile;

/// Components that restart together, and the files that are written for them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    pub restarts: BTreeSet<Component>,
    /// The restarted components, and all that go down with them.
    pub disrupts: BTreeSet<Component>,
    pub paths: BTreeSet<PathBuf>,
}

/// Groups the restarts into stages. Components in one pod share a stage, and so do all pods if the
/// profile has a command that restarts the node. Services come first, each by itself, and the
/// kubelet before all others. `facts` is the master with the plan.
pub fn order(plan: &Plan, facts: &Facts, profile: &Profile) -> Vec<Stage> {
    let mut stages = BTreeMap::<usize, Stage>::new();
    for &component in &plan.restarts {
        let (depth, disrupts, manifest) = match facts.source(component) {
            Ok(source) if !plan.services.contains_key(&component) => {
                let in_pod = source.pod.containers.iter().filter_map(|it| it.component);
                let together = in_pod.clone().filter(|it| plan.restarts.contains(it));
                let depth = together.map(|it| dependencies(it).len()).min();
                let by_command = profile.restart.iter().flat_map(|it| it.disrupts.iter().copied());
                (
                    2 + depth.filter(|_| profile.restart.is_none()).unwrap_or(0),
                    // The kubelet replaces a whole pod, whichever container changed.
                    with_dependants(in_pod.chain(by_command).collect()),
                    Some(source.path.clone()),
                )
            }
            _ if component == Component::Kubelet => (0, [component].into(), None),
            _ if has_one_etcd_server(facts) => (1, with_dependants([component].into()), None),
            _ => (1, [component].into(), None),
        };
        let stage = stages.entry(depth).or_default();
        stage.restarts.insert(component);
        stage.disrupts.extend(disrupts);
        stage.paths.extend(manifest);
    }
    let mut stages: Vec<_> = stages.into_values().collect();
    if stages.is_empty() && !plan.is_empty() {
        stages.push(Stage::default());
    }
    for edit in &plan.side_files {
        // Write a file in its first reader's stage, and remove one in its last reader's stage.
        let mut readers = stages.iter_mut().filter(|s| !s.restarts.is_disjoint(&edit.readers));
        let stage = if edit.after.is_some() { readers.next() } else { readers.last() };
        match stage {
            Some(stage) => stage.paths.insert(edit.path.clone()),
            None => stages[0].paths.insert(edit.path.clone()),
        };
    }
    stages
}

fn with_dependants(stopped: BTreeSet<Component>) -> BTreeSet<Component> {
    let goes_down = |component: &Component| {
        stopped.contains(component) || dependencies(*component).iter().any(|c| stopped.contains(c))
    };
    Component::CONTROL_PLANE.into_iter().filter(goes_down).collect()
}

/// Whether this master's apiserver has no other member to turn to.
fn has_one_etcd_server(facts: &Facts) -> bool {
    facts.pod(Component::Apiserver).is_ok_and(|pod| {
        let flags = facts.flags(pod, Component::Apiserver);
        flags.named("etcd-servers").flat_map(|flag| flag.entries()).count() < 2
    })
}
