//! Converts a change file to validated types. Each error carries the key path of its cause.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::hash::Hash;

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::file::{
    ChangeFile, EditFile, FlagsFile, Pairs, ProbeFile, SideFileFile, Text, VolumeFile,
};
use super::flags::{FEATURE_GATES, takes_one_entry};
use super::rules::{self, one_line};
use super::{
    Body, Change, Component, Edit, Error, Field, Outcome, Setting, SideFile, Volume, When,
    distribute, each, passes, under, variables,
};

impl TryFrom<ChangeFile> for Change {
    type Error = Error;

    fn try_from(mut file: ChangeFile) -> Result<Self, Error> {
        under("name", rules::name("change name", &file.name))?;
        let description = file.description.as_deref().unwrap_or_default().replace('\n', "");
        under("description", one_line("description", &description))?;
        let range = file.when.kubernetes.clone().map(|Text(text)| text.try_into()).transpose();
        let when = When { kubernetes: under("when", under("kubernetes", range))? };
        let mut verify = Vec::new();
        each("verify", file.verify.iter().enumerate(), |_, outcome| {
            Outcome::try_from(outcome).map(|outcome| verify.push(outcome))
        })?;

        let mut edits = BTreeMap::new();
        each("edits", file.edits.iter().enumerate(), |_, written| {
            variables::check_node_values(written)?;
            written.check_conditions()?;
            if written.is_ruled_out() || written.refuse.is_some() {
                return Ok(());
            }
            let fresh = || Edit { if_present: true, ..Edit::new(written.component, [].into()) };
            let edit = edits.entry(written.component).or_insert_with(fresh);
            edit.add(written)?;
            if edit.is_empty() { Err(Error::EmptyEdit(edit.component)) } else { Ok(()) }
        })?;
        for (&component, edit) in &edits {
            if let Some(flag) = edit.flag_edited_in_two_ways() {
                let index = file.edits.iter().rposition(|edit| edit.component == component);
                let error = Error::FlagEditedTwoWays { component, flag: flag.into() };
                return Err(error.under(index.unwrap_or_default()).under("edits"));
            }
        }
        let passes = passes::compile(&file)?;
        distribute::check(&file)?;
        if edits.is_empty() && passes.is_empty() && file.reencrypt.is_empty() {
            return under("edits", Err(Error::NoEdits));
        }
        file.edits.retain(|edit| !edit.is_ruled_out());
        let name = file.name.clone();
        let edits = edits.into_values().collect();
        Ok(Change { name, when, edits, passes, verify, written: Box::new(file) })
    }
}

/// Edits of one component are merged, and must agree.
fn insert_unless_conflicting<K: Hash + Eq, V: PartialEq>(
    (component, what): (Component, impl Display),
    map: &mut IndexMap<K, V>,
    key: K,
    value: V,
) -> Result<(), Error> {
    if map.get(&key).is_some_and(|earlier| *earlier != value) {
        return Err(Error::Contradiction { component, what: what.to_string() });
    }
    map.insert(key, value);
    Ok(())
}

impl Edit {
    pub fn is_empty(&self) -> bool {
        self.settings.len() + self.probes.len() + self.volumes.len() + self.files.len() == 0
            && self.probe_host.is_none()
            && !self.restart
    }

    fn flag_edited_in_two_ways(&self) -> Option<&str> {
        let mut ways = BTreeMap::new();
        self.settings.keys().find_map(|setting| {
            let (flag, way) = (setting.flag()?, std::mem::discriminant(setting));
            (*ways.entry(flag).or_insert(way) != way).then_some(flag)
        })
    }

    pub(super) fn add(&mut self, file: &EditFile) -> Result<(), Error> {
        let component = self.component;
        self.if_present &= file.if_present;
        self.restart |= file.restart;
        under("flags", self.add_flags(&file.flags))?;
        each("featureGates", &file.feature_gates, |name, on| {
            self.add_setting(Setting::Gate(rules::GATE.check(name)?), on.map(|on| on.to_string()))
        })?;
        self.add_fields(file)?;
        self.add_config(file)?;

        let probes = file.probes.iter().map(|(kind, probe)| (json!(kind), probe));
        let probes = probes.map(|(kind, probe)| (kind.as_str().unwrap_or("").to_owned(), probe));
        each("probes", probes, |kind, written| {
            let patch = written.as_ref().map(probe).transpose()?;
            insert_unless_conflicting(
                (component, Field::Probe(kind.clone())),
                &mut self.probes,
                kind.clone(),
                patch,
            )
        })?;
        if let Some(host) = &file.probe_host {
            if variables::with_example_node(host).parse::<std::net::IpAddr>().is_err() {
                return under(
                    "probeHost",
                    Err(Error::malformed("address", host, "give an IP address")),
                );
            } else if self.probe_host.replace(host.clone()).is_some_and(|earlier| earlier != *host)
            {
                return Err(Error::Contradiction { component, what: "probeHost".into() });
            }
        }
        each("volumes", file.volumes.iter().enumerate(), |_, written| {
            let name = under("name", rules::VOLUME.check(&written.name))?;
            let what = (component, Field::Volume(name.clone()));
            insert_unless_conflicting(what, &mut self.volumes, name, volume(written)?)
        })?;
        each("files", file.files.iter().enumerate(), |_, written| {
            let path = under("path", rules::path(&written.path))?;
            insert_unless_conflicting(
                (component, &path),
                &mut self.files,
                (&path).into(),
                side_file(written)?,
            )
        })
    }

