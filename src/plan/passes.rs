//! Planning passes, each on the master as the ones before it would leave it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::desired::{DesiredState, Provenance};
use super::{Error, Facts, Plan, update};
use crate::change::ChangeSet;
use crate::profile::Profile;

/// Returns a plan for each set. From `first_of_change` on, the sets are the passes of one change.
/// If its first few passes together would leave the files as they are now, this master has already
/// been through them, and their plans are empty.
pub fn passes(
    sets: &[ChangeSet],
    first_of_change: usize,
    mut state: DesiredState,
    profile: &Profile,
    mut facts: Facts,
) -> Result<Vec<Plan>, Error> {
    let mut plans = Vec::new();
    for set in sets {
        let plan = update(set, &state, profile, &facts)?;
        state.apply_set(set, &plan.footprints, &Provenance::default());
        facts = after(facts, &plan)?;
        plans.push(plan);
    }
    let been_through = |plans: &[Plan]| {
        let files =
            plans.iter().flat_map(|plan| &plan.files).map(|f| (&f.path, &f.before, &f.after));
        let side =
            plans.iter().flat_map(|plan| &plan.side_files).map(|f| (&f.path, &f.before, &f.after));
        files.clone().count() + side.clone().count() > 0 && cancel_out(files) && cancel_out(side)
    };
    let own = &mut plans[first_of_change.min(sets.len())..];
    if let Some(count) = (2..=own.len()).rfind(|count| been_through(&own[..*count])) {
        for plan in &mut own[..count] {
            *plan = Plan { footprints: std::mem::take(&mut plan.footprints), ..Plan::default() };
        }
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

/// The master once `plan` has been carried out.
pub(super) fn after(mut facts: Facts, plan: &Plan) -> Result<Facts, Error> {
    for edit in &plan.files {
        facts.put_manifest(&edit.path, edit.after.clone())?;
    }
    facts.write(plan.side_files.iter().map(|it| (it.path.clone(), it.after.clone())).collect());
    for component in &plan.restarts {
        facts.assume_restarted(*component);
    }
    Ok(facts)
}
