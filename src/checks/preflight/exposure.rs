//! Refuses to give a service a secret in a place that any user can read.

use crate::checks::{Check, CheckId, Verdict};
use crate::plan::{FileEntry, Intended, SideEdit, mask};

pub fn checks(intended: &Intended, edits: &[SideEdit]) -> Vec<Check> {
    let Some([_, launch]) = &intended.launches else { return Vec::new() };
    let own = edits.iter().filter(|edit| launch.files.contains(&edit.path) && adds_secret(edit));
    let refusal = |edit: &SideEdit| {
        let path = edit.path.display();
        let next = if launch.unit_files.iter().any(|(unit, _)| *unit == edit.path) {
            "systemd shows a unit to every user. Give it an EnvironmentFile first.".into()
        } else if edit.after.as_ref()?.mode & 0o004 != 0 {
            format!("Run `chmod 600 {path}` first.")
        } else {
            return None;
        };
        let summary = format!("{path} would have a secret that every user can read");
        Some(Check::new(CheckId::Files, Verdict::Fail, summary).next(next))
    };
    own.filter_map(refusal).collect()
}

fn adds_secret(edit: &SideEdit) -> bool {
    let text = |entry: &Option<FileEntry>| {
        let content = entry.as_ref().and_then(|it| it.content.as_deref());
        String::from_utf8_lossy(content.unwrap_or_default()).into_owned()
    };
    !mask::secrets(&text(&edit.after)).is_subset(&mask::secrets(&text(&edit.before)))
}