    pub(super) fn add_setting(
        &mut self,
        setting: Setting,
        values: impl IntoIterator<Item = String>,
    ) -> Result<(), Error> {
        let component = self.component;
        let values = values.into_iter().collect();
        insert_unless_conflicting(
            (component, &setting),
            &mut self.settings,
            setting.clone(),
            values,
        )
    }

    fn add_flags(&mut self, flags: &FlagsFile) -> Result<(), Error> {
        let value = |Text(text): &Text| one_line("value", text);
        each("set", &flags.set, |name, text| {
            let name = rules::flag(name)?;
            let text = value(text.as_ref().ok_or_else(|| Error::NoValue(name.clone()))?)?;
            self.add_setting(Setting::Flag(name), [text])
        })?;
        each("remove", flags.remove.iter().enumerate(), |_, name| {
            self.add_setting(Setting::Flag(rules::flag(name)?), None)
        })?;
        each("repeat", &flags.repeat, |name, texts| {
            let values: indexmap::IndexSet<_> =
                texts.iter().map(value).collect::<Result<_, _>>()?;
            if values.is_empty() || values.len() != texts.len() {
                return Err(Error::Invalid("list one or more values, each once".into()));
            }
            self.add_setting(Setting::Repeated(rules::flag(name)?), values)
        })?;
        let lists = [("addMembers", &flags.add_members), ("removeMembers", &flags.remove_members)];
        for ((section, lists), present) in lists.into_iter().zip([true, false]) {
            each(section, lists, |name, texts| {
                let flag = list_flag(name)?;
                let most = if takes_one_entry(&flag) { 1 } else { usize::MAX };
                texts.iter().flat_map(|Text(text)| text.splitn(most, ',')).try_for_each(|member| {
                    let (flag, member) = (flag.clone(), rules::MEMBER.check(member.trim())?);
                    self.add_setting(
                        Setting::Member { flag, member },
                        present.then(|| "true".into()),
                    )
                })
            })?;
        }
        each("keys", &flags.keys, |name, pairs| {
            let flag = list_flag(name)?;
            pairs.iter().try_for_each(|(key, text)| {
                let text = under(key, text.as_ref().map(value).transpose())?;
                if text.as_ref().is_some_and(|text| text.contains(',')) && !takes_one_entry(&flag) {
                    let message = "a comma in the value would start another key";
                    return under(key, Err(Error::Invalid(message.into())));
                }
                let setting = |key| Setting::Key { flag: flag.clone(), key };
                under(
                    key,
                    rules::KEY.check(key).and_then(|key| self.add_setting(setting(key), text)),
                )
            })
        })
    }

    fn add_fields(&mut self, file: &EditFile) -> Result<(), Error> {
        if let Some(image) = &file.image {
            let image = rules::IMAGE.check(image).map(|image| json!(image).to_string());
            under(
                "image",
                image.and_then(|image| self.add_setting(Setting::Field(Field::Image), [image])),
            )?;
        }
        self.add_pairs("env", &file.env, |name, text| {
            let name = rules::ENV.check(name)?;
            Ok((text.map(|text| json!({"name": name, "value": text})), Field::Env(name)))
        })?;
        self.add_pairs("labels", &file.labels, |key, text| {
            let value = text.map(|text| rules::LABEL_VALUE.check(text)).transpose()?;
            Ok((value.map(Value::String), Field::Label(rules::METADATA_KEY.check(key)?)))
        })?;
        self.add_pairs("annotations", &file.annotations, |key, text| {
            Ok((text.map(Into::into), Field::Annotation(rules::METADATA_KEY.check(key)?)))
        })?;
        let mut amounts = |section, pairs, field: fn(String) -> Field| {
            let added = self.add_pairs(section, pairs, |name, text| {
                let amount = text.map(rules::amount).transpose()?;
                Ok((amount.map(Value::String), field(rules::resource(name)?)))
            });
            under("resources", added)
        };
        amounts("requests", &file.resources.requests, Field::Request)?;
        amounts("limits", &file.resources.limits, Field::Limit)
    }

