//! After a key is rotated inside a KMS, values are still written under the same provider name. A
//! rewrite would find nothing to do, and the operator would wrongly believe that the old key is no
//! longer in use.

use std::collections::BTreeSet;

use crate::change::{Change, Guard};
use crate::checks::Check;
use crate::observe::encryption::files;
use crate::observe::encryption::stored::{Counts, Storage};
use crate::observe::master::Master;
use crate::plan::encryption::{Config, Resource};

/// Checks a change whose first pass is a rewrite, before any master has started that pass.
pub async fn check_rewrite(master: &Master, change: &Change) -> Option<Check> {
    let first = change.passes().remove(0).change;
    first.reencrypts().first()?;
    let node = master.node().await;
    let [config, _] = files::before_and_after(master.env.fs, &node.live_manifests, None, &[]);
    let config = config.ok()?;
    let named = first.reencrypts().iter().map(|name| Resource::from(name.as_str()));
    let resources = BTreeSet::from_iter(named.filter(|it| config.writer(it).prefix.is_kms()));
    match async { Storage::of(&node)?.count(&resources, &[&config], 0).await }.await {
        Ok(counts) => {
            resources.iter().find_map(|it| check_nothing_to_rewrite(&config, it, &counts))
        }
        Err(reason) => Some(super::unknown(reason)),
    }
}

pub(super) fn check_nothing_to_rewrite(
    config: &Config,
    resource: &Resource,
    counts: &Counts,
) -> Option<Check> {
    let writer = &config.writer(resource).prefix;
    let stored = counts.keys().filter(|(of, _)| of == resource).map(|(_, prefix)| prefix);
    (writer.is_kms() && stored.eq([writer])).then(|| {
        let summary =
            format!("all {resource} are already stored under {writer}, so none would be rewritten");
        Check::guard(Guard::Encryption, summary).next(
            "After rotating a key inside the KMS, add the same provider under a new name, move \
             it to first place, and then rewrite.",
        )
    })
}
