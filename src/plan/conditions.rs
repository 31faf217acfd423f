//! Which of a change's edits are made on one master, given what is set there.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::{Error, Facts, mask};
use crate::change::file::{ConditionFile, EditFile, SideFileFile, VolumeFile};
use crate::change::{Change, Component, Edit, Flags, NodeValues, Setting};
use crate::manifest::{self, Pod, etcd_variable, has_placeholder};

/// What conditions are evaluated against.
pub enum ConditionContext<'a> {
    Master(&'a Facts),
    /// Manifests only, with no processes or host files to inspect.
    Pods(Vec<&'a Pod>, &'a NodeValues),
}

#[derive(Debug, Default)]
pub struct Resolved {
    pub edits: Vec<Edit>,
    /// Messages that say what is left unchanged, and why.
    pub kept: Vec<String>,
    /// The edits that are skipped, as (component, edit index).
    pub exempt: BTreeSet<(Component, usize)>,
    pub refusals: Vec<String>,
}

impl Resolved {
    pub fn unless_refused(self) -> Result<Self, Error> {
        if self.refusals.is_empty() { Ok(self) } else { Err(Error::Refused(self.refusals)) }
    }
}

impl ConditionContext<'_> {
    pub fn resolve(&self, change: &Change) -> Result<Resolved, Error> {
        let change = change.for_node(match self {
            Self::Master(facts) => &facts.node,
            Self::Pods(_, node) => node,
        })?;
        let (mut resolved, mut made) = (Resolved::default(), Vec::new());
        for (index, file) in change.written_edits().iter().enumerate() {
            // An unreadable manifest must not be mistaken for one that lacks the flag.
            if let Self::Master(facts) = self
                && file.is_conditional()
            {
                if facts.skips(file.component, file.if_present) {
                    made.extend(file.refuse.is_none().then(|| file.clone()));
                    continue;
                }
                facts.pod(file.component)?;
            }
            let first_met = |conditions| self.first_met(file.component, conditions);
            if !file.only_if.is_empty() && first_met(&file.only_if)?.is_none() {
                resolved.exempt.extend(file.refuse.is_none().then_some((file.component, index)));
                continue;
            }
            match (first_met(&file.unless)?, &file.refuse) {
                (None, Some(reason)) => resolved.refusals.push(reason.trim_end().into()),
                (Some(_), Some(_)) => {}
                (None, None) if file.unless.is_empty() => made.push(file.clone()),
                (None, None) => {
                    made.push(self.without_existing_files(file.clone(), &mut resolved.kept))
                }
                (Some((condition, found)), None) => {
                    let edit = Edit::merge([file])?.remove(0);
                    match self.if_already_applied(file, &edit) {
                        Some(file) => {
                            made.push(self.without_existing_files(file, &mut resolved.kept))
                        }
                        None => {
                            resolved.kept.push(skipped_edit_message(&edit, condition, &found));
                            resolved.exempt.insert((file.component, index));
                        }
                    }
                }
            }
        }
        resolved.edits = Edit::merge(&made)?;
        Ok(resolved)
    }

    /// The first condition that is met, and a description of what meets it.
    fn first_met<'c>(
        &self,
        component: Component,
        conditions: &'c [ConditionFile],
    ) -> Result<Option<(&'c ConditionFile, String)>, Error> {
        for condition in conditions {
            let flag = self.flag_that_passes(component, condition)?;
            let file = condition.file.as_deref().and_then(|pattern| self.matching_file(pattern));
            if flag.is_some() != condition.flags.is_empty()
                && file.is_some() == condition.file.is_some()
            {
                return Ok(flag.or(file).map(|found| (condition, found)));
            }
        }
        Ok(None)
    }

    fn flag_that_passes(
        &self,
        component: Component,
        condition: &ConditionFile,
    ) -> Result<Option<String>, Error> {
        let test = condition.value_test()?;
        for flag in condition.flags.iter().map(|flag| flag.trim_start_matches('-')) {
            let Some(value) = self.value(component, flag) else { continue };
            if has_placeholder(&value) && !test.accepts_any_value() {
                return Err(Error::UnresolvedPlaceholder { component, flag: flag.into() });
            } else if test.passes(&value) {
                let value = mask::values(&format!("--{flag}"), &[value]);
                return Ok(Some(format!("{component} has --{flag}={value}")));
            }
        }
        Ok(None)
    }

    fn matching_file(&self, pattern: &str) -> Option<String> {
        let Self::Master(facts) = self else { return None };
        let pattern = PathBuf::from_iter(Path::new(pattern).components());
        let fits = |path: &&PathBuf| match pattern.to_string_lossy().strip_suffix('*') {
            Some(start) => path.to_string_lossy().starts_with(start),
            None => **path == pattern,
        };
        let children = facts.disk.children(pattern.parent()?);
        children.iter().filter(fits).min().map(|path| format!("{} exists", path.display()))
    }

    fn pod(&self, component: Component) -> Option<&Pod> {
        match self {
            Self::Master(facts) => facts.pod(component).ok(),
            Self::Pods(pods, _) => pods.iter().copied().find(|p| p.container(component).is_some()),
        }
    }

    /// The flag's effective value, wherever it is set. An empty value counts as unset.
    fn value(&self, component: Component, flag: &str) -> Option<String> {
        let of = |flags: &Flags| {
            let values: Vec<_> = flags.effective(flag).iter().map(|f| f.value.as_str()).collect();
            Some(values.join(",")).filter(|value| !value.is_empty())
        };
        let (pod, is_etcd) = (self.pod(component)?, component == Component::Etcd);
        // The editor repairs a mistyped argument, so what it was meant to say counts.
        let meant = pod.typos(component).into_iter().flat_map(|typo| typo.intended);
        if let Some(value) = meant.filter(|meant| meant.name == flag).find_map(|meant| meant.value)
        {
            return Some(value);
        }
        let variable = pod.etcd_setting(flag).filter(|_| is_etcd);
        let Self::Master(facts) = self else { return of(&pod.flags(component)).or(variable) };

        let process = facts.processes(component).min_by_key(|process| process.age);
        let inherited = process.and_then(|process| process.environment.get(&etcd_variable(flag)));
        let inherited = inherited.filter(|value| is_etcd && !value.is_empty()).cloned();
        let written = of(&facts.flags(pod, component)).or(variable).or(inherited.clone())?;
        let rendered = facts.kubelet_pods.iter().find(|pod| pod.container(component).is_some());
        match (has_placeholder(&written), process, rendered) {
            (true, Some(process), _) => of(&Flags::parse(&process.args)).or(inherited),
            (true, None, Some(rendered)) if !is_etcd => of(&rendered.flags(component)),
            _ => Some(written),
        }
    }

    /// Once applied, an edit often meets its own `unless`. It must still count then, or a lost
    /// mount would go unnoticed and an export would omit it. So if its flags already match, this
    /// returns a version of the edit that only adds missing volumes and files.
    fn if_already_applied(&self, file: &EditFile, edit: &Edit) -> Option<EditFile> {
        let pod = self.pod(edit.component)?;
        let container = pod.container(edit.component)?;
        let but_volumes = Edit { volumes: [].into(), ..edit.clone() };
        if edit.arguments().next().is_none()
            || edit.restart
            || !edit.arguments_match(&pod.flags(edit.component))
            || !manifest::fields_match(pod, &but_volumes)
        {
            return None;
        }
        let volume = |volume: &VolumeFile| {
            let host = Path::new(volume.host_path.as_deref()?);
            let at = volume.mount_path.as_ref().or(volume.host_path.as_ref())?;
            let is_below = |mount: &manifest::Mount| Path::new(&mount.mount_path).starts_with(at);
            let Some((mount, rest)) = container.mount_containing(at) else {
                return (!container.mounts.iter().any(is_below)).then(|| volume.clone());
            };
            let same = mount.name == volume.name
                && rest.as_os_str().is_empty()
                && pod.host_path(container, at)? == host;
            same.then(|| VolumeFile { read_only: None, path_type: None, ..volume.clone() })
        };
        let volumes = file.volumes.iter().map(volume).collect::<Option<_>>()?;
        let missing = |side: &&SideFileFile| !side.directory || self.read_side_file(side).is_none();
        let files = file.files.iter().filter(missing).cloned().collect();
        let config_files =
            if self.has_other_fields(edit) { Vec::new() } else { file.config_files.clone() };
        Some(EditFile { volumes, files, config_files, ..file.clone() })
    }

    /// Whether a field that the edit sets is there already, with another value.
    fn has_other_fields(&self, edit: &Edit) -> bool {
        let Self::Master(facts) = self else { return false };
        edit.config_fields().any(|(field, wanted)| {
            let found = facts.as_written(edit.component, &Setting::Config(field.clone()));
            !found.is_empty() && found.first() != wanted.first()
        })
    }

    /// Leaves out files that exist with other content: somebody wrote them, even if no flag refers
    /// to them now.
    fn without_existing_files(&self, mut file: EditFile, kept: &mut Vec<String>) -> EditFile {
        let parameter = file.unless.iter().find_map(|condition| condition.not_given.as_deref());
        file.files.retain(|side| {
            let found = self.read_side_file(side).and_then(|entry| entry.content);
            let spared =
                found.is_some() && found != side.text().ok().flatten().map(String::into_bytes);
            kept.extend(spared.then(|| {
                format!("{} exists, and stays as it is{}", side.path, how_to_set(parameter))
            }));
            !spared
        });
        file
    }

    /// An unreadable file gives `None` here, and planning refuses it later.
    fn read_side_file(&self, side: &SideFileFile) -> Option<super::FileEntry> {
        let Self::Master(Facts { disk, .. }) = self else { return None };
        disk.read_entry(&disk.resolve_allowed(Path::new(&side.path)).ok()?).ok()?
    }
}

fn skipped_edit_message(edit: &Edit, condition: &ConditionFile, found: &str) -> String {
    let flags = indexmap::IndexSet::<_>::from_iter(edit.settings.keys().filter_map(|s| s.flag()));
    let flags: Vec<_> = flags.iter().map(|flag| format!("--{flag}")).collect();
    let advice = how_to_set(condition.not_given.as_deref());
    match &flags[..] {
        [] => format!("{found}, so an edit is left out{advice}"),
        [flag] if found.contains(&format!(" {flag}=")) => format!("{found}, which stays{advice}"),
        _ => format!("{found}, so the edit of {} is left out{advice}", flags.join(", ")),
    }
}

fn how_to_set(parameter: Option<&str>) -> String {
    parameter.map(|name| format!("; to change that, give --param {name}=VALUE")).unwrap_or_default()
}
