//! A component's arguments, read as the component reads them.

use super::Setting;

pub const FEATURE_GATES: &str = "feature-gates";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flags(Vec<Occurrence>);

/// One appearance of a flag among the arguments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Occurrence {
    pub name: String,
    pub value: String,
    pub index: usize,
    /// Whether the value is the next argument.
    pub two_items: bool,
}

impl Flags {
    pub fn parse(args: &[String]) -> Flags {
        let mut found = Vec::new();
        let mut words = args.iter().take_while(|word| *word != "--").enumerate().peekable();
        while let Some((index, word)) = words.next() {
            if is_value(word) {
                continue;
            }
            let verbosity = word.strip_prefix("-v").filter(|level| level.parse::<u32>().is_ok());
            let joined = verbosity.map(|level| ("v", level)).or_else(|| word.split_once('='));
            let (name, value, two_items) = match joined {
                Some((name, value)) => (name, value, false),
                // No component takes positional arguments, so such a word can only be a value.
                None => match words.next_if(|(_, next)| is_value(next)) {
                    Some((_, value)) => (word.as_str(), value.as_str(), true),
                    None => (word.as_str(), "true", false),
                },
            };
            found.push(Occurrence { name: canonical(name), value: value.into(), index, two_items });
        }
        Flags(found)
    }

    /// A flag's values in order, or a gate's effective value. Empty when it is absent.
    pub fn read(&self, setting: &Setting) -> Vec<String> {
        match setting {
            Setting::Flag(name) => {
                let mut values: Vec<_> = self.named(name).map(|flag| flag.value.clone()).collect();
                values.dedup();
                values
            }
            Setting::Gate(name) => self
                .named(FEATURE_GATES)
                .flat_map(|flag| flag.value.split(','))
                .filter_map(gate_entry)
                .filter(|(gate, _)| gate == name)
                .last()
                .map(|(_, value)| go_bool(value).map_or(value.into(), |on| on.to_string()))
                .into_iter()
                .collect(),
        }
    }

    pub fn last(&self, name: &str) -> Option<&str> {
        self.named(name).last().map(|flag| flag.value.as_str())
    }

    /// Each flag's name once, in order of first appearance.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let mut seen = std::collections::HashSet::new();
        self.0.iter().map(|flag| flag.name.as_str()).filter(move |name| seen.insert(*name))
    }

    pub fn all(&self) -> &[Occurrence] {
        &self.0
    }

    pub fn named<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a Occurrence> + use<'a> {
        let name = canonical(name);
        self.0.iter().filter(move |flag| flag.name == name)
    }
}

/// Whether `word`, after a flag with no `=`, is that flag's value rather than another flag.
pub fn is_value(word: &str) -> bool {
    word.strip_prefix('-').is_none_or(|rest| rest.chars().next().is_none_or(|c| c.is_ascii_digit()))
}

/// The name and value of one `Name=value` entry. `kube:Name` is the same gate as `Name`.
pub fn gate_entry(entry: &str) -> Option<(&str, &str)> {
    let (name, value) = entry.split_once('=')?;
    Some((name.trim().trim_start_matches("kube:"), value.trim()))
}

pub(super) fn canonical(name: &str) -> String {
    name.trim_start_matches('-').replace('_', "-")
}

pub(super) fn go_bool(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}