    fn add_pairs(
        &mut self,
        section: &str,
        pairs: &Pairs,
        read: impl Fn(&str, Option<&str>) -> Result<(Option<Value>, Field), Error>,
    ) -> Result<(), Error> {
        each(section, pairs, |name, text| {
            let (value, field) = read(name, text.as_ref().map(|Text(text)| text.as_str()))?;
            self.add_setting(Setting::Field(field), value.map(|value| value.to_string()))
        })
    }
}

fn list_flag(name: &str) -> Result<String, Error> {
    match rules::flag(name)? {
        flag if flag == FEATURE_GATES => {
            Err(Error::Invalid("single gates go under `featureGates`".into()))
        }
        flag => Ok(flag),
    }
}

/// Only the keys that were given, with ports as Kubernetes wants them.
fn probe(file: &ProbeFile) -> Result<Value, Error> {
    fn given(mapping: &mut serde_json::Map<String, Value>) {
        mapping.retain(|_, value| !value.is_null());
        mapping.values_mut().filter_map(Value::as_object_mut).for_each(given);
        if let Some(port) = mapping.get_mut("port")
            && let Some(number) = port.as_str().and_then(|text| text.parse::<i64>().ok())
        {
            *port = number.into();
        }
    }
    let handlers = [file.http_get.is_some(), file.tcp_socket.is_some(), file.exec.is_some()];
    if *file == ProbeFile::default() || handlers.into_iter().filter(|given| *given).count() > 1 {
        let message =
            "give a probe at least one key, and at most one of httpGet, tcpSocket and exec";
        return Err(Error::Invalid(message.into()));
    }
    let mut patch = json!(file);
    patch.as_object_mut().map(given);
    Ok(patch)
}

fn volume(file: &VolumeFile) -> Result<Option<Volume>, Error> {
    let host_path = match (&file.host_path, file.absent) {
        (Some(path), false) => under("hostPath", rules::path(path))?,
        (None, true) => return Ok(None),
        _ => return Err(Error::Invalid("a volume takes hostPath or `absent: true`".into())),
    };
    let mount_path = rules::path(file.mount_path.as_ref().unwrap_or(&host_path));
    let (read_only, path_type) = (file.read_only, file.path_type);
    Ok(Some(Volume {
        mount_path: under("mountPath", mount_path)?,
        host_path,
        read_only,
        path_type,
    }))
}

fn side_file(file: &SideFileFile) -> Result<Option<SideFile>, Error> {
    let body = match (file.text()?, &file.source, file.directory, file.absent) {
        (Some(text), None, false, false) if file.base64.is_none() => {
            content_of(&text, &file.secrets)?
        }
        _ if !file.secrets.is_empty() => {
            return Err(Error::Invalid("`secrets` can only be used with `content`".into()));
        }
        (Some(text), None, false, false) if file.content.is_none() => Body::Content(text),
        (None, Some(source), false, false) => Body::Source(source.into()),
        (None, None, true, false) => Body::Directory,
        (None, None, false, true) => return Ok(None),
        _ => {
            let message =
                "a file takes one of content, upload, source, `directory: true` and `absent: true`";
            return Err(Error::Invalid(message.into()));
        }
    };
    let secret = file.secret || !file.secrets.is_empty();
    let mode = file.mode.as_ref().map(|Text(text)| rules::mode(text, secret)).transpose();
    let owner = file.owner.as_ref().map(|Text(text)| rules::OWNER.check(text)).transpose();
    let (mode, owner) = (under("mode", mode)?, under("owner", owner)?);
    Ok(Some(SideFile { body, mode, owner, secret }))
}

fn content_of(content: &str, secrets: &BTreeMap<String, String>) -> Result<Body, Error> {
    let uses = content.split("${secret.").skip(1);
    let used: BTreeSet<_> = uses.map(|rest| rest.split_once('}').map(|(name, _)| name)).collect();
    let mut keys = BTreeMap::new();
    each("secrets", secrets, |name, path| {
        let placeholder = format!("${{secret.{name}}}");
        if !used.contains(&Some(name.as_str())) {
            return Err(Error::Invalid(format!("the content has no {placeholder}")));
        }
        keys.insert(placeholder, rules::path(path)?.into());
        Ok(())
    })?;
    match (used.len() > keys.len(), keys.is_empty()) {
        (true, _) => {
            Err(Error::Invalid("it uses a secret that `secrets` does not list".into())
                .under("content"))
        }
        (_, true) => Ok(Body::Content(content.into())),
        _ => Ok(Body::Template(content.into(), keys)),
    }
}
