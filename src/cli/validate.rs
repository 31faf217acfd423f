//! `validate`: checking files without using them.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::change::{from_texts, label, read, read_all};
use super::failure::Failure;
use super::output::{Exit, Report};
use crate::change::{self, ParameterSource};
use crate::operations::jobs::Job;
use crate::ports::{Env, Fs};
use crate::profile::Profile;
use crate::profile::config::Fragment;
use crate::{cause, spelling, yaml};

/// `set` is checked as a whole, and each of `alone` by itself.
pub fn validate(env: Env, alone: &[PathBuf], set: &[PathBuf]) -> Result<Report, Failure> {
    let (mut files, mut text, mut errors) = (Vec::new(), String::new(), Vec::new());
    let together = if set.is_empty() { Ok("") } else { check_set(env.fs, set) };
    let results = alone.iter().map(|path| (path, check(env, path)));
    for (path, result) in results.chain(set.iter().map(|path| (path, together.clone()))) {
        files.push(json!({
            "path": path,
            "valid": result.is_ok(),
            "kind": result.as_ref().ok(),
            "error": result.as_ref().err(),
        }));
        match result {
            Ok(_) if env.fs.is_dir(path) => {
                text += &format!("{}: a valid set of changes\n", path.display())
            }
            Ok(kind) => text += &format!("{}: a valid {kind}\n", label(path).display()),
            Err(message) => errors.push(message),
        }
    }
    errors.dedup();
    let report = Report::new("Validation", json!({"files": files}), text);
    Ok(if errors.is_empty() { report } else { report.with_error(Exit::Usage, errors.join("\n")) })
}

fn check_set(fs: &dyn Fs, paths: &[PathBuf]) -> Result<&'static str, String> {
    match read_all(fs, paths, ParameterSource::Examples).map_err(|failure| failure.message)?.len() {
        0 => Err(format!(
            "there is no change in {}",
            crate::list(paths.iter().map(|it| it.display()))
        )),
        _ => Ok("Change"),
    }
}

fn check(env: Env, path: &Path) -> Result<&'static str, String> {
    if env.fs.is_dir(path) {
        return check_set(env.fs, &[path.into()]);
    }
    let text = read(env.fs, path).map_err(|failure| failure.message)?;
    let changes = || {
        let read = from_texts(env.fs, &[(path.into(), text.clone())], ParameterSource::Examples);
        read.map(|_| "Change").map_err(|failure| failure.message)
    };
    let documents = change::documents(&text);
    let is_change = |text: &String| {
        yaml::tree::parse(text).is_ok_and(|it| it.get("edits").or(it.get("passes")).is_some())
    };
    if change::is_list(&text) || documents.len() > 1 && documents.iter().any(is_change) {
        return changes();
    }
    let with_path = |reason: String| format!("{}: {reason}", label(path).display());
    if text.trim().is_empty() {
        return Err(with_path("it is empty".into()));
    }
    let root = match yaml::parse_input(yaml::split_bom(&text).1) {
        Err(yaml::Error::Empty) => None,
        parsed => Some(parsed.map_err(|error| with_path(error.to_string()))?),
    };
    let get = |key| root.as_ref().and_then(|root| root.get(key));
    let kind = match get("kind").and_then(|kind| kind.text()) {
        Some(kind) => kind,
        None if get("edits").or(get("passes")).is_some() => "Change",
        None if get("schedule").is_some() => "Job",
        None => "Config",
    };
    let checked = match kind {
        "Change" => return changes(),
        "Job" => Job::read(&text, env.now()).map(|_| "Job").map_err(|e| cause::chain(&e)),
        "Profile" => Profile::parse(&text).map(|_| "Profile").map_err(|e| cause::chain(&e)),
        "Config" => Fragment::parse(&text)
            .and_then(|config| config.timeouts())
            .map(|_| "Config")
            .map_err(|e| cause::chain(&e)),
        other => Err(spelling::unknown("kind", other, &["Change", "Config", "Job", "Profile"])),
    };
    checked.map_err(with_path)
}
