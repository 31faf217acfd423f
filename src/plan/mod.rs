//! Planning: a goal, a profile and facts about the host become the edits to make, what they
//! disrupt, and what the processes must show afterwards. It sees the host only through `Facts`.

mod conditions;
mod container;
pub mod desired;
pub mod diff;
pub mod difference;
mod disruption;
mod drafts;
pub mod drift;
pub mod encryption;
mod facts;
pub mod footprint;
pub mod kubeadm;
pub mod mask;
mod overlay;
mod overruled;
mod passes;
mod permissions;
pub mod reload;
mod restore;
mod revert;
pub mod rewrite;
pub mod secrets;
pub mod service;
mod settings;
mod side;
mod stages;
#[cfg(test)]
pub mod tests;
mod update;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use crate::change::{self, Component, Flags, Setting};
use crate::manifest::{self, NearMiss, Pod};
use crate::profile::Profile;
pub use conditions::{ConditionContext, Resolved};
pub use container::{Limits, RunningContainer, RunningMount};
pub use facts::{Appended, Facts, Origin, RunningProcess, Source};
use footprint::Footprint;
pub use passes::passes;
pub use permissions::{Access, PermissionEdit};
pub use reload::{Reload, ReloadKind};
pub use restore::without_changes;
pub use revert::{AppliedEdits, revert};
use service::{Launch, ServiceRestart};
pub use side::{Disk, FileEntry, SideEdit, StoredEntry, read_text};
pub use stages::Stage;
pub use update::{rewrite_files, update};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{name} does not apply here: {reason}")]
    When { name: String, reason: String },
    #[error("{name} depends on the Kubernetes version, which is unknown: {reason}")]
    NoVersion { name: String, reason: String },
    #[error("no static pod on this master runs {component}{unreadable}")]
    Absent { component: Component, unreadable: String },
    #[error(
        "{} and {} both define {component}, and the kubelet may run either; move the extra file \
         out of the directory",
        .first.display(), .second.display()
    )]
    DuplicateManifest { component: Component, first: PathBuf, second: PathBuf },
    #[error("{origin} sets {setting} for {component} and wins over the template; change it there")]
    Overridden { component: Component, setting: Setting, origin: String },
    #[error("{}", .0.join("\n"))]
    Refused(Vec<String>),
    #[error(
        "the change depends on --{flag} of {component}, for which the manifest has only a \
         placeholder; give the parameter that sets it, or plan on a master where it runs"
    )]
    UnresolvedPlaceholder { component: Component, flag: String },
    #[error("cannot edit {}", .path.display())]
    Edit { path: PathBuf, source: manifest::Error },
    #[error("cannot edit {component}: {reason}")]
    Service { component: Component, reason: String },
    #[error("cannot write {}: {reason}", .path.display())]
    SideFile { path: PathBuf, reason: String },
    #[error(transparent)]
    Change(#[from] change::Error),
    #[error("cannot revert: {0}")]
    Irreversible(String),
}

#[derive(Debug, Clone, PartialEq)]
pub struct FileEdit {
    pub path: PathBuf,
    pub before: String,
    pub after: String,
}

