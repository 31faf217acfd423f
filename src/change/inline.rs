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

        let mut change = Change {
            name: String::new(),
            description: None,
            when: When::default(),
            edits: vec![Edit::new(component, wanted)?],
            verify: Vec::new(),
        };
        change.name = name.unwrap_or_else(|| format!("inline-{}", &change.digest()[..8]));
        check_name("change name", &change.name)?;
        Ok(change)
    }
}
