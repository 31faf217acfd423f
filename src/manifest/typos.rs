//! Finds mistyped arguments: those that look right to a person, but that the component parses
//! differently.

use std::fmt;

use super::{Container, Pod, Refusal};
use crate::change::flags::{
    Occurrence, QUOTES, canonical, is_typographic_dash, joined_flags, takes_quoted_entries,
};
use crate::change::{Component, Edit, Flags, Setting};

#[derive(Clone, Debug, PartialEq)]
pub struct Typo {
    /// The index in the component's arguments.
    pub index: usize,
    has_separate_value: bool,
    kind: TypoKind,
    /// The intended flag, followed by any other flags that ended up inside its value.
    pub intended: Vec<IntendedFlag>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct IntendedFlag {
    pub name: String,
    pub value: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum TypoKind {
    Space,
    Dash,
    Quotes,
    Joined,
}

impl Pod {
    pub fn typos(&self, component: Component) -> Vec<Typo> {
        let arguments = self.container(component).and_then(Container::arguments);
        find(component, &arguments.unwrap_or_default())
    }
}

fn find(component: Component, arguments: &[String]) -> Vec<Typo> {
    let flags = Flags::parse(arguments);
    flags.all().iter().filter_map(|flag| typo(component, &arguments[flag.index], flag)).collect()
}

/// Returns `arguments`, with typos corrected in the flags that `edit` touches.
pub fn repaired(arguments: &[String], edit: &Edit) -> Result<Vec<String>, Refusal> {
    let mut corrected = arguments.to_vec();
    let is_edited =
        |meant: &IntendedFlag| edit.settings.keys().any(|s| s.flag() == Some(&meant.name));
    let whole = |IntendedFlag { name, .. }: &IntendedFlag| {
        let ways = [Setting::Flag(name.clone()), Setting::Repeated(name.clone())];
        ways.iter().find_map(|way| edit.settings.get(way))
    };
    for typo in find(edit.component, arguments) {
        let (own @ IntendedFlag { name, value }, index) = (&typo.intended[0], typo.index);
        // A stored change may ask for exactly this text, typo included.
        let is_wanted = |value: &String| arguments[index] == format!("--{name}={value}");
        if !typo.intended.iter().any(is_edited)
            || whole(own).is_some_and(|v| v.iter().any(is_wanted))
        {
            continue;
        }
        if typo.kind == TypoKind::Joined
            && !typo.intended.iter().all(|meant| whole(meant).is_some())
        {
            let reason = format!("{typo}; set or remove each of these flags in one change");
            return Err(Refusal { index, reason });
        }
        corrected[index] = format!("--{name}");
        match value {
            Some(value) if typo.has_separate_value => corrected[index + 1].clone_from(value),
            Some(value) => corrected[index] += &format!("={value}"),
            None => {}
        }
    }
    Ok(corrected)
}

fn typo(component: Component, word: &str, flag: &Occurrence) -> Option<Typo> {
    let two_items = flag.has_separate_value && !word.trim().contains(char::is_whitespace);
    let whole = if two_items { &format!("{}={}", word.trim_end(), flag.value) } else { word };
    let mut parts = parts(whole).into_iter().map(|part| read(component, part));
    let (own, flaw) = parts.next()??;
    let meant: Vec<_> = [own].into_iter().chain(parts.flatten().map(|(meant, _)| meant)).collect();
    let flaw = if meant.len() > 1 { TypoKind::Joined } else { flaw? };
    Some(Typo { index: flag.index, has_separate_value: two_items, kind: flaw, intended: meant })
}

/// Splits an argument that contains several flags, dropping any `- ` or `\` that YAML read as text.
fn parts(word: &str) -> Vec<&str> {
    let (mut parts, mut done) = (Vec::new(), 0);
    for at in joined_flags(word).map(|at| word[..at].trim_end_matches(QUOTES).len()) {
        let part = word[done..at].trim_end();
        if !part.is_empty() {
            parts.push(part.trim_end_matches(" -").trim_end_matches(" \\").trim_end());
            done = at;
        }
    }
    parts.push(&word[done..]);
    parts
}

fn read(component: Component, part: &str) -> Option<(IntendedFlag, Option<TypoKind>)> {
    let is_dash = |c| c == '-' || is_typographic_dash(c);
    let mut flaw = part.starts_with(char::is_whitespace).then_some(TypoKind::Space);
    let part = part.trim_start();
    let part = unquoted(part).inspect(|_| flaw = Some(TypoKind::Quotes)).unwrap_or(part);
    let (dashes, rest) = part.split_at(part.find(|c| !is_dash(c))?);
    let end = rest.find(|c: char| !(c.is_ascii_alphanumeric() || is_dash(c) || "_.".contains(c)));
    let (name, rest) = rest.split_at(end.unwrap_or(rest.len()));
    // To Kubernetes components, a single dash starts a series of one-letter flags.
    let allows_one_dash = component == Component::Etcd || name.len() == 1 || !rest.starts_with('=');
    if !(dashes == "--" || dashes == "-" && allows_one_dash) || !name.is_ascii() {
        flaw = Some(TypoKind::Dash);
    }
    let name = Some(canonical(&name.replace(is_dash, "-")))
        .filter(|name| name.starts_with(|c: char| c.is_ascii_alphabetic()))?;
    let value = match rest.strip_prefix('=') {
        None if rest.is_empty() => None,
        None if rest.trim_start_matches(':').starts_with(char::is_whitespace) => {
            flaw = Some(TypoKind::Space);
            let value = rest.trim_start_matches(':').trim();
            let value = value.strip_prefix('=').or(value.strip_prefix("- ")).unwrap_or(value);
            Some(value.trim_start()).filter(|value| !value.is_empty())
        }
        value => Some(value?),
    };
    let inside = value.and_then(unquoted).filter(|_| !takes_quoted_entries(&name));
    let meant = IntendedFlag { name, value: inside.or(value).map(Into::into) };
    Some((meant, flaw.or(inside.map(|_| TypoKind::Quotes))))
}

fn unquoted(text: &str) -> Option<&str> {
    text.strip_prefix(QUOTES)?.strip_suffix(QUOTES).filter(|inside| !inside.contains(QUOTES))
}

/// Never shows the value, which may be a secret.
impl fmt::Display for Typo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.intended.iter().map(|meant| format!("--{}", meant.name)).collect();
        let own = &names[0];
        match self.kind {
            TypoKind::Space => write!(f, "{own} has a stray space, or a space instead of `=`"),
            TypoKind::Dash => write!(f, "{own} has the wrong dashes; it needs two ASCII hyphens"),
            TypoKind::Quotes => {
                write!(f, "{own} has literal quotes, because no shell removes them")
            }
            TypoKind::Joined => write!(
                f,
                "the value of {own} contains {}, probably because a line is indented too far",
                names[1..].join(", ")
            ),
        }
    }
}
