//! Editing a service's flags and variables where each one wins, and reading the result back.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use super::syntax::{is_literal, quoted};
use super::unit::{Parsed, Place, Unit};
use crate::change::flags::{ACCUMULATING_FLAGS, Occurrence};
use crate::change::{Component, Edit, Field, Flags, Setting};
use crate::manifest::{self, Pod, etcd_variable};
use crate::plan::service::Launch;

/// Variables that look like flags of etcd, and are none.
const NOT_ETCD_FLAGS: [&str; 2] = ["ETCD_UNSUPPORTED_ARCH", "ETCD_VERSION"];

/// Starts an environment file that did not exist.
const OWN_FILE_NOTE: &str = "# quorate created this file, and removes it once it sets nothing.\n";

/// The flags that a process acts on: etcd's variables count as flags, and a flag that a later one
/// overrides is left out.
pub fn effective_arguments(
    component: Component,
    arguments: &[String],
    environment: &BTreeMap<String, String>,
) -> Vec<String> {
    let variables = environment.iter().filter(|(name, value)| {
        component == Component::Etcd
            && !value.is_empty()
            && !NOT_ETCD_FLAGS.contains(&name.as_str())
    });
    let variables = variables.filter_map(|(name, value)| {
        Some(format!("--{}={value}", name.strip_prefix("ETCD_")?.to_lowercase()))
    });
    let flags = Flags::parse(&Vec::from_iter(variables.chain(arguments.iter().cloned())));
    let effective = flags.names().flat_map(|name| flags.effective(name));
    effective.map(|flag| format!("--{}={}", flag.name, flag.value)).collect()
}

