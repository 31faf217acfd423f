//! The order of restarts: each component only once what it depends on has been proven.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{SideEdit, Source, dependencies};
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

/// Groups the restarts into stages. Components in one pod share a stage, and so do all components
/// if the profile has a command that restarts the node.
pub fn order(
    restarts: &[(Component, &Source)],
    side: &[SideEdit],
    profile: &Profile,
) -> Vec<Stage> {
    let mut stages = BTreeMap::<usize, Stage>::new();
    for (component, source) in restarts {
        let together = restarts.iter().filter(|(_, other)| other.path == source.path);
        let depth = together.map(|(component, _)| dependencies(*component).len()).min();
        let stage =
            stages.entry(depth.filter(|_| profile.restart.is_none()).unwrap_or(0)).or_default();
        stage.restarts.insert(*component);
        stage.disrupts.extend(disrupted(source, profile));
        stage.paths.insert(source.path.clone());
    }
    let mut stages: Vec<_> = stages.into_values().collect();
    for edit in side {
        // Write a file in its first reader's stage, and remove one in its last reader's stage.
        let mut readers = stages.iter_mut().filter(|s| !s.restarts.is_disjoint(&edit.readers));
        let stage = if edit.after.is_some() { readers.next() } else { readers.last() };
        stage.into_iter().for_each(|stage| _ = stage.paths.insert(edit.path.clone()));
    }
    stages
}

/// The kubelet replaces a whole pod, whichever container changed.
fn disrupted(source: &Source, profile: &Profile) -> impl Iterator<Item = Component> {
    let mut stopped: BTreeSet<_> =
        source.pod.containers.iter().filter_map(|c| c.component).collect();
    stopped.extend(profile.restart.iter().flat_map(|restart| &restart.disrupts));
    Component::ALL.into_iter().filter(move |component| {
        stopped.contains(component) || dependencies(*component).iter().any(|c| stopped.contains(c))
    })
}
