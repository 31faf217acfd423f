//! Unified diffs.

use std::path::Path;

use similar::algorithms::{Capture, Compact, Replace, myers};
use similar::group_diff_ops;
use similar::udiff::UnifiedHunkHeader;

use super::encryption::Config;
use super::mask::{self, MASK, mask};
use super::{Access, FileEdit, FileEntry, PermissionEdit, Plan, SideEdit};
use crate::change::Component;

const CONTEXT: usize = 3;

/// A patch that `patch` applies, or nothing if the texts are equal.
pub fn unified(path: &Path, before: &str, after: &str) -> String {
    render(path, [before, after], [before, after])
}

impl FileEdit {
    /// The diff for people and logs. Whole files are masked, because a secret's name can lie just
    /// outside a hunk, but the real lines are compared, so that a changed secret still shows.
    pub fn masked_diff(&self) -> String {
        let [before, after] = [&self.before, &self.after].map(|text| mask::manifest(text));
        render(&self.path, [&self.before, &self.after], [&before, &after])
    }
}

impl SideEdit {
    /// A line on what happens to the path, and then the diff of any content that may be shown.
    pub fn masked_diff(&self) -> String {
        let form = Access::of;
        let directory = self.before.iter().chain(&self.after).any(FileEntry::is_directory);
        let kind = if directory {
            "directory"
        } else if self.secret {
            "secret file"
        } else {
            "file"
        };
        let path = self.path.display();
        let headline = match (self.before.as_ref().map(form), self.after.as_ref().map(form)) {
            (None, Some(new)) => format!("create {kind} {path} ({new})"),
            (Some(old), Some(new)) if old != new => {
                format!("change {kind} {path} (from {old} to {new})")
            }
            (Some(_), Some(_)) => format!("change {kind} {path}"),
            (_, None) => format!("remove {kind} {path}"),
        };
        headline + "\n" + &self.content_diff()
    }

    fn content_diff(&self) -> String {
        let contents = [&self.before, &self.after].map(|entry| {
            entry.as_ref().and_then(|entry| entry.content.as_deref()).unwrap_or_default()
        });
        if let Some(diff) = self.keys_diff(contents) {
            return diff;
        }
        if self.secret || contents[0] == contents[1] {
            return String::new();
        }
        let hide = if self.before.iter().chain(&self.after).all(FileEntry::is_harmless) {
            mask
        } else if self.readers.iter().any(|it| matches!(it, Component::Etcd | Component::Kubelet)) {
            mask::service_file
        } else {
            return "(its content is not shown, since it may hold a secret)\n".into();
        };
        let [before, after] = contents.map(String::from_utf8_lossy);
        render(&self.path, [&before, &after], [&hide(&before), &hide(&after)])
    }

    /// The diff of an EncryptionConfiguration. Keys are masked, but a changed one still shows.
    fn keys_diff(&self, contents: [&[u8]; 2]) -> Option<String> {
        let configs = contents.map(Config::parse);
        configs.iter().flatten().next()?;
        let configs = configs.map(Option::unwrap_or_default);
        let [before, after] = configs.each_ref().map(|config| config.outline(|secret| secret));
        let [old, new] = configs.each_ref().map(|config| config.outline(|_| MASK));
        Some(render(&self.path, [&before, &after], [&old, &new]))
    }
}

/// Each path with its diff for people and logs.
pub fn masked<'a>(
    files: &'a [FileEdit],
    side: &'a [SideEdit],
    permissions: &'a [PermissionEdit],
) -> Vec<(&'a Path, String)> {
    let files = files.iter().map(|file| (&*file.path, file.masked_diff()));
    let side = side.iter().map(|file| (&*file.path, file.masked_diff()));
    let permissions = permissions.iter().map(|PermissionEdit { path, before, after }| {
        (&**path, format!("change {} (from {before} to {after})\n", path.display()))
    });
    files.chain(side).chain(permissions).collect()
}

impl Plan {
    pub fn masked_diffs(&self) -> Vec<(&Path, String)> {
        masked(&self.files, &self.side_files, &self.permissions)
    }
}

/// Truncates to `most` characters, and adds a line saying that `where_else` shows the whole diff.
pub fn truncate(diff: String, most: usize, where_else: &str) -> String {
    match diff.char_indices().nth(most) {
        Some((end, _)) => format!("{}\n(cut short; {where_else} shows it all)\n", &diff[..end]),
        None => diff,
    }
}

fn render(path: &Path, compared: [&str; 2], shown: [&str; 2]) -> String {
    // To `patch`, only a line feed ends a line.
    let [compared, shown] = [compared, shown]
        .map(|texts| texts.map(|text| text.split_inclusive('\n').collect::<Vec<_>>()));
    let [old, new] = compared.each_ref().map(Vec::as_slice);
    // Not through `TextDiff`, which links in every algorithm several times over.
    let mut ops = Compact::new(Replace::new(Capture::new()), old, new);
    let Ok(()) = myers::diff(&mut ops, old, 0..old.len(), new, 0..new.len());
    let mut text = String::new();
    for hunk in group_diff_ops(ops.into_inner().into_inner().into_ops(), CONTEXT) {
        text += &format!("{}\n", UnifiedHunkHeader::new(&hunk));
        for change in hunk.iter().flat_map(|op| op.iter_changes(&shown[0], &shown[1])) {
            let line: &str = change.value();
            let ending = if line.ends_with('\n') { "" } else { "\n\\ No newline at end of file\n" };
            text += &format!("{}{line}{ending}", change.tag());
        }
    }
    if text.is_empty() { text } else { format!("--- {0}\n+++ {0}\n{text}", path.display()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_even_when_its_name_is_outside_the_hunk() {
        let before = "- name: ANY\n  value: hunter2\n- a\n- b\n- --password=one\n".to_owned();
        let edit = FileEdit { path: "m".into(), after: before.replace("one", "two"), before };
        let hunk = "@@ -2,4 +2,4 @@\n   value: <masked>\n - a\n - b\n\
                    -- --password=<masked>\n+- --password=<masked>\n";
        assert_eq!(edit.masked_diff(), format!("--- m\n+++ m\n{hunk}"));
    }
}
