//! `edit` and `plan --manifest`: edit a manifest offline, on any machine and as any user.

use std::path::Path;

use serde_json::json;

use super::args::{AcceptArgs, ChangeArgs, NodeArgs};
use super::change::{self, is_stdin, label};
use super::failure::Failure;
use super::output::{Exit, Report, paint_diff, stdout_has_colour};
use crate::cause;
use crate::change::{Change, Edit, NodeValues};
use crate::checks::preflight::refusal;
use crate::checks::similar_setting;
use crate::manifest::{self, Pod};
use crate::plan::{self, ConditionContext, Resolved, diff};
use crate::ports::Env;
use crate::protocol::run::event::RunOptions;

pub fn edit(
    env: Env,
    change: &ChangeArgs,
    accepted: &AcceptArgs,
    node: &NodeArgs,
    path: &Path,
) -> Result<Report, Failure> {
    let (name, before, after) = edited(env, change, accepted, node, path)?;
    let json = json!({"change": name, "path": path, "changed": before != after, "manifest": after});
    Ok(Report::new("Manifest", json, after).verbatim())
}

pub fn plan(
    env: Env,
    change: &ChangeArgs,
    accepted: &AcceptArgs,
    node: &NodeArgs,
    path: &Path,
    exit_code: bool,
) -> Result<Report, Failure> {
    let (name, before, after) = edited(env, change, accepted, node, path)?;
    let (patch, changed) = (diff::unified(path, &before, &after), before != after);
    if !changed {
        env.terminal.tell(&format!("{} already has {name}\n", label(path).display()));
    }
    let files = Vec::from_iter(changed.then(|| json!({"path": path, "diff": patch})));
    let json = json!({"change": name, "changed": changed, "files": files});
    let text = if stdout_has_colour() { paint_diff(&patch) } else { patch };
    let exit = if changed && exit_code { Exit::Pending } else { Exit::Done };
    Ok(Report::new("Plan", json, text).verbatim().with_exit(exit))
}

/// Returns the change's name, and the manifest before and after it.
fn edited(
    env: Env,
    args: &ChangeArgs,
    accepted: &AcceptArgs,
    node: &NodeArgs,
    path: &Path,
) -> Result<(String, String, String), Failure> {
    if is_stdin(path) && args.file.iter().any(|file| is_stdin(file)) {
        return Err(Failure::new(
            Exit::Usage,
            "only one of -f and --manifest can be standard input",
        ));
    }
    if args.prune {
        return Err(Failure::new(
            Exit::Usage,
            "--prune cannot be used with --manifest; only a master knows what the set contained before",
        ));
    }
    let (set, before) = (change::load(env.fs, args)?, change::read(env.fs, path)?);
    let accept = accepted.accept.iter().copied().chain(set.accepts()).collect();
    let options = RunOptions { accept, ..RunOptions::default() };
    let node = NodeValues { name: node.node_name.clone(), address: node.node_address };
    let manifest_failure = |error: manifest::Error| {
        let exit = if error.is_refusal() { Exit::Refused } else { Exit::Usage };
        Failure::new(exit, format!("{}: {}", label(path).display(), cause::chain(&error)))
    };
    let mut after = before.clone();
    let applies_to = |change: &Change, pod: &Pod| {
        change.edits.iter().any(|it| pod.container(it.component).is_some())
    };
    for pass in set.changes.iter().flat_map(Change::passes) {
        let pod = Pod::parse(&after).map_err(manifest_failure)?;
        if set.changes.len() > 1 && !applies_to(&pass.change, &pod) {
            env.terminal
                .tell(&format!("note: {} is not for this manifest, and is left out\n", pass.name));
            continue;
        }
        let (pass, elsewhere) =
            pass.change.narrowed(|component| pod.container(component).is_some());
        for component in elsewhere {
            env.terminal.tell(&format!(
                "note: the edit of {component} is not for this manifest, and is left out\n"
            ));
        }
        let resolved = ConditionContext::Pods(vec![&pod], &node).resolve(&pass);
        let Resolved { edits, kept, .. } =
            resolved.and_then(Resolved::unless_refused).map_err(resolve_failure)?;
        after = manifest::edit(&after, &edits).map_err(manifest_failure)?;
        let misses = edits.iter().flat_map(|edit| pod.near_misses(edit));
        let checks = misses.filter_map(|miss| similar_setting::check(&miss, ""));
        let checks: Vec<_> = checks.map(|check| options.apply_accepted_guards(check)).collect();
        refusal(checks.iter().filter(|check| check.blocks())).map_or(Ok(()), Err)?;
        edits
            .iter()
            .flat_map(notes)
            .chain(checks.into_iter().map(|check| check.summary))
            .chain(kept)
            .for_each(|note| env.terminal.tell(&format!("note: {note}\n")));
    }
    for Change { name, when, .. } in &set.changes {
        if let Some(range) = &when.kubernetes {
            env.terminal.tell(&format!(
                "note: {name} is for Kubernetes {range}; only a master can check that\n"
            ));
        }
    }
    Ok((set.name, before, after))
}

fn resolve_failure(error: plan::Error) -> Failure {
    match error {
        plan::Error::Change(error) if error.lacks_node_value() => {
            Failure::new(Exit::Usage, format!("{error}\nPass --node-name or --node-address."))
        }
        plan::Error::Change(error) => Failure::input(error),
        error => Failure::new(Exit::Refused, error.to_string()),
    }
}

/// Notes on the parts of an edit that the manifest does not show: side files and restarts.
fn notes(edit: &Edit) -> Vec<String> {
    let files = edit
        .files
        .keys()
        .map(|path| format!("only `apply` deals with the side file {}", path.display()));
    let restart = edit.restart.then(|| format!("only `apply` restarts {}", edit.component));
    let others = edit.settings.keys().filter(|setting| !setting.is_in_pod());
    let others = others.map(|setting| format!("only `apply` deals with {setting}"));
    files.chain(others).chain(restart).collect()
}