/// One setting's values before and after a run: empty if it is absent, `None` if the value is a
/// placeholder.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Expectation {
    pub component: Component,
    pub setting: Setting,
    pub before: Option<Vec<String>>,
    pub after: Option<Vec<String>>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Plan {
    /// Only files whose bytes change.
    pub files: Vec<FileEdit>,
    pub side_files: Vec<SideEdit>,
    pub permissions: Vec<PermissionEdit>,
    pub expects: Vec<Expectation>,
    /// Components that must come back changed.
    pub restarts: BTreeSet<Component>,
    /// The restarted components whose pod changes in more than its arguments.
    pub pod_replacements: BTreeSet<Component>,
    /// The restarted components that need a new process even if their pod stays the same.
    pub forced_restarts: BTreeSet<Component>,
    /// The restarted components, and all that go down with them.
    pub disrupts: BTreeSet<Component>,
    /// The restarted components that systemd runs.
    pub services: BTreeMap<Component, ServiceRestart>,
    /// The files that the apiserver must read again without a restart.
    pub reloads: Vec<Reload>,
    pub drains: bool,
    /// Why the plan disrupts as much as it does.
    pub reasons: Vec<String>,
    /// The edits that a condition skips on this master, as (component, edit index).
    pub exempt: BTreeSet<(Component, usize)>,
    pub stages: Vec<Stage>,
    /// How each component that restarts or reloads will be started from now on.
    pub intended: BTreeMap<Component, Intended>,
    /// Notes on things that the operator may not expect.
    pub hints: Vec<String>,
    pub near_misses: Vec<NearMiss>,
    /// Why parts of a reverted change would remain on this master.
    pub not_reverted: Vec<String>,
    /// The footprint of each applied change, by name.
    pub footprints: BTreeMap<String, Footprint>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Intended {
    pub old_pod: Pod,
    pub pod: Pod,
    /// Includes the flags that rendering the template adds. Placeholders are not filled in.
    pub flags: Flags,
    /// The names of the flags that the edit adds, alters or removes.
    pub changed: BTreeSet<String>,
    /// For a service, before and after the plan.
    pub launches: Option<[Launch; 2]>,
}

impl Intended {
    /// The old image and the new, if they differ.
    pub fn images(&self, component: Component) -> Option<(&str, &str)> {
        let [old, new] = [&self.old_pod, &self.pod].map(|pod| pod.container(component));
        Some((&*old?.image, &*new?.image)).filter(|(old, new)| old != new)
    }
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.restarts.is_empty()
            && self.disrupts.is_empty()
            && self.side_files.is_empty()
            && self.permissions.is_empty()
    }

    /// Covers all that a reviewer approves: the bytes, what goes down, and the host commands.
    pub fn digest(&self, profile: &Profile) -> String {
        let files: Vec<_> =
            self.files.iter().map(|f| (f.path.to_string_lossy(), &f.before, &f.after)).collect();
        let command = profile.restart.as_ref().map(|restart| &restart.command);
        let approved =
            serde_json::json!([files, self.expects, self.disrupts, profile.agents.units, command]);
        let mut hash = Context::new(&SHA256);
        hash.update(approved.to_string().as_bytes());
        for SideEdit { path, before, after, .. } in &self.side_files {
            let [before, after] = [before, after].map(|entry| {
                let FileEntry { content, mode, uid, gid } = entry.as_ref()?;
                Some((content.as_deref().map(crate::sha256), mode, uid, gid))
            });
            hash.update(
                serde_json::json!([path.to_string_lossy(), before, after]).to_string().as_bytes(),
            );
        }
        for edit in &self.permissions {
            hash.update(
                format!("{} {} {}", edit.path.display(), edit.before, edit.after).as_bytes(),
            );
        }
        for service in self.services.values() {
            hash.update(format!("{service:?}").as_bytes());
        }
        self.forced_restarts.iter().for_each(|component| hash.update(component.name().as_bytes()));
        hex::encode(&hash.finish().as_ref()[..16])
    }
}

/// What a component on a master needs from that same master in order to work.
pub fn dependencies(component: Component) -> &'static [Component] {
    match component {
        Component::Etcd | Component::Kubelet => &[],
        Component::Apiserver => &[Component::Etcd],
        Component::ControllerManager | Component::Scheduler => {
            &[Component::Etcd, Component::Apiserver]
        }
    }
}

/// A rendered command line minus the flags that the profile always adds, so that it can be compared
/// with the template.
pub fn template_flags(profile: &Profile, component: Component, args: &[String]) -> Flags {
    let mut args = args.to_vec();
    let always = profile.template.as_ref().and_then(|template| template.appends.get(&component));
    for added in always.into_iter().flatten() {
        if let Some(index) = args.iter().rposition(|arg| arg == added) {
            args.remove(index);
        }
    }
    Flags::parse(&args)
}

/// The template's arguments as rendered. For a flag with a placeholder, the running process gives
/// the real value, or shows that the flag is omitted.
pub fn rendered_args(template: &Flags, running: &Flags) -> Vec<String> {
    let args = template.names().flat_map(|name| {
        let open = template.named(name).any(|flag| manifest::has_placeholder(&flag.value));
        let known = if open { running } else { template };
        known.named(name).map(move |flag| format!("--{name}={}", flag.value))
    });
    args.collect()
}
