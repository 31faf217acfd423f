//! The files as they are being edited, and what follows from the edits.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::desired::DesiredChange;
use super::side::{FileEntry, SideFilePlan};
use super::{
    Error, Expectation, Facts, FileEdit, Intended, Origin, Plan, RunningProcess, Source, stages,
    template_flags,
};
use crate::change::{Component, Edit, Field, Flags, Setting};
use crate::manifest::{self, Pod};
use crate::profile::Profile;

pub struct Drafts<'a> {
    facts: &'a Facts,
    profile: &'a Profile,
    edited: BTreeMap<PathBuf, Source>,
    /// Every setting that the run sets, even if it already has the wanted value.
    pub settings: Vec<(Component, Setting)>,
    pub side_files: SideFilePlan<'a>,
    /// Components to restart, whatever else happens.
    pub requested_restarts: BTreeSet<Component>,
    pub hints: Vec<String>,
}

impl<'a> Drafts<'a> {
    pub fn new(facts: &'a Facts, profile: &'a Profile) -> Self {
        Self {
            facts,
            profile,
            edited: BTreeMap::new(),
            settings: Vec::new(),
            side_files: SideFilePlan::new(&*facts.disk),
            requested_restarts: BTreeSet::new(),
            hints: Vec::new(),
        }
    }

    pub fn current(&self, component: Component) -> Result<&Source, Error> {
        let source = self.facts.source(component)?;
        Ok(self.edited.get(&source.path).unwrap_or(source))
    }

    /// The master with the manifests as they have been edited.
    pub fn facts(&self) -> Facts {
        let current = |source: &Source| self.edited.get(&source.path).unwrap_or(source).clone();
        Facts { sources: self.facts.sources.iter().map(current).collect(), ..self.facts.clone() }
    }

    /// Plans restoring the side files of a change in force. A file built from other files must
    /// match its recorded digest.
    pub fn restore_files(&mut self, desired: &DesiredChange, edit: &Edit) -> Result<(), Error> {
        let (facts, reader) = (self.facts, (edit.component, self.facts.user(edit.component)));
        for (path, file) in &edit.files {
            let refuse = |reason| Error::SideFile { path: path.clone(), reason };
            let real = facts.disk.resolve_allowed(path).map_err(refuse)?;
            let fits = |entry: Option<&FileEntry>| {
                file.as_ref()
                    .zip(entry)
                    .and_then(|(file, it)| desired.matches_file(path, file, it, facts))
            };
            let found = facts.disk.read_entry(&real).map_err(refuse)?;
            let has_its_mode = file.iter().zip(&found).all(|(file, it)| file.allows_mode(it.mode));
            if fits(found.as_ref()) == Some(true) && has_its_mode {
                continue;
            }
            self.side_files.want(reader, path, file.as_ref())?;
            if fits(self.side_files.after(&real).flatten()) == Some(false) {
                return Err(refuse(format!(
                    "its source file or key is not the one that {} was applied \
                     with; copy the source from a master where the change has not drifted",
                    desired.name()
                )));
            }
        }
        Ok(())
    }

    pub fn edit(&mut self, edit: &Edit) -> Result<(), Error> {
        let Source { path, text, .. } = self.current(edit.component)?;
        let text = manifest::edit(text, std::slice::from_ref(edit))
            .map_err(|source| Error::Edit { path: path.clone(), source })?;
        self.put(path.clone(), text)
    }

    pub fn put(&mut self, path: PathBuf, text: String) -> Result<(), Error> {
        let pod = Pod::parse(&text).map_err(|source| Error::Edit { path: path.clone(), source })?;
        self.edited.insert(path.clone(), Source { path, text, pod });
        Ok(())
    }

    pub fn refuse_overrides(&self, edit: &Edit) -> Result<(), Error> {
        let component = edit.component;
        let flags = self.facts.flags(&self.current(component)?.pod, component);
        let always = self.profile.template.as_ref().and_then(|t| t.appends.get(&component));
        for (setting, wanted) in edit.arguments() {
            let sets_it = |args: &[String]| !Flags::parse(args).read(setting).is_empty();
            let appended = self.facts.appended_to(component).filter(|a| sets_it(&a.args)).last();
            let origin = match appended.filter(|_| flags.read(setting) != *wanted) {
                Some(appended) => appended.origin.clone(),
                None if wanted.is_empty()
                    && setting.entry().is_some()
                    && always.is_some_and(|args| sets_it(args)) =>
                {
                    "the program that renders the template".into()
                }
                None => continue,
            };
            return Err(Error::Overridden { component, setting: setting.clone(), origin });
        }
        Ok(())
    }

    /// A file in one of the edit's volumes would never be read if another mount hid it.
    pub fn refuse_hidden_files(&self, edit: &Edit) -> Result<(), Error> {
        let pod = &self.current(edit.component)?.pod;
        let Some(container) = pod.container(edit.component) else { return Ok(()) };
        let written = edit.files.iter().filter(|(_, file)| file.is_some());
        for path in written.map(|(path, _)| path) {
            let seen_at = edit.volumes.values().flatten().filter_map(|volume| {
                let rest = path.strip_prefix(&volume.host_path).ok()?;
                Some(format!("{}/{}", volume.mount_path, rest.display()))
            });
            let is_hidden = |at: &String| pod.host_path(container, at).as_ref() != Some(path);
            let seen_at: Vec<_> = seen_at.collect();
            if let Some(at) = seen_at.first().filter(|_| seen_at.iter().all(is_hidden)) {
                let reason = format!("another mount hides {at}, so it would never be read");
                return Err(Error::SideFile { path: path.clone(), reason });
            }
        }
        Ok(())
    }

