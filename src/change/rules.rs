//! What each name and value in a change must look like.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::flags::canonical;
use super::{Error, quantity, variables};
use crate::pattern;
use crate::spelling;

const LABEL: &str = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?";
const DOMAIN: &str = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*";

pub struct Rule {
    what: &'static str,
    shape: LazyLock<Regex>,
    advice: &'static str,
}

macro_rules! rule {
    ($name:ident, $what:literal, $shape:literal, $advice:literal) => {
        pub static $name: Rule = Rule {
            what: $what,
            shape: LazyLock::new(|| pattern(&format!("^(?:{})$", format!($shape)))),
            advice: $advice,
        };
    };
}

rule!(GATE, "feature gate", "[A-Za-z][A-Za-z0-9]*", "use letters and digits only");
rule!(MEMBER, "list member", r"\S+", "it must not be empty, or contain a space");
rule!(KEY, "key", r"[^\s,=]+", "it must not be empty, or contain a space, a comma or `=`");
rule!(IMAGE, "image", r"[\w][\w./:@-]*", "write REPOSITORY:TAG or REPOSITORY@DIGEST");
rule!(ENV, "variable", r"[A-Za-z_][\w.-]*", "use a letter, then letters, digits, `_`, `-` or `.`");
rule!(METADATA_KEY, "key", "({DOMAIN}/)?{LABEL}", "write NAME or DOMAIN/NAME, as Kubernetes does");
rule!(LABEL_VALUE, "label", "({LABEL})?", "use at most 63 letters, digits, `-`, `_` or `.`");
rule!(
    URL,
    "URL",
    r"https?://[^\s/@$]+(/[^\s$]*)?",
    "write http://HOST/PATH or https://HOST/PATH, with no credentials or variables"
);
rule!(OWNER, "owner", r"\w[\w.-]*(:\w[\w.-]*)?", "write USER or USER:GROUP");
rule!(
    VOLUME,
    "volume name",
    "[a-z0-9]([-a-z0-9]{{0,61}}[a-z0-9])?",
    "use at most 63 lower-case letters and digits, with `-` between them"
);

impl Rule {
    pub fn check(&self, text: &str) -> Result<String, Error> {
        if text.len() <= 4096 && self.shape.is_match(&variables::with_example_node(text)) {
            return one_line(self.what, text);
        }
        Err(Error::malformed(self.what, text, self.advice))
    }
}

pub fn name(what: &'static str, name: &str) -> Result<(), Error> {
    static SHAPE: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("^{DOMAIN}$")));
    if name.len() <= 63 && SHAPE.is_match(name) {
        return Ok(());
    }
    let rule = "use at most 63 lower-case letters and digits, with `-` or `.` between them";
    Err(Error::malformed(what, name, rule))
}

pub fn flag(typed: &str) -> Result<String, Error> {
    let name = canonical(typed);
    if !name.starts_with(|c: char| c.is_ascii_alphabetic())
        || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
    {
        let rule = "give the name alone: a letter, then letters, digits, `-`, `_` or `.`";
        return Err(Error::malformed("flag name", typed, rule));
    }
    Ok(name)
}

/// The error leaves the text out, since it may be a secret.
pub fn one_line(what: &'static str, text: &str) -> Result<String, Error> {
    if text.contains(char::is_control) {
        return Err(Error::Invalid(format!(
            "the {what} contains a line break or another control character"
        )));
    }
    Ok(text.into())
}

/// An absolute path, without doubled or trailing slashes.
pub fn path(text: &str) -> Result<String, Error> {
    let parts: Vec<_> = text.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    if !text.starts_with('/') || parts.is_empty() || parts.contains(&"..") || text.contains(':') {
        let rule = "give a full path below `/`, without `..` or `:`";
        return Err(Error::malformed("path", text, rule));
    }
    one_line("path", &format!("/{}", parts.join("/")))
}

pub fn mode(text: &str, secret: bool) -> Result<u32, Error> {
    let invalid = |rule| Err(Error::malformed("mode", text, rule));
    match u32::from_str_radix(text.trim_start_matches("0o"), 8) {
        // In a pod, 420 means 0644. Read as octal it gives others more than the owner.
        Ok(mode) if mode > 0o777 || (mode | mode >> 3) & !(mode >> 6) & 0o7 != 0 => invalid(
            "write it in octal, such as 0640, and give the owner at least the permissions of others",
        ),
        Ok(mode) if mode & 0o002 != 0 => invalid("it would let every user write"),
        Ok(mode) if secret && mode & 0o007 != 0 => invalid("it would let every user read a secret"),
        Ok(mode) => Ok(mode),
        Err(_) => invalid("write it in octal, such as 0640"),
    }
}

pub fn resource(name: &str) -> Result<String, Error> {
    const KNOWN: [&str; 3] = ["cpu", "memory", "ephemeral-storage"];
    if KNOWN.contains(&name) {
        return Ok(name.into());
    }
    Err(Error::Invalid(spelling::unknown("resource", name, &KNOWN)))
}

pub fn amount(text: &str) -> Result<String, Error> {
    let rule = "write a number with a unit, such as 250m or 2Gi";
    quantity(text).map(|_| text.into()).ok_or_else(|| Error::malformed("quantity", text, rule))
}
