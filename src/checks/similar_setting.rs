//! Refusing to remove a setting that is absent when one with a similar name is present.

use super::{Check, CheckId, Verdict};
use crate::change::Guard;
use crate::manifest::NearMiss;

/// A name that appears in the component's help is not a typo. Absence from the help proves
/// nothing, since the flag may be hidden or retired.
pub fn check(miss: &NearMiss, help: &str) -> Option<Check> {
    // A plain word in lower case could be there as prose.
    let is_distinct = miss.name.contains(|c: char| c == '-' || c.is_uppercase());
    let mut words = help.split(|c: char| !(c.is_alphanumeric() || "-_".contains(c)));
    if is_distinct && words.any(|word| word == miss.name) {
        return None;
    }
    Some(match miss.is_typo {
        true => Check::guard(Guard::Spelling, miss.to_string()).next("Correct the name."),
        false => Check::new(CheckId::Change, Verdict::Warn, miss.to_string()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::Component;

    fn verdict(name: &str, present: &str, help: &str) -> Option<Verdict> {
        let miss = NearMiss::of(Component::Apiserver, "", name, &[present]).unwrap();
        check(&miss, help).map(|check| check.verdict)
    }

    #[test]
    fn a_name_that_the_component_knows_is_not_a_typo() {
        let help = "  --port int   Of the node.\n  --ports strings\n  kube:Gate=true|false";
        assert_eq!(verdict("--ports", "--port", help), None);
        assert_eq!(verdict("Gate", "Gates", help), None);
        assert_eq!(verdict("--ports", "--port", ""), Some(Verdict::Fail));
        assert_eq!(verdict("--por", "--port", help), Some(Verdict::Fail));
        assert_eq!(verdict("node", "Node", help), Some(Verdict::Fail));
    }

    #[test]
    fn a_retired_flag_beside_its_successor_is_only_a_warning() {
        assert_eq!(verdict("--insecure-port", "--secure-port", ""), Some(Verdict::Warn));
    }
}
