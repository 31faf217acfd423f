//! Planning: a goal, a profile and facts about the host become the edits to make, what they
//! disrupt, and what the processes must show afterwards. It sees the host only through `Facts`.

mod conditions;
mod container;
pub mod diff;
mod drafts;
pub mod drift;
pub mod encryption;
mod facts;
mod harmless;
pub mod kubeadm;
pub mod mask;
mod overruled;
mod passes;
mod revert;
pub mod rewrite;
pub mod secrets;
mod side;
mod stages;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use ring::digest::{Context, SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::change::{self, Change, Component, Flags, Setting};
use crate::manifest::{self, NearMiss, Pod};
use crate::profile::Profile;
pub use conditions::{Current, Resolved};
pub use container::{Limits, RunningContainer, RunningMount};
use drafts::Drafts;
pub use facts::{Appended, Facts, Origin, Running, Source};
pub use passes::passes;
pub use revert::{Done, revert};
pub use side::{Disk, Entry, SideEdit};
pub use stages::Stage;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{name} does not apply here: {reason}")]
    When { name: String, reason: String },
    #[error("{name} depends on the Kubernetes version, which is unknown: {reason}")]
    NoVersion { name: String, reason: String },
    #[error("no static pod on this master runs {component}{unreadable}")]
    Absent { component: Component, unreadable: String },
    #[error(
        "{} and {} both define {component}, and the kubelet may run either; move the stray one out",
        .first.display(), .second.display()
    )]
    Shadowed { component: Component, first: PathBuf, second: PathBuf },
    #[error("{origin} sets {setting} for {component} and wins over the template; change it there")]
    Overridden { component: Component, setting: Setting, origin: String },
    #[error("{}", .0.join("\n"))]
    Refused(Vec<String>),
    #[error(
        "the change depends on --{flag} of {component}, for which the manifest has only a \
         placeholder; give the parameter that sets it, or plan on a master where it runs"
    )]
    Undecided { component: Component, flag: String },
    #[error("cannot edit {}", .path.display())]
    Edit { path: PathBuf, source: manifest::Error },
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

/// One setting's values on each side of a run: empty if it is absent, `None` if a placeholder
/// stands for it.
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
    pub side: Vec<SideEdit>,
    pub expects: Vec<Expectation>,
    /// Components that must come back changed.
    pub restarts: BTreeSet<Component>,
    /// Those of them whose pod changes in more than its arguments.
    pub replaces: BTreeSet<Component>,
    /// Those of them that need a new process even if their pod stays.
    pub renews: BTreeSet<Component>,
    /// All of them, and all that go down with them.
    pub disrupts: BTreeSet<Component>,
    /// The edits that a condition leaves out here, each by its component and its index.
    pub exempt: BTreeSet<(Component, usize)>,
    pub stages: Vec<Stage>,
    /// How each of `restarts` will be started.
    pub intended: BTreeMap<Component, Intended>,
    /// What the operator may not expect.
    pub hints: Vec<String>,
    pub near_misses: Vec<NearMiss>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Intended {
    pub was: Pod,
    pub pod: Pod,
    /// With what rendering adds. Placeholders are still in them.
    pub flags: Flags,
    /// The names of the flags that the edit adds, alters or removes.
    pub changed: BTreeSet<String>,
}

impl Intended {
    /// The old image and the new, if they differ.
    pub fn images(&self, component: Component) -> Option<(&str, &str)> {
        let [old, new] = [&self.was, &self.pod].map(|pod| pod.container(component));
        Some((&*old?.image, &*new?.image)).filter(|(old, new)| old != new)
    }
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.restarts.is_empty() && self.disrupts.is_empty()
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
        for SideEdit { path, before, after, .. } in &self.side {
            let [before, after] = [before, after].map(|entry| {
                let Entry { content, mode, uid, gid } = entry.as_ref()?;
                Some((
                    content.as_ref().map(|bytes| hex::encode(digest(&SHA256, bytes))),
                    mode,
                    uid,
                    gid,
                ))
            });
            hash.update(
                serde_json::json!([path.to_string_lossy(), before, after]).to_string().as_bytes(),
            );
        }
        self.renews.iter().for_each(|component| hash.update(component.name().as_bytes()));
        hex::encode(&hash.finish().as_ref()[..16])
    }
}

