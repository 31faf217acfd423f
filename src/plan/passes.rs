//! Planning passes, each on the files as the ones before it would leave them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Disk, Entry, Error, Facts, Plan, Source, apply};
use crate::change::Change;
use crate::manifest::Pod;
use crate::profile::Profile;

/// A plan for each. If the first few would together only put back what is there, this master has
/// been through them already, and their plans are empty.
pub fn passes(changes: &[Change], profile: &Profile, mut facts: Facts) -> Result<Vec<Plan>, Error> {
    let mut plans = Vec::new();
    for change in changes {
        let plan = apply(change, profile, &facts)?;
        facts = after(facts, &plan)?;
        plans.push(plan);
    }
    let been_through = |plans: &[Plan]| {
        let files =
            plans.iter().flat_map(|plan| &plan.files).map(|f| (&f.path, &f.before, &f.after));
        let side = plans.iter().flat_map(|plan| &plan.side).map(|f| (&f.path, &f.before, &f.after));
        files.clone().count() + side.clone().count() > 0 && cancel_out(files) && cancel_out(side)
    };
    if let Some(count) = (2..=plans.len()).rfind(|count| been_through(&plans[..*count])) {
        plans[..count].fill(Plan::default());
    }
    Ok(plans)
}

fn cancel_out<'a, T: PartialEq + 'a>(
    edits: impl Iterator<Item = (&'a PathBuf, &'a T, &'a T)>,
) -> bool {
    let mut ends = BTreeMap::new();
    edits.for_each(|(path, before, after)| ends.entry(path).or_insert((before, after)).1 = after);
    ends.values().all(|(first, last)| first == last)
}

fn after(mut facts: Facts, plan: &Plan) -> Result<Facts, Error> {
    for Source { path, text, pod } in &mut facts.sources {
        if let Some(edit) = plan.files.iter().find(|edit| edit.path == *path) {
            *pod = Pod::parse(&edit.after)
                .map_err(|source| Error::Edit { path: path.clone(), source })?;
            text.clone_from(&edit.after);
        }
    }
    let written = plan.side.iter().map(|edit| (edit.path.clone(), edit.after.clone())).collect();
    facts.disk = Box::new(Overlay { under: facts.disk, written });
    Ok(facts)
}

struct Overlay {
    under: Box<dyn Disk>,
    written: BTreeMap<PathBuf, Option<Entry>>,
}

impl Disk for Overlay {
    fn place(&self, path: &Path) -> Result<PathBuf, String> {
        self.under.place(path)
    }

    fn look(&self, path: &Path) -> Result<Option<Entry>, String> {
        self.written.get(path).cloned().map_or_else(|| self.under.look(path), Ok)
    }

    fn is_link(&self, path: &Path) -> bool {
        self.under.is_link(path)
    }

    fn children(&self, directory: &Path) -> Vec<PathBuf> {
        let new = self.written.keys().filter(|path| path.parent() == Some(directory)).cloned();
        let all = self.under.children(directory).into_iter().chain(new);
        all.filter(|path| self.written.get(path) != Some(&None)).collect()
    }

    fn age(&self, path: &Path) -> Option<Duration> {
        self.under.age(path)
    }

    fn owner(&self, name: &str) -> Result<(u32, Option<u32>), String> {
        self.under.owner(name)
    }
}
