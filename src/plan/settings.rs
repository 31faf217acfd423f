//! Reading and editing a component's settings, in whichever file each one is.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde_json::Value;

use super::footprint::values_as_written;
use super::{Error, Facts, FileEntry, Source, permissions};
use crate::change::field_path::Step;
use crate::change::flags::ACCUMULATING_FLAGS;
use crate::change::{Component, ConfigField, Edit, FieldPath, Setting, WantedField};
use crate::manifest::{self, NearMiss, Pod, document};
use crate::yaml;

impl Facts {
    /// A setting's values, in a form that is equal exactly when the component sees no difference.
    pub fn read(&self, component: Component, setting: &Setting) -> Vec<String> {
        match setting {
            Setting::Config(field) => {
                let value = field.path.get(&self.document(component, field)).cloned();
                Vec::from_iter(value.map(|mut value| {
                    value.sort_all_objects();
                    value.to_string()
                }))
            }
            Setting::Permissions(path) => Vec::from_iter(permissions::describe(self, path)),
            _ => self.pod(component).map(|pod| pod.read(component, setting)).unwrap_or_default(),
        }
    }

    /// A kubeadm patch adds a flag after kubeadm's own, and the last one wins.
    pub fn effective(&self, component: Component, setting: &Setting) -> Vec<String> {
        last_wins(setting, self.read(component, setting))
    }

    /// A setting's values, in the form that an edit takes.
    pub fn as_written(&self, component: Component, setting: &Setting) -> Vec<String> {
        match setting {
            Setting::Config(field) => {
                let document = self.document(component, field);
                let position = field.path.position(&document).map(|index| index.to_string());
                field
                    .path
                    .get(&document)
                    .map(Value::to_string)
                    .into_iter()
                    .chain(position)
                    .collect()
            }
            Setting::Permissions(path) => Vec::from_iter(permissions::as_written(self, path)),
            _ => self
                .pod(component)
                .map(|it| values_as_written(it, component, setting))
                .unwrap_or_default(),
        }
    }

    /// Every setting that `edit` sets or removes on this master.
    pub fn settings(&self, edit: &Edit) -> Result<Vec<Setting>, Error> {
        let (pod, named) = (self.pod(edit.component)?, edit.settings.keys().cloned());
        let mut settings =
            if pod.is_service() { Vec::new() } else { manifest::settings(pod, edit) };
        settings.extend(named.filter(|setting| pod.is_service() || !setting.is_in_pod()));
        Ok(settings)
    }

    /// Names that the edit removes, and that are probably mistyped.
    pub(super) fn near_misses(&self, edit: &Edit) -> Result<Vec<NearMiss>, Error> {
        let mut misses = self.pod(edit.component)?.near_misses(edit);
        for (field, _) in edit.config_fields().filter(|(_, values)| values.is_empty()) {
            let (document, steps) = (self.document(edit.component, field), &field.path.0);
            misses.extend((0..steps.len()).find_map(|depth| {
                let parent = FieldPath(steps[..depth].to_vec()).get(&document)?;
                let (kind, name, present) = match &steps[depth] {
                    Step::Key(key) => {
                        ("field", key, parent.as_object()?.keys().map(String::as_str).collect())
                    }
                    Step::Entry { key, value } => {
                        let key = FieldPath::dotted(key);
                        let names =
                            parent.as_array()?.iter().filter_map(|it| key.get(it)?.as_str());
                        ("entry", value, Vec::from_iter(names))
                    }
                };
                NearMiss::of(edit.component, kind, name, &present).filter(|miss| miss.is_typo)
            }));
        }
        Ok(misses)
    }

    /// Makes the edit, apart from its side files. Returns the paths of the files other than
    /// manifests that hold its settings.
    pub fn edit(&mut self, edit: &Edit) -> Result<Vec<PathBuf>, Error> {
        let (component, is_service) = (edit.component, self.pod(edit.component)?.is_service());
        let mut paths = if is_service {
            self.edit_service(edit)?
        } else {
            let Source { path, text, .. } = self.source(component)?;
            let text = manifest::edit(text, std::slice::from_ref(edit))
                .map_err(|source| Error::Edit { path: path.clone(), source })?;
            self.put_manifest(&path.clone(), text)?;
            Vec::new()
        };
        let mut documents = IndexMap::<_, Vec<_>>::new();
        for (field, values) in edit.config_fields() {
            if !(is_service && field.is_in_main_config()) {
                let path = self.document_path(component, field)?;
                documents.entry(path).or_default().push(field.wanted(values));
            }
        }
        for (path, fields) in documents {
            self.edit_document(component, &path, &fields)?;
            paths.push(path);
        }
        paths.extend(permissions::edit(self, edit)?);
        Ok(paths)
    }

