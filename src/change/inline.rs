//! A change given on the command line.

use super::{Change, Component, Edit, Error, Setting, When, check_name};

impl Change {
    pub fn inline(
        name: Option<String>,
        component: Component,
        gates: &[String],
        set: &[String],
        remove: &[String],
    ) -> Result<Change, Error> {
        let mut wanted = Vec::new();
        for entry in gates.iter().flat_map(|list| list.split(',')) {
            let rule = "write NAME=true, NAME=false, or NAME=null to remove the gate";
            let (gate, value) = entry
                .split_once('=')
                .ok_or_else(|| Error::malformed("feature gate", entry, rule))?;
            let value = Some(value.trim()).filter(|value| *value != "null");
            wanted.push((Setting::Gate(gate.trim().into()), value.map(String::from)));
        }
        for entry in set {
            // Never written bare: a flag that does need a value would swallow the next argument.
            let (flag, value) = entry.split_once('=').unwrap_or((entry, "true"));
            wanted.push((Setting::Flag(flag.into()), Some(value.into())));
        }
        wanted.extend(remove.iter().map(|flag| (Setting::Flag(flag.clone()), None)));

        let edit = Edit::new(component, wanted)?;
        let name = name.unwrap_or_else(|| default_name(&edit));
        check_name("change name", &name)?;
        Ok(Change {
            name,
            description: None,
            when: When::default(),
            edits: vec![edit],
            verify: Vec::new(),
        })
    }
}

/// After the first setting and never its value, since names are shown to all and stored in etcd.
fn default_name(edit: &Edit) -> String {
    let first = edit.settings().map(|(Setting::Flag(name) | Setting::Gate(name), _)| name).next();
    let words =
        first.into_iter().flat_map(|name| name.split(['-', '.'])).filter(|word| !word.is_empty());
    let name = ["inline"].into_iter().chain(words).collect::<Vec<_>>().join("-").to_lowercase();
    name.chars().take(63).collect::<String>().trim_end_matches('-').into()
}
