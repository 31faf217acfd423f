//! The kubelet has no check mode. Given `--exit-on-lock-contention` and no lock file, it validates
//! all of its settings and then stops on that pair, before it touches the container runtime.

use std::path::Path;
use std::sync::LazyLock;

use regex_lite::Regex;
use serde_json::Value;

use super::flags::field_of;
use crate::change::Component::Kubelet;
use crate::change::FieldPath;
use crate::host::logs;
use crate::host::sandbox;
use crate::manifest::document;
use crate::plan::service::Launch;
use crate::ports::Exec;
use crate::ports::sandbox::{INPUT, SCRATCH};
use crate::targets::rehearsal::{Rehearsal, answers};
use crate::{pattern, spelling, yaml};

const VALID: &str = "no lock file specified";
/// Flags that the rehearsal sets itself, or whose files only root can read or write.
const REPLACED: [&str; 7] = [
    "cert-dir",
    "config",
    "config-dir",
    "exit-on-lock-contention",
    "lock-file",
    "log-dir",
    "log-file",
];

/// The kubelet ignores such a field, and only logs it.
static UNKNOWN_FIELD: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"unknown field:? \\*"?([\w./-]*\w)"#));

/// Fields that the kubelet leaves out of `/configz` while they are unset, and that have no flag.
const QUIET_FIELDS: [&str; 6] = [
    "imageMaximumGCAge",
    "maxParallelImagePulls",
    "mergeDefaultEvictionSettings",
    "reservedMemory",
    "shutdownGracePeriodByPodPriority",
    "singleProcessOOMKill",
];

/// What a kubelet binary says of a set of files.
pub struct Answer {
    /// Why it would not start.
    pub complaint: Option<String>,
    pub unknown_fields: Vec<String>,
}

/// The error says why the binary could not be asked.
pub async fn ask(exec: &dyn Exec, program: &Path, launch: &Launch) -> Result<Answer, String> {
    let flags = launch.pod.flags(Kubelet);
    let kept = flags.all().iter().filter(|flag| !REPLACED.contains(&flag.name.as_str()));
    let mut args = Vec::from_iter(kept.map(|flag| format!("--{}={}", flag.name, flag.value)));
    args.extend([format!("--cert-dir={SCRATCH}"), "--exit-on-lock-contention".into()]);
    args.extend((!launch.config_files.is_null()).then(|| format!("--config={INPUT}")));
    let output =
        sandbox::run_program(exec, program, &args, &launch.config_files.to_string()).await?.output;
    let lines = Vec::from_iter(output.lines().take_while(|line| !line.starts_with("Usage:")));
    let complaint =
        logs::error_line(&lines).unwrap_or_default().replace(INPUT, "with its drop-ins");
    Ok(Answer {
        complaint: (!output.contains(VALID)).then_some(complaint),
        unknown_fields: UNKNOWN_FIELD.captures_iter(&output).map(|found| found[1].into()).collect(),
    })
}

/// A fault that the old files have too is not the change's.
pub async fn rehearse(
    exec: &dyn Exec,
    [old, new]: &[Launch; 2],
    known: &Value,
) -> Result<Rehearsal, String> {
    let answer = ask(exec, &new.program, new).await?;
    if answer.complaint.is_none() && answer.unknown_fields.is_empty() {
        return Ok(Rehearsal::Accepted);
    }
    let control = ask(exec, &new.program, old).await?;
    let help = sandbox::run_program(exec, &new.program, &["--help".into()], "").await;
    let help = help.map(|help| help.output).unwrap_or_default();
    if let Some(field) =
        answer.unknown_fields.iter().find(|it| !control.unknown_fields.contains(it))
    {
        let summary = format!("the kubelet has no field {field}, and would ignore it");
        let suggestion = suggestion(field, &help, [known, &old.config_files]);
        return Ok(Rehearsal::Rejected { summary, complaint: place_of(new, field), suggestion });
    }
    // Each line starts with the time.
    let words = |line: &String| line.split_once("] ").map_or(line.clone(), |(_, it)| it.into());
    match (answer.complaint.as_ref().map(words), control.complaint.as_ref().map(words)) {
        (None, _) => Ok(Rehearsal::Accepted),
        (Some(new), Some(old)) if new == old => {
            Err(format!("it rejects its current settings too: {old}"))
        }
        (Some(complaint), _) => {
            let mut fields = new.config_files.as_object().into_iter().flatten();
            let is_named = |name: &str| complaint.to_lowercase().contains(&name.to_lowercase());
            let cause =
                fields.find(|(name, value)| old.config_files[name] != **value && is_named(name));
            let place = cause.and_then(|(name, _)| place_of(new, name));
            Ok(Rehearsal::Rejected {
                summary: "the kubelet rejects its new settings".into(),
                suggestion: answers::suggestion(&complaint, &help),
                complaint: Some(place.map_or(complaint.clone(), |it| format!("{it}: {complaint}"))),
            })
        }
    }
}

/// The file and the line that a field would be on.
fn place_of(launch: &Launch, field: &str) -> Option<String> {
    launch.config_layers.iter().rev().find_map(|(path, text)| {
        let field = FieldPath::dotted(field);
        field.get(&yaml::read(text).ok()?)?;
        let line = document::line_of(text, &field)?;
        Some(format!("{}, line {line}", path.display()))
    })
}

/// The nearest field among those in `documents` and those that have a flag.
fn suggestion(unknown: &str, help: &str, documents: [&Value; 2]) -> Option<String> {
    let parent = unknown.rsplit_once('.').map(|(parent, _)| FieldPath::dotted(parent));
    let parent = parent.unwrap_or(FieldPath(Vec::new()));
    let siblings = documents.into_iter().filter_map(|it| parent.get(it)?.as_object());
    let siblings = siblings.flat_map(|fields| fields.keys()).map(|key| parent.join(key));
    let known =
        siblings.chain(answers::flags_in(help).filter_map(field_of)).map(|it| it.to_string());
    let known = Vec::from_iter(known.filter(|name| name != unknown));
    spelling::nearest(unknown, known.iter().map(String::as_str).chain(QUIET_FIELDS)).map(Into::into)
}