/// What a component on a master needs from that same master in order to work.
pub fn upstream(component: Component) -> &'static [Component] {
    match component {
        Component::Etcd => &[],
        Component::Apiserver => &[Component::Etcd],
        Component::ControllerManager | Component::Scheduler => {
            &[Component::Etcd, Component::Apiserver]
        }
    }
}

/// A rendered command line without what the profile always adds, so that it reads as the template.
pub fn own_flags(profile: &Profile, component: Component, args: &[String]) -> Flags {
    let mut args = args.to_vec();
    let always = profile.template.as_ref().and_then(|template| template.appends.get(&component));
    for added in always.into_iter().flatten() {
        if let Some(index) = args.iter().rposition(|arg| arg == added) {
            args.remove(index);
        }
    }
    Flags::parse(&args)
}

/// Where a placeholder stands for a value, the running process shows what it comes to, or that the
/// flag is left out.
pub fn rendered_args(template: &Flags, running: &Flags) -> Vec<String> {
    let args = template.names().flat_map(|name| {
        let open = template.named(name).any(|flag| manifest::has_placeholder(&flag.value));
        let known = if open { running } else { template };
        known.named(name).map(move |flag| format!("--{name}={}", flag.value))
    });
    args.collect()
}

pub fn apply(change: &Change, profile: &Profile, facts: &Facts) -> Result<Plan, Error> {
    if change.when.kubernetes.is_some() {
        let name = || change.name.clone();
        let version = facts.version.as_ref();
        let version =
            version.map_err(|why| Error::NoVersion { name: name(), reason: why.clone() })?;
        change.when.check(version).map_err(|reason| Error::When { name: name(), reason })?;
    }
    let resolved = Current::Master(facts).resolve(change)?;
    let Resolved { mut edits, kept, exempt, .. } = resolved.unless_refused()?;
    let mut drafts = Drafts::new(facts, profile);
    drafts.hints = kept;
    let passed_over = |edit: &change::Edit| edit.if_present && facts.surely_lacks(edit.component);
    // A change that is all passed over is refused for its first component.
    if !change.edits.iter().all(passed_over) {
        let skipped = edits.extract_if(.., |edit| passed_over(edit)).map(|edit| edit.component);
        drafts
            .hints
            .extend(skipped.map(|c| format!("no pod here runs {c}, so its edit is passed over")));
    }
    let mut near_misses = Vec::new();
    for edit in &edits {
        let (component, pod) = (edit.component, drafts.current(edit.component)?.pod.clone());
        drafts.edit(edit)?;
        near_misses.extend(pod.near_misses(edit));
        near_misses.extend(mistyped_side_files(edit, &*facts.disk));
        drafts.settings.extend(manifest::settings(&pod, edit).into_iter().map(|s| (component, s)));
        drafts.asked.extend(edit.restart.then_some(component));
        drafts.refuse_overrides(edit)?;
        drafts.refuse_hidden_files(edit)?;
        for (path, file) in &edit.files {
            drafts.sides.want((component, facts.user(component)), path, file.as_ref())?;
        }
    }
    drafts.sides.complete()?;
    overruled::refuse(&mut drafts, facts, &edits)?;
    Ok(Plan { near_misses, exempt, ..drafts.into_plan()? })
}

/// Side files to remove that are not there, beside one that is spelt like them.
fn mistyped_side_files(edit: &change::Edit, disk: &dyn Disk) -> Vec<NearMiss> {
    let miss = |path: &PathBuf| {
        let siblings = disk.children(disk.place(path).ok()?.parent()?);
        let names = siblings.iter().filter_map(|sibling| sibling.file_name()?.to_str());
        let is_edited = |name: &str| edit.files.contains_key(&path.with_file_name(name));
        let own = path.file_name()?.to_str()?;
        // An editor's backup outlives the file.
        let names = names.filter(|name| *name == own || !is_edited(name) && !name.ends_with('~'));
        NearMiss::of(edit.component, "side file", own, &Vec::from_iter(names))
    };
    let absent = edit.files.iter().filter(|(_, file)| file.is_none());
    absent.filter_map(|(path, _)| miss(path)).filter(|miss| miss.is_slip).collect()
}
