//! The Kubernetes versions a change is for.

use std::fmt;

use semver::{Comparator, Version};

use super::Error;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct When {
    pub kubernetes: Option<Range>,
}

impl When {
    pub fn check(&self, version: &Version) -> Result<(), String> {
        match &self.kubernetes {
            Some(range) if !range.contains(version) => {
                Err(format!("the change is for Kubernetes {range}, and this master runs {version}"))
            }
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Range {
    text: String,
    alternatives: Vec<Vec<Comparator>>,
}

impl Range {
    fn contains(&self, version: &Version) -> bool {
        // To semver a vendor's suffix is a pre-release, which no plain range matches.
        let release = Version::new(version.major, version.minor, version.patch);
        self.alternatives.iter().any(|all| all.iter().all(|bound| bound.matches(&release)))
    }
}

impl TryFrom<String> for Range {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let alternatives: Option<_> = text.split("||").map(bounds).collect();
        match alternatives {
            Some(alternatives) if !text.contains(char::is_control) => {
                Ok(Range { text, alternatives })
            }
            _ => Err(Error::malformed("version range", &text, "write 1.20 or \">=1.20, <1.21\"")),
        }
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

fn bounds(text: &str) -> Option<Vec<Comparator>> {
    let mut words = text.split([',', ' ']).filter(|word| !word.is_empty());
    let mut found = Vec::new();
    while let Some(word) = words.next() {
        let version = word.trim_start_matches(['<', '>', '=', '~', '^']);
        let operator = match &word[..word.len() - version.len()] {
            // semver would read a bare 1.20 as "1.20 or any later 1.x".
            "" | "==" => "=",
            operator => operator,
        };
        // Two exact versions can never both hold; the writer meant `||`.
        if operator == "=" && found.iter().any(|bound: &Comparator| bound.op == semver::Op::Exact) {
            return None;
        }
        let version = if version.is_empty() { words.next()? } else { version };
        let version = version.strip_prefix('v').unwrap_or(version);
        let version = [".x", ".X", ".*"].iter().fold(version, |v, any| v.trim_end_matches(any));
        let bound = Comparator::parse(&format!("{operator}{version}")).ok()?;
        // `>=1.20.0-0` is how Helm users admit vendor builds, which match here anyway.
        found.push(Comparator { pre: semver::Prerelease::EMPTY, ..bound });
    }
    (!found.is_empty()).then_some(found)
}

/// Reads a version as Kubernetes and its vendors print it, dropping any suffix.
pub fn parse_version(text: &str) -> Option<Version> {
    let text = text.trim();
    let release = text.strip_prefix('v').unwrap_or(text).split(['-', '+', '_']).next()?;
    let numbers: Option<Vec<u64>> = release.split('.').map(|part| part.parse().ok()).collect();
    match numbers?[..] {
        [major, minor] => Some(Version::new(major, minor, 0)),
        [major, minor, patch] => Some(Version::new(major, minor, patch)),
        _ => None,
    }
}
