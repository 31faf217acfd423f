//! `validate`: checking files without using them.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::change::{label, read};
use super::failure::{Exit, Failure};
use super::output::Report;
use crate::change::{Change, Given};
use crate::jobs::Job;
use crate::profile::Profile;
use crate::profile::config::Fragment;
use crate::spelling;
use crate::{cause, yaml};

pub fn validate(paths: &[PathBuf]) -> Result<Report, Failure> {
    let (mut files, mut text, mut errors) = (Vec::new(), String::new(), Vec::new());
    for path in paths {
        let result = check(path);
        files.push(json!({
            "path": path,
            "valid": result.is_ok(),
            "kind": result.as_ref().ok(),
            "error": result.as_ref().err(),
        }));
        match result {
            Ok(kind) => text += &format!("{}: a valid {kind}\n", label(path).display()),
            Err(message) => errors.push(message),
        }
    }
    let report = Report::new("Validation", json!({"files": files}), text);
    Ok(if errors.is_empty() { report } else { report.failing(Exit::Usage, errors.join("\n")) })
}

fn check(path: &Path) -> Result<&'static str, String> {
    let text = read(path).map_err(|failure| failure.message)?;
    let blame = |reason: String| format!("{}: {reason}", label(path).display());
    if text.trim().is_empty() {
        return Err(blame("it is empty".into()));
    }
    let root = match yaml::parse_input(yaml::split_bom(&text).1) {
        Err(yaml::Error::Empty) => None,
        parsed => Some(parsed.map_err(|error| blame(error.to_string()))?),
    };
    let get = |key| root.as_ref().and_then(|root| root.get(key));
    let kind = match get("kind").and_then(|kind| kind.text()) {
        Some(kind) => kind,
        None if get("edits").or(get("passes")).is_some() => "Change",
        None if get("schedule").is_some() => "Job",
        None => "Config",
    };
    let checked = match kind {
        "Change" => Change::read(&text, Given::Examples, Path::new("/"))
            .map(|_| "Change")
            .map_err(|e| cause::chain(&e)),
        "Job" => {
            Job::read(&text, jiff::Timestamp::now()).map(|_| "Job").map_err(|e| cause::chain(&e))
        }
        "Profile" => Profile::parse(&text).map(|_| "Profile").map_err(|e| cause::chain(&e)),
        "Config" => Fragment::parse(&text)
            .and_then(|config| config.timeouts())
            .map(|_| "Config")
            .map_err(|e| cause::chain(&e)),
        other => Err(spelling::unknown("kind", other, &["Change", "Config", "Job", "Profile"])),
    };
    checked.map_err(blame)
}
