//! Asking a new binary about the flags, gates and plugins that it would be given.

use indexmap::IndexMap;

use super::{Kind, NewBinary, Upgrade, UpgradeCheck};
use crate::change::file::{EditFile, Text};
use crate::change::{Component, Flags, Setting};
use crate::host::logs;
use crate::manifest::has_placeholder;
use crate::plan::Facts;
use crate::plan::desired::{edited, final_edits};
use crate::plan::difference::settings_of;
use crate::targets::rehearsal::answers;

impl Upgrade<'_> {
    /// Each setting that the component will get, with its values. kubeadm's default flags are left
    /// out, since the new kubeadm has its own defaults.
    pub(super) fn future_settings(&self, component: Component) -> IndexMap<Setting, Vec<String>> {
        let Ok(source) = self.facts.source(component) else { return IndexMap::new() };
        let read =
            |flags: Flags| settings_of(&flags).into_iter().map(move |it| (flags.read(&it), it));
        let mut all: IndexMap<_, _> = match self.configuration {
            Some(configuration) => {
                read(configuration.flags(component)).map(|(v, it)| (it, v)).collect()
            }
            None => {
                let own = read(self.facts.flags(&source.pod, component));
                own.filter(|(_, it)| self.change_of(component, it).is_none())
                    .map(|(v, it)| (it, v))
                    .collect()
            }
        };
        let upgraded = Facts { version: Ok(self.target.clone()), ..self.facts.clone() };
        let mut edits =
            final_edits(self.changes.iter().filter(|it| it.change.persists()), &upgraded);
        edits.retain(|(_, edit)| edit.component == component);
        let pod = edits
            .iter()
            .fold(source.pod.clone(), |pod, (_, edit)| edited(&pod, edit).unwrap_or(pod));
        let is_decided = |setting: &Setting| {
            edits.iter().any(|(_, edit)| edit.arguments().any(|(own, _)| own.covers(setting)))
        };
        all.extend(
            read(pod.flags(component)).filter(|(_, it)| is_decided(it)).map(|(v, it)| (it, v)),
        );
        all
    }

    /// Where a setting comes from, for the end of a finding.
    pub(super) fn source_of(&self, component: Component, setting: &Setting) -> &'static str {
        match (self.change_of(component, setting), self.configuration) {
            (Some(_), _) => "",
            (None, Some(_)) => "; it is in kubeadm-config",
            (None, None) => "; it is in the manifest, and the new installer may leave it out",
        }
    }
}

pub fn arguments(setting: &Setting, values: &[String]) -> Vec<String> {
    let flag = setting.flag().unwrap_or_default();
    let argument = |value: &String| match setting {
        Setting::Member { member, .. } => format!("--{flag}={member}"),
        Setting::Gate(key) | Setting::Key { key, .. } => format!("--{flag}={key}={value}"),
        _ => format!("--{flag}={value}"),
    };
    values.iter().map(argument).collect()
}

pub(super) async fn check_arguments(
    upgrade: &Upgrade<'_>,
    binary: &NewBinary,
    check: &mut UpgradeCheck,
) {
    let (component, mut settings) = (binary.component, upgrade.future_settings(binary.component));
    let unresolved =
        settings.extract_if(.., |_, values| values.iter().any(|it| has_placeholder(it)));
    let unresolved = crate::list(unresolved.map(|(setting, _)| setting));
    check.unchecked.extend(
        (!unresolved.is_empty())
            .then(|| format!("{unresolved} of {component}: the values contain placeholders")),
    );
    match rejected(binary, &settings).await {
        Ok(rejected) => {
            for (setting, complaint) in rejected {
                report_rejected(upgrade, check, component, &setting, &complaint);
            }
        }
        Err(reason) => {
            check.is_incomplete = true;
            check.unchecked.push(format!("the arguments of {component}: {reason}"));
        }
    }
}

pub(super) fn report_rejected(
    upgrade: &Upgrade,
    check: &mut UpgradeCheck,
    component: Component,
    setting: &Setting,
    complaint: &str,
) {
    let (target, source) = (upgrade.target, upgrade.source_of(component, setting));
    let summary = format!("{component} {target} rejects {setting} ({complaint}){source}");
    let kind = remove(check.edit(component), setting);
    check
        .add_finding(kind, Some(component), summary, upgrade.change_of(component, setting))
        .is_in_fix = true;
}

/// The settings that the binary rejects, each with its error. A binary stops at the first error,
/// so after a failure each setting is tried alone.
pub(super) async fn rejected(
    binary: &NewBinary,
    settings: &IndexMap<Setting, Vec<String>>,
) -> Result<Vec<(Setting, String)>, String> {
    let complaint = async |args: Vec<String>| {
        let answer = binary.run(&[vec!["--version".into()], args].concat(), None).await?;
        Ok::<_, String>((!answer.succeeded).then(|| error_message_in(&answer.output)))
    };
    let (mut rejected, all) =
        (Vec::new(), settings.iter().flat_map(|(it, values)| arguments(it, values)));
    if let Some(of_all) = complaint(all.collect()).await? {
        for (setting, values) in settings {
            rejected.extend(
                complaint(arguments(setting, values)).await?.map(|why| (setting.clone(), why)),
            );
        }
        if rejected.is_empty() {
            return Err(format!(
                "the binary accepts each alone, but rejects them together: {of_all}"
            ));
        }
    }
    // The apiserver looks its plugins up only after it has handled --version.
    let is_plugin = |it: &&Setting| matches!(it, Setting::Member { .. });
    if settings.keys().any(|setting| is_plugin(&setting)) {
        let help = binary.run(&["--help".into()], None).await?.output;
        let known = answers::plugins(&help).ok_or("its help lists no admission plugins")?;
        let unknown = settings
            .keys()
            .filter(is_plugin)
            .filter(|it| !known.contains(&it.entry().unwrap_or_default()));
        rejected.extend(unknown.map(|setting| (setting.clone(), "it has no such plugin".into())));
    }
    Ok(rejected)
}

/// The error message in a binary's output, without the log line's prefix.
pub fn error_message_in(output: &str) -> String {
    let line = logs::error_line(&Vec::from_iter(output.lines())).unwrap_or_default();
    let said = line.split_once(" err=\"").map_or(&*line, |(_, rest)| rest.trim_end_matches('"'));
    said.trim_start_matches("Error: ").replace("\\\"", "\"")
}

pub(super) fn remove(edit: &mut EditFile, setting: &Setting) -> Kind {
    match setting.clone() {
        Setting::Gate(name) => {
            edit.feature_gates.insert(name, None);
            return Kind::Gate;
        }
        Setting::Member { flag, member } => {
            edit.flags.remove_members.entry(flag).or_default().push(Text(member));
            return Kind::Plugin;
        }
        Setting::Key { flag, key } => {
            _ = edit.flags.keys.entry(flag).or_default().insert(key, None)
        }
        Setting::Config(field) => {
            edit.config.insert(field.path.to_string(), serde_json::Value::Null);
            return Kind::File;
        }
        other => edit.flags.remove.extend(other.flag().map(Into::into)),
    }
    Kind::Flag
}
