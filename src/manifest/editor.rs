//! Applies edits to a manifest's text, and verifies that nothing else changed.

use std::collections::BTreeSet;

use super::command::{self, ArgumentPosition};
use super::draft::{Draft, MAX_STEPS, Refusal};
use super::pod::explain_template_error;
use super::volumes::{self, Conflict, Fields};
use super::{Container, Error, Pod, fields, has_template_markup, typos};
use crate::change::flags::canonical;
use crate::change::{Component, Edit, Field, Flags, Setting};
use crate::yaml::{self, split_bom};

/// Applies all of `edits` or none. If all are already applied, the text is returned unchanged.
pub fn edit(text: &str, edits: &[Edit]) -> Result<String, Error> {
    if text.contains('\r') && !text.contains('\n') {
        return Ok(edit(&text.replace('\r', "\n"), edits)?.replace('\n', "\r"));
    }
    let (bom, body) = split_bom(text);
    let (mut body, mut pod) = (body.to_string(), Pod::parse(text)?);
    for edit in edits {
        let index = find(&pod, edit.component)?;
        let draft = Draft::new(&body).map_err(|error| explain_template_error(&body, error))?;
        let place = index.to_string();
        let at = ["spec", "containers", &place];
        if let Some(word) = unrendered_word(&pod.containers[index], edit) {
            return Err(Error::Template {
                line: draft.line(&ArgumentPosition::find(&draft, &at, word).path(&at)),
            });
        }
        let edited =
            edit_container(draft, &pod, index, edit).map_err(|Refusal { line, reason }| {
                Error::Unsafe { line, component: edit.component, reason }
            })?;
        (body, pod) = edited.unwrap_or((body, pod));
        if bom.len() + body.len() > yaml::MAX_BYTES {
            let reason = format!("with this change, {}", yaml::Error::TooLarge);
            return Err(Error::Unsafe { line: 1, component: edit.component, reason });
        }
    }
    Ok(format!("{bom}{body}"))
}

/// Every setting that `edit` sets or removes in this pod.
pub fn settings(pod: &Pod, edit: &Edit) -> Vec<Setting> {
    let fields = pod.container(edit.component).and_then(|c| wanted_fields(pod, c, edit).ok());
    let fields = fields.unwrap_or_default().into_keys().map(Setting::Field);
    edit.arguments().map(|(setting, _)| setting.clone()).chain(fields).collect()
}

/// Whether `pod` already matches `edit`, ignoring the command-line arguments.
pub fn fields_match(pod: &Pod, edit: &Edit) -> bool {
    let holds = |(field, wanted): (&Field, &Option<serde_json::Value>)| {
        let meaning = |value| fields::normalised_value(field, value);
        pod.field(edit.component, field).map(meaning) == wanted.as_ref().map(meaning)
    };
    let wanted = pod.container(edit.component).and_then(|c| wanted_fields(pod, c, edit).ok());
    wanted.is_some_and(|wanted| wanted.iter().all(holds))
}

/// Returns `None` if the edited pod is equivalent to the old one, because the kubelet would restart
/// nothing for such an edit.
fn edit_container(
    mut draft: Draft,
    pod: &Pod,
    index: usize,
    edit: &Edit,
) -> Result<Option<(String, Pod)>, Refusal> {
    let (component, container, place) = (edit.component, &pod.containers[index], index.to_string());
    let at = ["spec", "containers", &place];
    let line = draft.line(&at);
    let refuse = |reason: String| Refusal { line, reason };

    let values: usize = edit.settings.values().map(|values| values.len().max(1)).sum();
    if values + edit.volumes.len() > MAX_STEPS {
        return Err(refuse(format!("it takes more than {MAX_STEPS} edits")));
    }
    let wanted = wanted_fields(pod, container, edit)
        .map_err(|(field, reason)| fields::refusal(&draft, index, &field, reason))?;
    command::edit(&mut draft, &at, container, edit)?;
    for (field, value) in &wanted {
        fields::write(&mut draft, index, field, value.as_ref())?;
    }

    let arguments = container.arguments().unwrap_or_default();
    let meant = Flags::parse(&typos::repaired(&arguments, edit).unwrap_or(arguments));
    let proven = draft.finish()?.and_then(|text| Some((Pod::parse(&text).ok()?, text)));
    let proven = proven.filter(|(after, _)| {
        after.index(component) == Some(index)
            && after.containers[index].arguments().is_some() == container.arguments().is_some()
            && only_edit_took_effect(edit, &meant, &after.flags(component))
    });
    let (after, text) = proven.ok_or_else(|| {
        refuse("the edited text would not read back as intended; edit it by hand".into())
    })?;
    let (old, new) = (pod.flags(component), after.flags(component));
    let differs = |setting: &Setting| match setting.field() {
        Some(_) => pod.read(component, setting) != after.read(component, setting),
        None => old.read(setting) != new.read(setting),
    };
    let changed: Vec<_> = settings(pod, edit).into_iter().filter(differs).collect();
    if let Some(fault) = after.validation_errors().difference(&pod.validation_errors()).next() {
        return Err(refuse(format!("with this change, {fault}")));
    }
    let mut flags = changed.iter().filter_map(Setting::flag).filter(|flag| *flag != "config-file");
    if let (Component::Etcd, Some(file), Some(flag)) =
        (component, after.etcd_setting("config-file"), flags.next())
    {
        return Err(refuse(format!(
            "it takes its settings from {file}, and would ignore --{flag}; change it there"
        )));
    }
    let is_repaired = after.typos(component).len() < pod.typos(component).len();
    Ok((!changed.is_empty() || is_repaired).then_some((text, after)))
}

