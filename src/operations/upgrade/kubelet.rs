//! Asking the next kubelet binary about this master's kubelet settings.

use std::path::Path;

use super::arguments::{error_message_in, remove};
use super::{Kind, Upgrade, UpgradeCheck};
use crate::change::Component::Kubelet;
use crate::change::file::EditFile;
use crate::change::{ConfigField, Edit, FieldPath, Setting};
use crate::host::sandbox;
use crate::plan::Facts;
use crate::targets::kubelet::rehearsal::ask;
use crate::targets::rehearsal::answers;

/// The error says why the binary could not be asked.
pub(super) async fn check(
    upgrade: &Upgrade<'_>,
    program: &Path,
    check: &mut UpgradeCheck,
) -> Result<(), String> {
    let (exec, target) = (upgrade.env.exec, upgrade.target);
    let version = sandbox::run_program(exec, program, &["--version".into()], "").await?;
    if !version.output.contains(&format!("v{target}")) {
        return Err(format!("{} does not report version {target}", program.display()));
    }
    let launch = |facts: &Facts| {
        facts.service(Kubelet).map(|it| it.launch.clone()).map_err(|it| it.to_string())
    };
    let mut facts = upgrade.facts.clone();
    let running = ask(exec, &launch(&facts)?.program, &launch(&facts)?).await?;
    // The binary stops at its first error, so each is taken out before it is asked again.
    loop {
        let before = launch(&facts)?;
        let answer = ask(exec, program, &before).await?;
        let complaint = answer.complaint.as_deref().map(error_message_in);
        let dropped = answer.unknown_fields.iter().find(|it| !running.unknown_fields.contains(it));
        let (setting, how) = match (&complaint, dropped) {
            (Some(complaint), _) => {
                (rejected_setting(complaint, &before.pod), format!("({complaint})"))
            }
            (None, Some(field)) => {
                (Some(field_named(field)), "(it has no such field, and would ignore it)".into())
            }
            (None, None) => return Ok(()),
        };
        let mut file = EditFile::new(Kubelet);
        let kind = setting.as_ref().map_or(Kind::File, |setting| remove(&mut file, setting));
        let is_removed = Edit::merge([&file])
            .is_ok_and(|edits| edits.iter().all(|it| facts.edit(it).is_ok()))
            && launch(&facts)? != before;
        let what = setting.as_ref().map_or("its settings".into(), ToString::to_string);
        let change = setting.as_ref().and_then(|setting| upgrade.change_of(Kubelet, setting));
        let summary = format!("kubelet {target} rejects {what} {how}");
        check.add_finding(kind, Some(Kubelet), summary, change).is_in_fix = is_removed;
        match setting.filter(|_| is_removed) {
            Some(setting) => remove(check.edit(Kubelet), &setting),
            None => return Ok(()),
        };
    }
}

fn field_named(name: &str) -> Setting {
    Setting::Config(ConfigField { file: "config".into(), path: FieldPath::dotted(name) })
}

fn rejected_setting(complaint: &str, pod: &crate::manifest::Pod) -> Option<Setting> {
    Some(match answers::unknown_setting(complaint)? {
        Setting::Gate(name) if pod.read(Kubelet, &Setting::Gate(name.clone())).is_empty() => {
            field_named(&format!("featureGates.{name}"))
        }
        setting => setting,
    })
}
