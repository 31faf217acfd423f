//! The files as they are being edited, and what follows from the edits.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::desired::DesiredChange;
use super::side::{FileEntry, SideFilePlan};
use super::{
    Error, Expectation, Facts, FileEdit, Intended, Origin, PermissionEdit, Plan, RunningProcess,
    stages, template_flags,
};
use crate::change::{Component, Edit, Field, Flags, Setting};
use crate::manifest;
use crate::profile::Profile;

pub struct Drafts<'a> {
    facts: &'a Facts,
    profile: &'a Profile,
    /// The master with the edits so far, apart from whole side files.
    pub edited: Facts,
    /// The files other than manifests that hold edited settings, with the components that read
    /// their content.
    files: BTreeMap<PathBuf, BTreeSet<Component>>,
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
            edited: facts.clone(),
            files: BTreeMap::new(),
            settings: Vec::new(),
            side_files: SideFilePlan::new(&*facts.disk),
            requested_restarts: BTreeSet::new(),
            hints: Vec::new(),
        }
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
        let is_permissions = |setting: &Setting| matches!(setting, Setting::Permissions(_));
        let contents = edit.part(|setting| !is_permissions(setting), |_| true);
        for path in self.edited.edit(&contents)? {
            self.files.entry(path).or_default().insert(edit.component);
        }
        if contents.settings.len() < edit.settings.len() {
            for path in self.edited.edit(&edit.part(is_permissions, |_| false))? {
                self.files.entry(path).or_default();
            }
        }
        Ok(())
    }

    /// Plans a mode and owner that the file had earlier.
    pub fn put_permissions(&mut self, path: &Path, entry: FileEntry) {
        self.files.entry(path.into()).or_default();
        self.edited.write([(path.into(), Some(entry))].into());
    }

    /// Adds the files with edited settings to the side files. Call it once whole files are planned.
    pub fn add_edited_files(&mut self) -> Result<(), Error> {
        for (path, readers) in self.files.iter().filter(|(_, readers)| !readers.is_empty()) {
            let refuse = |reason| Error::SideFile { path: path.clone(), reason };
            if self.side_files.contains(path) {
                return Err(refuse(
                    "it would be written whole, and edited field by field too".into(),
                ));
            }
            let is_defined_by = |facts: &Facts, reader: &Component| {
                let files = facts.service(*reader).into_iter().flat_map(|it| &it.launch.files);
                files.flat_map(|file| facts.disk.resolve(file)).any(|file| file == *path)
            };
            let is_service_file = [self.facts, &self.edited]
                .iter()
                .any(|facts| readers.iter().any(|reader| is_defined_by(facts, reader)));
            let after = self.edited.disk.read_entry(path).map_err(refuse)?;
            self.side_files.put_edited(path.clone(), after, readers.clone(), is_service_file)?;
        }
        Ok(())
    }

    /// A file whose content is written too gets its permissions in the same step.
    fn permissions(&mut self) -> Result<Vec<PermissionEdit>, Error> {
        let mut edits = Vec::new();
        for path in
            self.files.iter().filter(|(_, readers)| readers.is_empty()).map(|(path, _)| path)
        {
            let refuse = |reason| Error::SideFile { path: path.clone(), reason };
            let read = |facts: &Facts| facts.disk.read_entry(path).map_err(refuse);
            let (Some(old), Some(new)) = (read(self.facts)?, read(&self.edited)?) else { continue };
            let [before, after] = [&old, &new].map(super::Access::of);
            match self.side_files.get(path).filter(|it| it.before != it.after).cloned() {
                Some(mut edit) => {
                    edit.after = edit.after.map(|entry| after.given_to(entry));
                    self.side_files.put(edit);
                }
                None if before != after => {
                    edits.push(PermissionEdit { path: path.clone(), before, after })
                }
                None => {}
            }
        }
        Ok(edits)
    }

    pub fn refuse_overrides(&self, edit: &Edit) -> Result<(), Error> {
        let component = edit.component;
        let flags = self.facts.flags(self.edited.pod(component)?, component);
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
        let pod = self.edited.pod(edit.component)?;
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

    pub fn into_plan(mut self) -> Result<Plan, Error> {
        let mut plan = Plan { permissions: self.permissions()?, ..Plan::default() };
        plan.side_files = self.side_files.edits();
        let written = plan.side_files.iter().map(|edit| (edit.path.clone(), edit.after.clone()));
        let (facts, after) = (self.facts, self.edited.clone().with_files(written.collect()));
        for (component, setting) in self.settings.iter().cloned() {
            if !matches!(setting, Setting::Permissions(_)) {
                self.expect(&mut plan, &after, component, setting)?;
            }
        }
        // No setting shows that a mistyped argument has gone.
        for component in Component::CONTROL_PLANE {
            if let (Ok(old), Ok(new)) = (facts.source(component), after.source(component))
                && old.pod.typos(component).len() != new.pod.typos(component).len()
            {
                plan.renew(component, &new.pod);
            }
        }
        let is_rewritten = |it: &&Component| facts.pod(**it).ok() != after.pod(**it).ok();
        plan.reasons.extend(plan.restarts.iter().map(|component| match is_rewritten(&component) {
            true => format!("{component} takes its flags and its environment only when it starts"),
            false => format!("no process of {component} runs with these settings yet"),
        }));
        let requested = self.requested_restarts.difference(&plan.restarts);
        plan.reasons
            .extend(requested.map(|component| format!("a restart of {component} is asked for")));
        plan.forced_restarts.extend(&self.requested_restarts);
        plan.add_readers(self.side_files.all(), facts, &after);
        plan.add_drain(self.profile, facts, &after)?;
        // If no process is running, the kubelet starts one, and may do so in the same pod.
        plan.pod_replacements.retain(|c| facts.processes(*c).next().is_some());

        for (old, new) in facts.sources.iter().zip(&after.sources).filter(|(a, b)| a.text != b.text)
        {
            let (path, before) = (old.path.clone(), old.text.clone());
            plan.files.push(FileEdit { path, before, after: new.text.clone() });
        }
        let reloading = plan.reloads.first().map(|_| Component::Apiserver);
        for component in plan.restarts.iter().copied().chain(reloading) {
            plan.intended.insert(component, intended(facts, &after, component)?);
        }
        plan.stages = stages::order(&plan, &after, self.profile);
        plan.disrupts = plan.stages.iter().flat_map(|stage| stage.disrupts.clone()).collect();
        plan.hints = self.hints;
        Ok(plan)
    }

    /// Adds what the setting must be afterwards, and the restart that it takes. `new` is the master
    /// with the plan.
    fn expect(
        &self,
        plan: &mut Plan,
        new: &Facts,
        component: Component,
        setting: Setting,
    ) -> Result<(), Error> {
        let (facts, pod) = (self.facts, new.pod(component)?);
        let [before, after] = [facts, new].map(|facts| {
            let is_open = |value: &String| setting.is_in_pod() && manifest::has_placeholder(value);
            Some(facts.rendered(component, &setting)).filter(|values| !values.iter().any(is_open))
        });
        let edited = facts.read(component, &setting) != new.read(component, &setting);
        let expectation = Expectation { component, setting, before, after };
        let mut processes = facts.processes(component);
        if let Some(field) = expectation.setting.config() {
            // An edited file restarts its readers by itself.
            let service = facts.service(component).ok().filter(|_| field.is_in_main_config());
            let is_unread = |path: &PathBuf| facts.is_newer_than_process(path, component);
            if !edited && service.is_some_and(|it| it.launch.files.iter().any(is_unread)) {
                plan.renew(component, pod);
            }
        } else if edited || !processes.any(|p| self.process_matches(p, &expectation)) {
            plan.restarts.insert(component);
            // Arguments that hold a placeholder would not tell the old process from the new.
            let unseen = edited && (expectation.before.is_none() || expectation.after.is_none());
            if unseen || expectation.setting.field().is_some() || pod.is_service() {
                plan.renew(component, pod);
            }
        } else if !facts.processes(component).any(|p| self.runs_with(p, &expectation)) {
            // The kubelet may see no reason to replace the pod, so force a new process.
            plan.restarts.insert(component);
            plan.forced_restarts.insert(component);
        }
        plan.expects.push(expectation);
        Ok(())
    }

    /// Whether the process has the expected value. Arguments and environment are read from the
    /// process. Other fields must at least be in the pod that the kubelet was given.
    fn process_matches(&self, process: &RunningProcess, expectation: &Expectation) -> bool {
        let Expectation { component, setting, after: Some(after), .. } = expectation else {
            return true;
        };
        let given = || {
            if self.facts.services.contains_key(component) {
                return true;
            }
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
}

impl Plan {
    /// Restarts a component whose arguments may stay the same.
    fn renew(&mut self, component: Component, pod: &manifest::Pod) {
        self.restarts.insert(component);
        match pod.has_fixed_uid() || pod.is_service() {
            true => self.forced_restarts.insert(component),
            false => self.pod_replacements.insert(component),
        };
    }
}

fn intended(facts: &Facts, after: &Facts, component: Component) -> Result<Intended, Error> {
    let (was, pod) = (facts.pod(component)?, after.pod(component)?);
    let (old, flags) = (facts.flags(was, component), facts.flags(pod, component));
    let differs = |name: &&str| {
        let flag = Setting::Flag((*name).into());
        old.read(&flag) != flags.read(&flag)
    };
    let changed = old.names().chain(flags.names()).filter(differs).map(Into::into).collect();
    let services = facts.service(component).ok().zip(after.service(component).ok());
    let launches = services.map(|(old, new)| [old.launch.clone(), new.launch.clone()]);
    Ok(Intended { old_pod: was.clone(), pod: pod.clone(), flags, changed, launches })
}
