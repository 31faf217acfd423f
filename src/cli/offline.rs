//! `edit` and `plan --manifest`: the editor alone, on any machine, as any user.

use std::path::Path;

use serde_json::json;

use super::args::ChangeArgs;
use super::change::{self, is_stdin, label};
use super::failure::{Exit, Failure};
use super::output::{Report, paint_diff, stdout_has_colour, tell};
use crate::plan::diff;
use crate::{cause, manifest};

pub fn edit(change: &ChangeArgs, path: &Path) -> Result<Report, Failure> {
    let (name, before, after) = edited(change, path)?;
    let json = json!({"change": name, "path": path, "changed": before != after, "manifest": after});
    Ok(Report::new("Manifest", json, after).verbatim())
}

pub fn plan(change: &ChangeArgs, path: &Path, exit_code: bool) -> Result<Report, Failure> {
    let (name, before, after) = edited(change, path)?;
    let (patch, changed) = (diff::unified(path, &before, &after), before != after);
    if !changed {
        tell(&format!("{} already has {name}\n", label(path).display()));
    }
    let files = Vec::from_iter(changed.then(|| json!({"path": path, "diff": patch})));
    let json = json!({"change": name, "changed": changed, "files": files});
    let text = if stdout_has_colour() { paint_diff(&patch) } else { patch };
    let exit = if changed && exit_code { Exit::Pending } else { Exit::Done };
    Ok(Report::new("Plan", json, text).verbatim().exiting(exit))
}

/// The change's name, and the manifest before and after it.
fn edited(args: &ChangeArgs, path: &Path) -> Result<(String, String, String), Failure> {
    if is_stdin(path) && args.file.as_deref().is_some_and(is_stdin) {
        return Err(Failure::new(
            Exit::Usage,
            "only one of -f and --manifest can be standard input",
        ));
    }
    let (change, before) = (change::load(args)?, change::read(path)?);
    let after = manifest::edit(&before, &change.edits).map_err(|error| {
        let exit = if error.is_refusal() { Exit::Refused } else { Exit::Usage };
        Failure::new(exit, format!("{}: {}", label(path).display(), cause::chain(&error)))
    })?;
    if let Some(range) = &change.when.kubernetes {
        tell(&format!(
            "note: {} is for Kubernetes {range}; only a master can check that\n",
            change.name
        ));
    }
    Ok((change.name, before, after))
}
