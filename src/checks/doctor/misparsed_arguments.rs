//! Mistyped arguments that look right to a person, but that the component parses differently.

use super::{Diagnosis, DiagnosisInput, THIS_MASTER, set_flag};
use crate::change::flags::ACCUMULATING_FLAGS;
use crate::change::{Component, Flags};
use crate::manifest::Typo;

impl DiagnosisInput<'_> {
    pub(super) fn typos(&self, component: Component) -> Option<Diagnosis> {
        let pod = self.pod(component)?;
        let typos = Some(pod.typos(component)).filter(|typos| !typos.is_empty())?;
        let summary =
            format!("{component} has mistyped flags, which it does not parse as intended");
        let fault = Diagnosis::new("mistyped-flag", summary, typos.iter().map(Typo::to_string));
        Some(match corrections(&typos, &pod.flags(component)) {
            Some(edit) => fault
                .with_command(THIS_MASTER, format!("quorate apply --component {component} {edit}")),
            None => fault.advise("Give each of these flags its value with one `quorate apply`."),
        })
    }
}

/// If a flag also appears well formed, that value wins: it was added to correct the typo.
fn corrections(typos: &[Typo], flags: &Flags) -> Option<String> {
    let mut edits = indexmap::IndexMap::new();
    for meant in typos.iter().flat_map(|typo| &typo.intended) {
        let valid = flags.named(&meant.name).filter(|f| typos.iter().all(|t| t.index != f.index));
        let valid = valid.last().map(|flag| flag.value.as_str());
        let edit = set_flag(&meant.name, valid.or(meant.value.as_deref()).unwrap_or("true"))?;
        let is_repeated = edits.insert(&meant.name, edit).is_some() || valid.is_some();
        if is_repeated && ACCUMULATING_FLAGS.contains(&meant.name.as_str()) {
            return None;
        }
    }
    Some(edits.into_values().collect::<Vec<_>>().join(" "))
}
