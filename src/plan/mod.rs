//! Planning: a goal, a profile and facts about the host become the edits to make, what they
//! disrupt, and what the processes must show afterwards. Nothing here does I/O.

pub mod diff;
pub mod mask;
mod revert;
pub mod rewrite;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use crate::change::{Change, Component, Edit, Flags, Setting};
use crate::manifest::{self, Pod};
use crate::profile::Profile;
pub use revert::revert;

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
    #[error("cannot edit {}", .path.display())]
    Edit { path: PathBuf, source: manifest::Error },
    #[error("cannot revert: {0}")]
    Irreversible(String),
}

/// A manifest or template as it is on disk.
#[derive(Debug, Clone)]
pub struct Source {
    pub path: PathBuf,
    pub text: String,
    pub pod: Pod,
}

/// Arguments that rendering puts after a template's own.
#[derive(Debug, Clone)]
pub struct Appended {
    pub component: Component,
    pub origin: String,
    pub args: Vec<String>,
}

#[derive(Debug)]
pub struct Facts {
    /// The files that may be edited.
    pub sources: Vec<Source>,
    /// Why other files beside them could not be read as pods.
    pub unreadable: Vec<String>,
    pub appended: Vec<Appended>,
    /// The arguments of each running process.
    pub running: Vec<(Component, Vec<String>)>,
    pub version: Result<semver::Version, String>,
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
    pub expects: Vec<Expectation>,
    /// Components that must come back with other arguments.
    pub restarts: BTreeSet<Component>,
    /// Those, and all that go down with them.
    pub disrupts: BTreeSet<Component>,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.restarts.is_empty()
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

pub fn apply(change: &Change, profile: &Profile, facts: &Facts) -> Result<Plan, Error> {
    if change.when.kubernetes.is_some() {
        let name = || change.name.clone();
        let version = facts.version.as_ref();
        let version =
            version.map_err(|why| Error::NoVersion { name: name(), reason: why.clone() })?;
        change.when.check(version).map_err(|reason| Error::When { name: name(), reason })?;
    }
    let mut drafts = Drafts::new(facts);
    for edit in &change.edits {
        drafts.edit(edit)?;
        drafts.refuse_overrides(edit)?;
    }
    let settings = change
        .edits
        .iter()
        .flat_map(|edit| edit.wants().into_iter().map(|(setting, _)| (edit.component, setting)));
    drafts.into_plan(settings, profile)
}

impl Facts {
    fn source(&self, component: Component) -> Result<&Source, Error> {
        let mut holders = self.sources.iter().filter(|s| s.pod.container(component).is_some());
        let Some(first) = holders.next() else {
            let unreadable = self.unreadable.iter().map(|why| format!("\n{why}")).collect();
            return Err(Error::Absent { component, unreadable });
        };
        let same_pod = |other: &&Source| {
            other.path != first.path
                && (&other.pod.name, &other.pod.namespace)
                    == (&first.pod.name, &first.pod.namespace)
        };
        match holders.next().or_else(|| self.sources.iter().find(same_pod)) {
            Some(second) => Err(Error::Shadowed {
                component,
                first: first.path.clone(),
                second: second.path.clone(),
            }),
            None => Ok(first),
        }
    }

    fn appended_to(&self, component: Component) -> impl Iterator<Item = &Appended> {
        self.appended.iter().filter(move |appended| appended.component == component)
    }

    /// The flags that a process started from `pod` would have.
    fn flags(&self, pod: &Pod, component: Component) -> Flags {
        let mut args = pod.container(component).and_then(|c| c.arguments()).unwrap_or_default();
        args.extend(self.appended_to(component).flat_map(|appended| appended.args.clone()));
        Flags::parse(&args)
    }
}

/// The files as they are being edited.
struct Drafts<'a> {
    facts: &'a Facts,
    texts: BTreeMap<PathBuf, String>,
    /// Components whose own arguments were changed; a pod may hold others too.
    edited: BTreeSet<Component>,
}

