//! Files of shell assignments, such as `/etc/os-release` and Platform9's `kube.env`. They are
//! read, never run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use crate::pattern;

#[derive(Debug, Default)]
pub struct Environment(BTreeMap<String, Variable>);

#[derive(Debug)]
pub struct Variable {
    pub value: String,
    /// The last file to set it.
    pub file: PathBuf,
}

static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r#"(?m)^[ \t]*(?:export[ \t]+)?(\w+)=((?:"(?:[^"\\]|\\[\s\S])*"|'[^']*'|[^\s"';])*)"#)
});
static PIECE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"'([^']*)'|"((?:[^"\\]|\\[\s\S])*)"|([^"']+)"#));
static EXPANSION: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"\\\n|\\(["$\\])|\$(\w+)|\$\{(\w+)(?::?-([^}]*))?\}"#));

impl Environment {
    pub fn add(&mut self, file: &Path, text: &str) {
        for assignment in ASSIGNMENT.captures_iter(text) {
            let value = PIECE.replace_all(&assignment[2], |piece: &Captures| match piece.get(1) {
                Some(literal) => literal.as_str().to_owned(),
                None => self.expand(piece.get(2).or(piece.get(3)).map_or("", |m| m.as_str())),
            });
            let variable = Variable { value: value.into_owned(), file: file.to_owned() };
            self.0.insert(assignment[1].to_owned(), variable);
        }
    }

    pub fn get(&self, name: &str) -> Option<&Variable> {
        self.0.get(name)
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.get(name).map(|variable| variable.value.as_str())
    }

    fn expand(&self, text: &str) -> String {
        let replaced = EXPANSION.replace_all(text, |found: &Captures| {
            let group = |index| found.get(index).map(|m| m.as_str());
            let set = group(2).or(group(3)).and_then(|name| self.value(name));
            group(1).or(set).or(group(4)).unwrap_or_default().to_owned()
        });
        replaced.into_owned()
    }
}

/// Splits as nodelet does: at `,--`, at `, ` and at white space, so a list of gates stays whole.
pub fn split_flags(value: &str) -> Vec<String> {
    value.replace(",--", " --").replace(", ", " ").split_whitespace().map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_file_can_extend_a_variable() {
        let mut environment = Environment::default();
        environment.add(Path::new("/a"), "export F=\"--v=2\"\r\n# F=no\nID=ubuntu # why\n");
        environment.add(Path::new("/b"), "  export F=\"${F},--x=\\\n$ID\"'$ID'\nG=${NONE:-d}\n");
        assert_eq!(environment.value("F"), Some("--v=2,--x=ubuntu$ID"));
        assert_eq!(environment.get("F").unwrap().file, Path::new("/b"));
        assert_eq!(environment.value("G"), Some("d"));
    }

    #[test]
    fn flags_split_without_breaking_a_list_of_gates() {
        let flags = split_flags("--feature-gates=A=true,B=true,--v=2, --a  --b");
        assert_eq!(flags, ["--feature-gates=A=true,B=true", "--v=2", "--a", "--b"]);
    }
}
