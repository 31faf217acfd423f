//! A key that was rotated inside a KMS writes under the same name. A rewrite would find nothing, and
//! the operator would take the old key to be out of use.

use std::collections::BTreeSet;

use crate::change::{Change, Guard};
use crate::checks::Check;
use crate::observe::encryption::files;
use crate::observe::encryption::stored::{Counts, Storage};
use crate::observe::master::Master;
use crate::plan::encryption::{Config, Resource};

/// For a change that begins with its rewrite. It is asked before any master has started on that.
pub async fn check_rewrite(master: &Master, change: &Change) -> Option<Check> {
    let first = change.passes().remove(0).change;
    first.reencrypts().first()?;
    let node = master.node().await;
    let [config, _] = files::around(master.env.fs, &node.live, None, &[]);
    let config = config.ok()?;
    let named = first.reencrypts().iter().map(|name| Resource::from(name.as_str()));
    let resources = BTreeSet::from_iter(named.filter(|it| config.writer(it).prefix.is_kms()));
    match async { Storage::of(&node)?.count(&resources, &[&config], 0).await }.await {
        Ok(counts) => resources.iter().find_map(|it| nothing_to_find(&config, it, &counts)),
        Err(reason) => Some(super::unknown(reason)),
    }
}

pub(super) fn nothing_to_find(
    config: &Config,
    resource: &Resource,
    counts: &Counts,
) -> Option<Check> {
    let writer = &config.writer(resource).prefix;
    let stored = counts.keys().filter(|(of, _)| of == resource).map(|(_, prefix)| prefix);
    (writer.is_kms() && stored.eq([writer])).then(|| {
        let summary = format!("all {resource} are under {writer}, so none would be rewritten");
        Check::guard(Guard::Encryption, summary).next(
            "After rotating a key inside the KMS, add the same provider under a new name, move \
             that first, and then rewrite.",
        )
    })
}
