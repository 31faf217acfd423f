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
    two_items: bool,
    flaw: Flaw,
    /// The intended flag, followed by any other flags that ended up inside its value.
    pub meant: Vec<Meant>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Meant {
    pub name: String,
    pub value: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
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
    let is_edited = |meant: &Meant| edit.settings.keys().any(|s| s.flag() == Some(&meant.name));
    let whole = |Meant { name, .. }: &Meant| {
        let ways = [Setting::Flag(name.clone()), Setting::Repeated(name.clone())];
        ways.iter().find_map(|way| edit.settings.get(way))
    };
    for typo in find(edit.component, arguments) {
        let (own @ Meant { name, value }, index) = (&typo.meant[0], typo.index);
        // A stored change may ask for exactly this text, typo included.
        let is_wanted = |value: &String| arguments[index] == format!("--{name}={value}");
        if !typo.meant.iter().any(is_edited) || whole(own).is_some_and(|v| v.iter().any(is_wanted))
        {
            continue;
        }
        if typo.flaw == Flaw::Joined && !typo.meant.iter().all(|meant| whole(meant).is_some()) {
            let reason = format!("{typo}; set or remove each of these flags in one change");
            return Err(Refusal { index, reason });
        }
        corrected[index] = format!("--{name}");
        match value {
            Some(value) if typo.two_items => corrected[index + 1].clone_from(value),
            Some(value) => corrected[index] += &format!("={value}"),
            None => {}
        }
    }
    Ok(corrected)
}

fn typo(component: Component, word: &str, flag: &Occurrence) -> Option<Typo> {
    let two_items = flag.two_items && !word.trim().contains(char::is_whitespace);
    let whole = if two_items { &format!("{}={}", word.trim_end(), flag.value) } else { word };
    let mut parts = parts(whole).into_iter().map(|part| read(component, part));
    let (own, flaw) = parts.next()??;
    let meant: Vec<_> = [own].into_iter().chain(parts.flatten().map(|(meant, _)| meant)).collect();
    let flaw = if meant.len() > 1 { Flaw::Joined } else { flaw? };
    Some(Typo { index: flag.index, two_items, flaw, meant })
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

fn read(component: Component, part: &str) -> Option<(Meant, Option<Flaw>)> {
    let is_dash = |c| c == '-' || is_typographic_dash(c);
    let mut flaw = part.starts_with(char::is_whitespace).then_some(Flaw::Space);
    let part = part.trim_start();
    let part = unquoted(part).inspect(|_| flaw = Some(Flaw::Quotes)).unwrap_or(part);
    let (dashes, rest) = part.split_at(part.find(|c| !is_dash(c))?);
    let end = rest.find(|c: char| !(c.is_ascii_alphanumeric() || is_dash(c) || "_.".contains(c)));
    let (name, rest) = rest.split_at(end.unwrap_or(rest.len()));
    // To Kubernetes components, a single dash starts a series of one-letter flags.
    let allows_one_dash = component == Component::Etcd || name.len() == 1 || !rest.starts_with('=');
    if !(dashes == "--" || dashes == "-" && allows_one_dash) || !name.is_ascii() {
        flaw = Some(Flaw::Dash);
    }
    let name = Some(canonical(&name.replace(is_dash, "-")))
        .filter(|name| name.starts_with(|c: char| c.is_ascii_alphabetic()))?;
    let value = match rest.strip_prefix('=') {
        None if rest.is_empty() => None,
        None if rest.trim_start_matches(':').starts_with(char::is_whitespace) => {
            flaw = Some(Flaw::Space);
            let value = rest.trim_start_matches(':').trim();
            let value = value.strip_prefix('=').or(value.strip_prefix("- ")).unwrap_or(value);
            Some(value.trim_start()).filter(|value| !value.is_empty())
        }
        value => Some(value?),
    };
    let inside = value.and_then(unquoted).filter(|_| !takes_quoted_entries(&name));
    let meant = Meant { name, value: inside.or(value).map(Into::into) };
    Some((meant, flaw.or(inside.map(|_| Flaw::Quotes))))
}

fn unquoted(text: &str) -> Option<&str> {
    text.strip_prefix(QUOTES)?.strip_suffix(QUOTES).filter(|inside| !inside.contains(QUOTES))
}

/// Never shows the value, which may be a secret.
impl fmt::Display for Typo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.meant.iter().map(|meant| format!("--{}", meant.name)).collect();
        let own = &names[0];
        match self.flaw {
            Flaw::Space => write!(f, "{own} has a stray space, or a space instead of `=`"),
            Flaw::Dash => write!(f, "{own} has the wrong dashes; it needs two ASCII hyphens"),
            Flaw::Quotes => write!(f, "{own} has literal quotes, because no shell removes them"),
            Flaw::Joined => write!(
                f,
                "the value of {own} contains {}, probably because a line is indented too far",
                names[1..].join(", ")
            ),
        }
    }
}