impl Unit<'_> {
    pub fn arguments(&self) -> Result<Vec<String>, String> {
        let parsed = self.parse()?;
        Ok(effective_arguments(
            self.source.component,
            &parsed.argument_values(),
            &parsed.environment,
        ))
    }

    pub fn launch(&self) -> Result<Launch, String> {
        let (component, parsed) = (self.source.component, self.parse()?);
        let command = [vec![component.name().into()], self.arguments()?].concat();
        Ok(Launch {
            pod: Pod::of_service(component, &command, &parsed.environment)
                .map_err(|it| it.to_string())?,
            program: parsed.program,
            config_files: serde_json::Value::Null,
            config_layers: Vec::new(),
            config: serde_json::Value::Null,
            unit_files: self.unit_files()?,
            files: [&self.source.files.paths[..], &parsed.environment_files].concat(),
        })
    }

    /// Makes the edit's flags and variables.
    pub fn edit(&mut self, edit: &Edit) -> Result<(), String> {
        refuse_pod_fields(edit)?;
        let first = Flags::parse(&self.arguments()?);
        for (setting, values) in &edit.settings {
            if let Some(Field::Env(name)) = setting.field() {
                let entry = values.first().and_then(|json| serde_json::from_str(json).ok());
                let entry: serde_json::Value = entry.unwrap_or_default();
                if entry["value"].is_string() {
                    self.refuse_twin_of_flag(name)?;
                }
                self.set_variable(name, entry["value"].as_str())?;
            }
        }
        let old = self.arguments()?;
        let (new, old) = (Flags::parse(&manifest::edit_arguments(&old, edit)?), Flags::parse(&old));
        for name in BTreeSet::from_iter(first.names().chain(old.names()).chain(new.names())) {
            let flag = Setting::Flag(name.into());
            let is_ignored = name != "config-file" && first.read(&flag) != new.read(&flag);
            if let Some(file) = new.last("config-file").filter(|_| is_ignored) {
                return Err(format!(
                    "it takes its settings from {file}, and would ignore --{name}"
                ));
            } else if old.read(&flag) != new.read(&flag) {
                self.set_flag(name, &new.read(&flag))?;
            }
        }
        Ok(())
    }

    /// etcd exits if it has a flag both as an argument and as a variable, even with one value.
    fn refuse_twin_of_flag(&self, variable: &str) -> Result<(), String> {
        let parsed = self.parse()?;
        let flags = Flags::parse(&parsed.argument_values());
        let is_new =
            self.source.component == Component::Etcd && parsed.variable(variable).is_none();
        match flags.names().find(|name| is_new && etcd_variable(name) == variable) {
            Some(name) => {
                Err(format!("it has --{name}, and will not start if that is a variable too"))
            }
            None => Ok(()),
        }
    }

    pub fn set_flag(&mut self, name: &str, values: &[String]) -> Result<(), String> {
        let (before, parsed) = (Flags::parse(&self.arguments()?), self.parse()?);
        let (flags, variable) = (Flags::parse(&parsed.argument_values()), etcd_variable(name));
        let is_written = flags.named(name).any(|flag| parsed.arguments[flag.index].place.is_some());
        let has_flags = parsed.arguments.iter().any(|it| it.place.is_some());
        let takes_variable = self.source.component == Component::Etcd
            && !is_written
            && (parsed.variable(&variable).is_some()
                || !has_flags
                || !parsed.environment_files.is_empty());
        if takes_variable {
            self.set_variable(&variable, values.last().map(String::as_str))?;
        } else {
            self.set_arguments(name, values)?;
        }

        let after = Flags::parse(&self.arguments()?);
        let is_intended = |other: &str| {
            let flag = Setting::Flag(other.into());
            after.read(&flag) == if other == name { values.to_vec() } else { before.read(&flag) }
        };
        if before.names().chain(after.names()).chain([name]).all(is_intended) {
            return Ok(());
        }
        let parsed = self.parse()?;
        let flags = Flags::parse(&parsed.argument_values());
        let place = flags.named(name).find_map(|flag| parsed.arguments[flag.index].place.as_ref());
        let place = self.locate(place.unwrap_or(&parsed.command_end));
        Err(format!("{place}: --{name} cannot be changed here safely; edit it by hand"))
    }

    /// One step at a time, because each moves the places of all that follows it.
    fn set_arguments(&mut self, name: &str, values: &[String]) -> Result<(), String> {
        if !values.iter().all(|value| is_literal(value)) {
            return Err(format!(
                "the value of --{name} has a space, a quote, a backslash or a dollar sign, which \
                 systemd would not pass on as it is"
            ));
        }
        let words = Vec::from_iter(values.iter().map(|value| format!("--{name}={value}")));
        let editable = |parsed: &Parsed, flag: &Occurrence| {
            let last = flag.index + usize::from(flag.has_separate_value);
            let [first, last] = [flag.index, last].map(|at| parsed.arguments[at].place.clone());
            let (first, last) =
                first.zip(last).filter(|(a, b)| a.is_editable() && a.path == b.path)?;
            let (span, removal) =
                (first.span.start..last.span.end, first.removal.start..last.removal.end);
            Some(Place { span, removal, ..first })
        };
        loop {
            let parsed = self.parse()?;
            let flags = Flags::parse(&parsed.argument_values());
            let places = Vec::from_iter(flags.named(name).map(|flag| editable(&parsed, flag)));
            match (&places[..], &words[..]) {
                ([others @ .., Some(last)], [word])
                    if others.is_empty() || !ACCUMULATING_FLAGS.contains(&name) =>
                {
                    return self.splice(&last.path, last.span.clone(), &escaped(word, last));
                }
                _ => match places.into_iter().flatten().next() {
                    Some(place) => self.splice(&place.path, place.removal.clone(), "")?,
                    None => break,
                },
            }
        }
        self.drop_empty_quotes()?;
        // What is left cannot be edited. It may be just what is wanted.
        if Flags::parse(&self.arguments()?).read(&Setting::Flag(name.into())) == values {
            return Ok(());
        }
        words.iter().try_for_each(|word| self.append_argument(word))
    }

    /// Adding a flag to `NAME=` has put quotes there, which go with the last flag.
    fn drop_empty_quotes(&mut self) -> Result<(), String> {
        let parsed = self.parse()?;
        let Some(Place { path, span, .. }) = parsed.extra_arguments().and_then(|name| {
            let found = parsed.variable(name).filter(|it| it.value.string().is_empty())?;
            Some(found.place.clone())
                .filter(|it| !it.is_in_unit_file && self.writes.contains_key(&it.path))
        }) else {
            return Ok(());
        };
        self.splice(&path, span, "")
    }

    fn append_argument(&mut self, word: &str) -> Result<(), String> {
        let parsed = self.parse()?;
        let Some(name) = parsed.extra_arguments() else {
            let end = &parsed.command_end;
            if parsed.argument_variables.is_none() || !end.is_editable() {
                return Err(format!(
                    "{}: there is no safe place for another flag",
                    self.locate(end)
                ));
            }
            let text = self.text(&end.path)?.unwrap_or_default();
            let gap =
                Some(&text[end.removal.start..end.span.start]).filter(|gap| gap.contains('\n'));
            let gap = gap.filter(|gap| !gap.contains(['#', ';'])).unwrap_or(" ");
            return self.splice(
                &end.path,
                end.span.end..end.span.end,
                &format!("{gap}{}", escaped(word, end)),
            );
        };
        let old = parsed.variable(name).filter(|it| !it.place.is_in_unit_file);
        if let Some((old, last)) = old.and_then(|it| Some((it, it.value.words().pop()?)))
            && last.span.end < old.place.span.end
        {
            return self.splice(&old.place.path, last.span.end..last.span.end, &format!(" {word}"));
        }
        let value = format!("{} {word}", parsed.environment.get(name).map_or("", |it| it));
        self.write_variable(name, value.trim_start(), true)
    }

    fn set_variable(&mut self, name: &str, value: Option<&str>) -> Result<(), String> {
        let now = |unit: &Self| Ok::<_, String>(unit.parse()?.environment.remove(name));
        if now(self)?.as_deref() == value {
            return Ok(());
        } else if value.is_some_and(|value| value.contains(char::is_control)) {
            return Err(format!(
                "the value of {name} has a line break or another control character"
            ));
        }
        // Removing the assignment that wins may leave just what is wanted.
        let kept = self.writes.clone();
        while let Some(place) = self.parse()?.variable(name).map(|it| it.place.clone())
            && place.is_editable()
        {
            self.splice(&place.path, place.removal, "")?;
            if value.is_some() {
                break;
            }
        }
        if let Some(value) = value
            && now(self)?.as_deref() != Some(value)
        {
            self.writes = kept;
            self.write_variable(name, value, false)?;
        }
        let parsed = self.parse()?;
        if parsed.environment.get(name).map(String::as_str) == value {
            return Ok(());
        }
        let place = self.locate(parsed.variable(name).map_or(&parsed.command_end, |it| &it.place));
        Err(format!("{place}: {name} cannot be changed here safely; edit it by hand"))
    }

    fn write_variable(&mut self, name: &str, value: &str, is_list: bool) -> Result<(), String> {
        let parsed = self.parse()?;
        let in_unit = format!(
            "\"{name}={}\"",
            value.replace('\\', r"\\").replace('"', "\\\"").replace('%', "%%")
        );
        let old = parsed.variable(name).map(|it| &it.place).filter(|it| it.is_editable());
        match (old, parsed.environment_files.last(), &parsed.command_end) {
            (Some(old), ..) if old.is_in_unit_file => {
                self.splice(&old.path, old.span.clone(), &in_unit)
            }
            (Some(old), ..) => {
                let had_quotes =
                    self.text(&old.path)?.unwrap_or_default()[old.span.clone()].starts_with('"');
                self.splice(&old.path, old.span.clone(), &quoted(value, is_list || had_quotes))
            }
            (None, Some(path), _) => {
                let end = self.text(path)?.unwrap_or_default().len();
                self.insert_line(path, end, &format!("{name}={}", quoted(value, is_list)))
            }
            (None, None, end) if end.is_editable() => {
                let text = self.text(&end.path)?.unwrap_or_default();
                let at =
                    text[end.span.end..].find('\n').map_or(text.len(), |at| end.span.end + at + 1);
                self.insert_line(&end.path, at, &format!("Environment={in_unit}"))
            }
            (None, None, end) => Err(format!(
                "{}: it has no EnvironmentFile, and a package owns its unit file; add one in a drop-in",
                self.locate(end)
            )),
        }
    }

    fn insert_line(&mut self, path: &Path, at: usize, line: &str) -> Result<(), String> {
        let text = self.text(path)?.unwrap_or_default();
        let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
        let before = if at == 0 || text[..at].ends_with('\n') { "" } else { newline };
        self.splice(path, at..at, &format!("{before}{line}{newline}"))
    }

    fn splice(&mut self, path: &Path, span: Range<usize>, new: &str) -> Result<(), String> {
        let text = match self.text(path)? {
            Some(text) => [&text[..span.start], new, &text[span.end..]].concat(),
            None => [OWN_FILE_NOTE, new].concat(),
        };
        let is_blank = |line: &str| line.trim_end_matches('"').ends_with("_ARGS=");
        let is_unused = text.strip_prefix(OWN_FILE_NOTE).is_some_and(|it| it.lines().all(is_blank));
        self.writes.insert(path.into(), Some(text).filter(|_| !is_unused));
        Ok(())
    }
}