impl<'a> Drafts<'a> {
    fn new(facts: &'a Facts) -> Self {
        Self { facts, texts: BTreeMap::new(), edited: BTreeSet::new() }
    }

    fn text<'s>(&'s self, source: &'s Source) -> &'s str {
        self.texts.get(&source.path).unwrap_or(&source.text)
    }

    fn flags(&self, component: Component) -> Result<Flags, Error> {
        let source = self.facts.source(component)?;
        let pod = Pod::parse(self.text(source))
            .map_err(|error| Error::Edit { path: source.path.clone(), source: error })?;
        Ok(self.facts.flags(&pod, component))
    }

    fn edit(&mut self, edit: &Edit) -> Result<(), Error> {
        let source = self.facts.source(edit.component)?;
        let text = manifest::edit(self.text(source), std::slice::from_ref(edit))
            .map_err(|error| Error::Edit { path: source.path.clone(), source: error })?;
        if text != self.text(source) {
            self.edited.insert(edit.component);
            self.texts.insert(source.path.clone(), text);
        }
        Ok(())
    }

    fn refuse_overrides(&self, edit: &Edit) -> Result<(), Error> {
        let component = edit.component;
        let flags = self.flags(component)?;
        for (setting, wanted) in edit.wants() {
            let sets_it = |a: &&Appended| !Flags::parse(&a.args).read(&setting).is_empty();
            if flags.read(&setting) != wanted
                && let Some(appended) = self.facts.appended_to(component).filter(sets_it).last()
            {
                return Err(Error::Overridden {
                    component,
                    setting,
                    origin: appended.origin.clone(),
                });
            }
        }
        Ok(())
    }

    fn into_plan(
        self,
        settings: impl Iterator<Item = (Component, Setting)>,
        profile: &Profile,
    ) -> Result<Plan, Error> {
        let mut plan = Plan { restarts: self.edited.clone(), ..Plan::default() };
        for (component, setting) in settings {
            let read = |flags: Flags| {
                Some(flags.read(&setting))
                    .filter(|values| !values.iter().any(|value| manifest::has_placeholder(value)))
            };
            let before = read(self.facts.flags(&self.facts.source(component)?.pod, component));
            let after = read(self.flags(component)?);
            plan.expects.push(Expectation { component, setting, before, after });
        }
        for component in Component::ALL {
            let expects = || plan.expects.iter().filter(|e| e.component == component);
            let matches = |(running, args): &(Component, Vec<String>)| {
                let flags = own_flags(profile, component, args);
                *running == component
                    && expects()
                        .all(|e| e.after.as_ref().is_none_or(|v| *v == flags.read(&e.setting)))
            };
            if expects().next().is_some() && !self.facts.running.iter().any(matches) {
                plan.restarts.insert(component);
            }
        }
        if !plan.is_empty() {
            plan.disrupts = self.disrupted_by(&plan.restarts, profile)?;
        }
        for source in &self.facts.sources {
            let after = self.text(source);
            if after != source.text {
                let (path, before) = (source.path.clone(), source.text.clone());
                plan.files.push(FileEdit { path, before, after: after.into() });
            }
        }
        Ok(plan)
    }

    fn disrupted_by(
        &self,
        restarts: &BTreeSet<Component>,
        profile: &Profile,
    ) -> Result<BTreeSet<Component>, Error> {
        let mut stopped: BTreeSet<_> =
            profile.restart.iter().flat_map(|restart| restart.disrupts.clone()).collect();
        for &component in restarts {
            // The kubelet replaces a whole pod, whichever container changed.
            let pod = &self.facts.source(component)?.pod;
            stopped.extend(pod.containers.iter().filter_map(|container| container.component));
        }
        let follows = |c: &Component| upstream(*c).iter().any(|needed| stopped.contains(needed));
        Ok(Component::ALL.into_iter().filter(|c| stopped.contains(c) || follows(c)).collect())
    }
}
