//! Arguments that a person reads as one thing and the component as another.

use super::{DiagnosisInput, Fault, HERE, set_flag};
use crate::change::flags::APPENDING;
use crate::change::{Component, Flags};
use crate::manifest::Typo;

impl DiagnosisInput<'_> {
    pub(super) fn typos(&self, component: Component) -> Option<Fault> {
        let pod = self.pod(component)?;
        let typos = Some(pod.typos(component)).filter(|typos| !typos.is_empty())?;
        let summary = format!("{component} does not get its flags as they were meant");
        let fault = Fault::new("mistyped-flag", summary, typos.iter().map(Typo::to_string));
        Some(match corrections(&typos, &pod.flags(component)) {
            Some(edit) => fault.run(HERE, format!("quorate apply --component {component} {edit}")),
            None => fault.advise("Give each of these flags its value with one `quorate apply`."),
        })
    }
}

/// Where a flag is also there in a sound form, that one was written to correct it.
fn corrections(typos: &[Typo], flags: &Flags) -> Option<String> {
    let mut edits = indexmap::IndexMap::new();
    for meant in typos.iter().flat_map(|typo| &typo.meant) {
        let sound = flags.named(&meant.name).filter(|f| typos.iter().all(|t| t.index != f.index));
        let sound = sound.last().map(|flag| flag.value.as_str());
        let edit = set_flag(&meant.name, sound.or(meant.value.as_deref()).unwrap_or("true"))?;
        let is_repeated = edits.insert(&meant.name, edit).is_some() || sound.is_some();
        if is_repeated && APPENDING.contains(&meant.name.as_str()) {
            return None;
        }
    }
    Some(edits.into_values().collect::<Vec<_>>().join(" "))
}