impl Parsed {
    /// The variable that is meant for further flags, such as `KUBELET_EXTRA_ARGS`.
    fn extra_arguments(&self) -> Option<&String> {
        let mut names = self.argument_variables.iter().flatten();
        names.rfind(|name| {
            ["ARGS", "OPTS", "OPTIONS", "FLAGS"].iter().any(|end| name.ends_with(end))
        })
    }
}

fn escaped(word: &str, place: &Place) -> String {
    if place.is_in_unit_file { word.replace('%', "%%") } else { word.into() }
}

/// A service sees every path of the host, so a volume at its own path is there already.
fn refuse_pod_fields(edit: &Edit) -> Result<(), String> {
    let fields = edit.settings.keys().filter_map(Setting::field);
    let fields = fields.filter(|field| !matches!(field, Field::Env(_))).map(ToString::to_string);
    let probes = (!edit.probes.is_empty() || edit.probe_host.is_some()).then(|| "a probe".into());
    let moved = edit
        .volumes
        .iter()
        .filter(|(_, it)| it.as_ref().is_some_and(|it| it.host_path != it.mount_path));
    let mut all = fields.chain(probes).chain(moved.map(|(name, _)| format!("volume {name}")));
    all.next()
        .map_or(Ok(()), |what| Err(format!("systemd runs it here, and {what} is only for a pod")))
}