fn wanted_fields(pod: &Pod, container: &Container, edit: &Edit) -> Result<Fields, Conflict> {
    let mut wanted = Fields::new();
    for (setting, values) in &edit.settings {
        let value = values.first().and_then(|json| serde_json::from_str(json).ok());
        wanted.extend(setting.field().map(|field| (field.clone(), value)));
    }
    for (kind, patch) in &edit.probes {
        let field = Field::Probe(kind.clone());
        let old = pod.field(edit.component, &field);
        wanted.insert(field, patch.as_ref().map(|patch| fields::patched_probe(old, patch)));
    }
    for (host, kind) in
        edit.probe_host.iter().flat_map(|host| super::Probe::KINDS.map(|kind| (host, kind)))
    {
        let field = Field::Probe(kind.into());
        let written = || pod.field(edit.component, &field).cloned();
        let Some(mut probe) = wanted.get(&field).cloned().unwrap_or_else(written) else { continue };
        if let Some(handler) =
            ["httpGet", "tcpSocket"].into_iter().find(|key| probe[key].is_object())
        {
            probe[handler]["host"] = host.clone().into();
            wanted.insert(field, Some(probe));
        }
    }
    wanted.extend(volumes::fields(pod, container, edit)?);
    Ok(wanted)
}

/// The index of the first argument with template markup. Markup is ignored in a flag that the edit
/// replaces or removes, since it may be a mistake being fixed, and in a value that the edit wrote.
fn unrendered_word(container: &Container, edit: &Edit) -> Option<usize> {
    let is_replaced = |word: &str| {
        let name = word.split_once('=').map(|(name, _)| canonical(name)).unwrap_or_default();
        let ways = [Setting::Flag(name.clone()), Setting::Repeated(name)];
        ways.iter().any(|way| edit.settings.contains_key(way))
    };
    let entries = edit
        .arguments()
        .flat_map(|(setting, values)| values.iter().map(String::as_str).chain(setting.entry()));
    let ours: Vec<_> = entries.filter(|text| has_template_markup(text)).collect();
    let theirs =
        |word: &String| ours.iter().fold(word.clone(), |word, ours| word.replace(ours, ""));
    container.argv().iter().position(|word| {
        has_template_markup(word) && !is_replaced(word) && has_template_markup(&theirs(word))
    })
}

/// Removing an argument can turn a stray word into the value of the bare flag before it.
fn only_edit_took_effect(edit: &Edit, before: &Flags, after: &Flags) -> bool {
    let touched: BTreeSet<_> = edit.settings.keys().filter_map(Setting::flag).collect();
    let untouched = |flags: &Flags| -> Vec<_> {
        let rest = flags.all().iter().filter(|flag| !touched.contains(flag.name.as_str()));
        rest.map(|flag| (flag.name.clone(), flag.value.clone())).collect()
    };
    edit.arguments_match(after) && untouched(before) == untouched(after)
}

/// The index of the one container that runs `component`.
fn find(pod: &Pod, component: Component) -> Result<usize, Error> {
    let containers = pod.containers.iter().enumerate();
    let found: Vec<_> = containers.filter(|(_, c)| c.component == Some(component)).collect();
    match found[..] {
        [(index, _)] => Ok(index),
        [] => {
            let describe = |container: &Container| match container.component {
                Some(component) => component.to_string(),
                None => format!("container {:?}", container.name),
            };
            let present: Vec<_> = pod.containers.iter().map(describe).collect();
            Err(Error::Absent { component, present: present.join(", ") })
        }
        _ => {
            let names: Vec<_> = found.iter().map(|(_, c)| format!("{:?}", c.name)).collect();
            Err(Error::Ambiguous { component, containers: names.join(", ") })
        }
    }
}
