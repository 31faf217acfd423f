//! Unified diffs.

use std::path::Path;

use similar::TextDiff;

/// A patch that `patch` applies, or nothing if the texts are equal.
pub fn unified(path: &Path, before: &str, after: &str) -> String {
    let name = path.to_string_lossy();
    TextDiff::from_lines(before, after).unified_diff().header(&name, &name).to_string()
}

impl super::FileEdit {
    /// The diff for people and logs, with secret-looking values hidden.
    pub fn masked_diff(&self) -> String {
        super::mask::mask(&unified(&self.path, &self.before, &self.after))
    }
}