    pub(super) fn put_manifest(&mut self, path: &Path, text: String) -> Result<(), Error> {
        if let Some(source) = self.sources.iter_mut().find(|it| it.path == path && it.text != text)
        {
            source.pod =
                Pod::parse(&text).map_err(|source| Error::Edit { path: path.into(), source })?;
            source.text = text;
        }
        Ok(())
    }

    fn edit_service(&mut self, edit: &Edit) -> Result<Vec<PathBuf>, Error> {
        let component = edit.component;
        let writes = self.service(component)?.definition.edit(&*self.disk, edit);
        let writes = writes.map_err(|reason| Error::Service { component, reason })?;
        let written = writes.into_iter().map(|(path, text)| self.entry_with(&path, text, 0));
        let written: Vec<_> = written.collect::<Result<_, _>>()?;
        let paths = written.iter().map(|(path, _)| path.clone()).collect();
        self.write(written.into_iter().collect());
        Ok(paths)
    }

    fn edit_document(
        &mut self,
        component: Component,
        path: &Path,
        fields: &[WantedField],
    ) -> Result<(), Error> {
        let refuse = |reason: String| Error::SideFile { path: path.into(), reason };
        let sets = |key| fields.iter().any(|it| it.path.first_key() == key && it.value.is_some());
        let text = match super::side::read_text(&*self.disk, path).map_err(refuse)? {
            Some(text) => text,
            None if fields.iter().all(|field| field.value.is_none()) => return Ok(()),
            None if sets("apiVersion") && sets("kind") => new_document(path).into(),
            None => {
                let reason = "it does not exist; to create it, set its apiVersion and kind too";
                return Err(refuse(reason.into()));
            }
        };
        let text = document::edit(&text, fields).map_err(refuse)?;
        let written = self.entry_with(path, text, self.user(component))?;
        self.write([written].into());
        Ok(())
    }

    /// The file with another text. Only `owner` can read a new one.
    fn entry_with(
        &self,
        path: &Path,
        text: Option<String>,
        owner: u32,
    ) -> Result<(PathBuf, Option<FileEntry>), Error> {
        let refuse = |reason| Error::SideFile { path: path.into(), reason };
        let real = self.disk.resolve(path).map_err(refuse)?;
        let old = self.disk.read_entry(&real).map_err(refuse)?;
        let old = old.unwrap_or(FileEntry { content: None, mode: 0o600, uid: owner, gid: 0 });
        Ok((real, text.map(|text| FileEntry { content: Some(text.into()), ..old })))
    }

    /// The document that has the field. Null if it cannot be read.
    fn document(&self, component: Component, field: &ConfigField) -> Value {
        if let Some(service) = self.service(component).ok().filter(|_| field.is_in_main_config()) {
            return service.launch.config.clone();
        }
        self.document_path(component, field).map_or(Value::Null, |path| self.document_at(&path))
    }

    pub(super) fn document_at(&self, path: &Path) -> Value {
        let text = super::side::read_text(&*self.disk, path).ok().flatten();
        yaml::read(&text.unwrap_or_default()).unwrap_or_default()
    }

    /// Where the field's file is on the host, with links resolved.
    pub fn document_path(
        &self,
        component: Component,
        field: &ConfigField,
    ) -> Result<PathBuf, Error> {
        let refuse = |reason| Error::Refused(vec![reason]);
        let path = match &*field.file {
            path if path.starts_with('/') => path.into(),
            flag => self.file_named_by(component, flag).map_err(refuse)?,
        };
        self.disk.resolve_allowed(&path).map_err(|reason| Error::SideFile { path, reason })
    }

    /// The host path of the file that a flag names.
    pub fn file_named_by(&self, component: Component, flag: &str) -> Result<PathBuf, String> {
        let pod = self.pod(component).map_err(|error| error.to_string())?;
        let flags = self.flags(pod, component);
        let named = flags.last(flag).filter(|path| !path.is_empty());
        let named =
            named.ok_or(format!("{component} has no --{flag}, so there is no file to edit"))?;
        let on_host = pod.container(component).and_then(|it| pod.host_path(it, named));
        on_host.ok_or(format!("--{flag} of {component} names {named}, which is not on the host"))
    }
}

/// What a new file starts as, before its apiVersion and kind are set.
fn new_document(path: &Path) -> &'static str {
    match path.extension().is_some_and(|end| end == "json") {
        true => "{\n  \"apiVersion\": \"v1\",\n  \"kind\": \"None\"\n}\n",
        false => "apiVersion: v1\nkind: None\n",
    }
}

pub(super) fn last_wins(setting: &Setting, mut values: Vec<String>) -> Vec<String> {
    if matches!(setting, Setting::Flag(name) if !ACCUMULATING_FLAGS.contains(&name.as_str())) {
        values.drain(..values.len().saturating_sub(1));
    }
    values
}
