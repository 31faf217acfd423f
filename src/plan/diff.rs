//! Unified diffs.

use std::path::Path;

use similar::TextDiff;
use similar::udiff::UnifiedDiffHunk;

use super::FileEdit;
use super::mask::mask;

const CONTEXT: usize = 3;

/// A patch that `patch` applies, or nothing if the texts are equal.
pub fn unified(path: &Path, before: &str, after: &str) -> String {
    render(path, [before, after], [before, after])
}

impl FileEdit {
    /// The diff for people and logs. Whole files are masked, because a secret's name can lie just
    /// outside a hunk, but the real lines are compared, so that a changed secret still shows.
    pub fn masked_diff(&self) -> String {
        render(&self.path, [&self.before, &self.after], [&mask(&self.before), &mask(&self.after)])
    }
}

fn render(path: &Path, compared: [&str; 2], shown: [&str; 2]) -> String {
    // To `patch`, only a line feed ends a line.
    let [compared, shown] = [compared, shown]
        .map(|texts| texts.map(|text| text.split_inclusive('\n').collect::<Vec<_>>()));
    let mut config = TextDiff::configure();
    config.newline_terminated(true);
    let groups = config.diff_slices(&compared[0], &compared[1]).grouped_ops(CONTEXT);
    if groups.is_empty() {
        return String::new();
    }
    let lines = config.diff_slices(&shown[0], &shown[1]);
    let hunks = groups.into_iter().map(|ops| UnifiedDiffHunk::new(ops, &lines, true).to_string());
    format!("--- {0}\n+++ {0}\n{1}", path.display(), hunks.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_even_when_its_name_is_outside_the_hunk() {
        let before = "- name: API_TOKEN\n  value: hunter2\na:\nb:\n- --password=one\n".to_owned();
        let edit = FileEdit { path: "m".into(), after: before.replace("one", "two"), before };
        let hunk = "@@ -2,4 +2,4 @@\n   value: <masked>\n a:\n b:\n\
                    -- --password=<masked>\n+- --password=<masked>\n";
        assert_eq!(edit.masked_diff(), format!("--- m\n+++ m\n{hunk}"));
    }
}