    pub fn into_plan(self) -> Result<Plan, Error> {
        let mut plan = Plan { forced_restarts: self.requested_restarts.clone(), ..Plan::default() };
        for (component, setting) in self.settings.iter().cloned() {
            let (old, new) = (&self.facts.source(component)?.pod, &self.current(component)?.pod);
            let [before, after] = [old, new].map(|pod| {
                Some(self.facts.read(pod, component, &setting))
                    .filter(|values| !values.iter().any(|value| manifest::has_placeholder(value)))
            });
            let edited = old.read(component, &setting) != new.read(component, &setting);
            let expectation = Expectation { component, setting, before, after };
            if edited
                || !self.facts.processes(component).any(|p| self.process_matches(p, &expectation))
            {
                plan.restarts.insert(component);
                // Arguments that hold a placeholder would not tell the old process from the new.
                let unseen =
                    edited && (expectation.before.is_none() || expectation.after.is_none());
                if unseen || expectation.setting.field().is_some() {
                    let renewed = if new.has_fixed_uid() {
                        &mut plan.forced_restarts
                    } else {
                        &mut plan.pod_replacements
                    };
                    renewed.insert(component);
                }
            } else if !self.facts.processes(component).any(|p| self.runs_with(p, &expectation)) {
                // The kubelet may see no reason to replace the pod, so force a new process.
                plan.forced_restarts.insert(component);
            }
            plan.expects.push(expectation);
        }
        // No setting shows that a mistyped argument has gone.
        for component in Component::ALL {
            let (Ok(old), Ok(new)) = (self.facts.source(component), self.current(component)) else {
                continue;
            };
            if old.pod.typos(component).len() != new.pod.typos(component).len() {
                plan.restarts.insert(component);
                let renewed = if new.pod.has_fixed_uid() {
                    &mut plan.forced_restarts
                } else {
                    &mut plan.pod_replacements
                };
                renewed.insert(component);
            }
        }
        plan.forced_restarts.extend(self.side_files.readers_to_restart(self.facts));
        plan.restarts.extend(&plan.forced_restarts);
        // If no process is running, the kubelet starts one, and may do so in the same pod.
        plan.pod_replacements.retain(|c| self.facts.processes(*c).next().is_some());

        for source in &self.facts.sources {
            if let Some(edited) = self.edited.get(&source.path).filter(|e| e.text != source.text) {
                let (path, before) = (source.path.clone(), source.text.clone());
                plan.files.push(FileEdit { path, before, after: edited.text.clone() });
            }
        }
        let mut manifests = Vec::new();
        for &component in &plan.restarts {
            plan.intended.insert(component, self.intended(component)?);
            manifests.push((component, self.facts.source(component)?));
        }
        plan.side_files = self.side_files.edits();
        plan.stages = stages::order(&manifests, &plan.side_files, self.profile);
        plan.disrupts = plan.stages.iter().flat_map(|stage| stage.disrupts.clone()).collect();
        plan.hints = self.hints;
        Ok(plan)
    }

    /// Whether the process has the expected value. Arguments and environment are read from the
    /// process. Other fields must at least be in the pod that the kubelet was given.
    fn process_matches(&self, process: &RunningProcess, expectation: &Expectation) -> bool {
        let Expectation { component, setting, after: Some(after), .. } = expectation else {
            return true;
        };
        let given = || {
            let mut pods =
                self.facts.kubelet_pods.iter().filter(|pod| pod.container(*component).is_some());
            pods.any(|pod| pod.read(*component, setting) == *after)
        };
        match (setting.field(), &after[..]) {
            (None, _) => {
                template_flags(self.profile, *component, &process.args).read(setting) == *after
            }
            (Some(Field::Env(name)), [value]) if !value.contains('$') => {
                process.environment.get(name) == Some(value) && given()
            }
            (Some(_), _) => given(),
        }
    }

    /// Whether a field that the kubelet was given has also reached the process.
    fn runs_with(&self, process: &RunningProcess, expectation: &Expectation) -> bool {
        let Expectation { component, setting, after, .. } = expectation;
        let (Some(field), Origin::Earlier(container)) = (setting.field(), &process.origin) else {
            return true;
        };
        match (field, after.as_deref()) {
            (Field::Env(name), Some([])) => !process.environment.contains_key(name),
            (Field::Env(name), Some([value])) => process.environment.get(name) == Some(value),
            _ => container.as_ref().is_some_and(|container| {
                self.facts.kubelet_pods.iter().any(|pod| container.proves(pod, *component, field))
            }),
        }
    }

    fn intended(&self, component: Component) -> Result<Intended, Error> {
        let (was, pod) = (&self.facts.source(component)?.pod, &self.current(component)?.pod);
        let (old, flags) = (self.facts.flags(was, component), self.facts.flags(pod, component));
        let differs = |name: &&str| {
            let flag = Setting::Flag((*name).into());
            old.read(&flag) != flags.read(&flag)
        };
        let changed = old.names().chain(flags.names()).filter(differs).map(Into::into).collect();
        Ok(Intended { old_pod: was.clone(), pod: pod.clone(), flags, changed })
    }
}
