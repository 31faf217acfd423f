//! The checks of a change's encryption files that can be made before its first pass.

use std::path::Path;

use super::ADD_KEY_ADVICE;
use crate::change::Component::Apiserver;
use crate::change::{Change, Guard};
use crate::checks::{Check, Verdict};
use crate::host::side;
use crate::observe::encryption::files::{self, Location};
use crate::observe::local::Node;
use crate::plan::encryption::{Config, resources};
use crate::plan::{FileEntry, Plan, SideEdit};
use crate::ports::Fs;

/// `plans` has one plan for each pass.
pub fn check_passes(node: &Node, change: &Change, plans: &[Plan], alone: bool) -> Option<Check> {
    let passes = change.passes();
    let names = |pass: usize, path: &Path| {
        let mut named = passes[pass].change.edits.iter().flat_map(|edit| edit.files.keys());
        named.any(|named| side::resolve(node.env.fs, named).is_ok_and(|real| real == path))
    };
    let replaced = replaced_file(
        node.env.fs,
        &Location::live(node.env.fs, &node.live_manifests),
        plans,
        names,
    );
    let kept = replaced.filter(|_| change.keeps_encryption()).map(|path| {
        let summary = format!("{} does not replace the encryption file {path}", change.name);
        Check::new(Guard::Encryption, Verdict::Fail, summary).next(
            "That file has other keys or resources. Run `quorate rotate encryption-key` on the \
             master whose file has them all, or edit it with a change of your own.",
        )
    });
    let [current, _] = files::before_and_after(node.env.fs, &node.live_manifests, None, &[]);
    kept.or_else(|| check_key_order(current.ok()?, plans).filter(|_| !alone))
}

fn config(entry: &Option<FileEntry>) -> Option<Config> {
    Config::parse(entry.as_ref()?.content.as_ref()?)
}

fn written_configs(plan: &Plan) -> impl Iterator<Item = (&SideEdit, Config)> {
    plan.side_files.iter().filter_map(|edit| Some((edit, config(&edit.after)?)))
}

/// Whether all that could be read still can, and nothing that was encrypted no longer is.
fn only_adds_keys(edit: &SideEdit) -> bool {
    config(&edit.before).zip(config(&edit.after)).is_some_and(|(old, new)| {
        resources([&old]).iter().all(|it| {
            old.readers(it).iter().all(|key| new.reads(it, key))
                && (old.writer(it).prefix.is_plaintext() || !new.writer(it).prefix.is_plaintext())
        })
    })
}

/// An existing encryption file that the change would replace or stop using, and whose content does
/// not come from one of its passes. `names` says whether a pass lists a file at a path, even one
/// that needs no edit.
pub(super) fn replaced_file(
    fs: &dyn Fs,
    live: &Location,
    plans: &[Plan],
    names: impl Fn(usize, &Path) -> bool,
) -> Option<String> {
    let edits = || plans.iter().flat_map(written_configs).map(|(edit, _)| edit);
    let content =
        |entry: &Option<FileEntry>| entry.as_ref().and_then(|entry| entry.content.clone());
    let own: Vec<_> = edits().map(|edit| content(&edit.after)).collect();
    let foreign = |(pass, plan): (usize, &Plan)| {
        let mut edits = written_configs(plan).map(|(edit, _)| edit);
        let found = edits.find(|edit| {
            edit.before.is_some()
                && !own.contains(&content(&edit.before))
                && !only_adds_keys(edit)
                && !(0..pass).any(|earlier| names(earlier, &edit.path))
        });
        found.map(|edit| edit.path.display().to_string())
    };
    let pods = plans.iter().filter_map(|plan| plan.intended.get(&Apiserver));
    let moves = pods.map(|pod| Location::in_pod(fs, &pod.pod)).any(|new| new != *live);
    match live {
        Location::Host(path) if moves => Some(path.display().to_string()),
        Location::Container(path) => Some(path.clone()),
        _ => plans.iter().enumerate().find_map(foreign),
    }
}

/// Refuses a later pass that writes with a key that the previous pass's configuration cannot read.
pub(super) fn check_key_order(mut current: Config, plans: &[Plan]) -> Option<Check> {
    for (index, plan) in plans.iter().enumerate() {
        let Some((_, next)) = written_configs(plan).next() else { continue };
        if let Some((resource, key)) = next.unreadable_by(&current).first().filter(|_| index > 0) {
            let summary = format!(
                "pass {} would write {resource} with {}, which the other masters cannot read by then",
                index + 1,
                key.prefix
            );
            return Some(Check::guard(Guard::Encryption, summary).next(ADD_KEY_ADVICE));
        }
        current = next;
    }
    None
}
