//! Protects encryption at rest: a run rolls back only to a configuration that can decrypt whatever
//! the new one has written.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Executor, POLL_INTERVAL};
use crate::change::Component::Apiserver;
use crate::host::files;
use crate::host::manifests::Manifests;
use crate::journal::run::Run;
use crate::manifest::Pod;
use crate::observe::encryption::files::before_and_after;
use crate::observe::encryption::running;
use crate::observe::encryption::stored::Storage;
use crate::plan::encryption::Config;
use crate::profile::Profile;
use crate::protocol::run::event::{Direction, Fault};

/// The file in a run's directory that holds etcd's revision from before the new key could be used.
const REVISION_FILE: &str = "etcd-revision.json";

/// The configuration before and after a run, if the old cannot read what the new writes.
pub fn one_way_key_change(profile: &Profile, run: &Run) -> Result<Option<[Config; 2]>, Fault> {
    if run.state.plan_so_far().is_none_or(|planned| !planned.changes_apiserver()) {
        return Ok(None);
    }
    let done = run.load_edits()?;
    let pods = done.files.iter().find_map(|edit| {
        let pods = [Pod::parse(&edit.before).ok()?, Pod::parse(&edit.after).ok()?];
        pods[0].container(Apiserver).is_some().then_some(pods)
    });
    let live = Manifests::live(run.env.fs, profile);
    let [Ok(old), Ok(new)] = before_and_after(
        run.env.fs,
        &live,
        pods.as_ref().map(<[_; 2]>::each_ref),
        &done.side_files,
    ) else {
        return Ok(None);
    };
    Ok((!new.unreadable_by(&old).is_empty()).then_some([old, new]))
}

impl Executor<'_> {
    /// Without the revision, every value under the new key's name counts as this run's.
    pub(super) async fn save_etcd_revision(&self, run: &Run) -> Result<(), Fault> {
        if !run.state.disrupted
            && one_way_key_change(self.profile(), run)?.is_some()
            && let Ok(storage) = Storage::of(&self.master.node().await)
            && let Ok(revision) = storage.revision().await
        {
            let note = json!({"format": 1, "revision": revision}).to_string();
            files::create(self.master.env.fs, &run.directory.join(REVISION_FILE), note, 0o600)?;
        }
        Ok(())
    }

    /// Checks again after a rollback, since the new apiserver may have written between the last
    /// check and its exit. On a second try, a person has chosen the old file and is not overruled.
    pub(super) async fn confirm_old_keys(&self, run: &Run) -> Result<(), Fault> {
        if run.state.direction == Direction::Undo && !run.state.is_manual_retry {
            self.require_old_keys_suffice(run).await?;
        }
        Ok(())
    }

    /// Publishes which keys this apiserver runs with before the lock is released, so that the next
    /// master knows.
    pub(super) async fn publish_keys(&self, run: &Run) {
        let disrupts = run
            .state
            .planned
            .iter()
            .any(|it| it.disrupts.contains(&Apiserver) || it.changes_apiserver());
        if disrupts && run.state.disrupted {
            running::publish(self.master).await;
        }
    }

    pub(super) async fn require_old_keys_suffice(&self, run: &Run) -> Result<(), Fault> {
        let Some([old, new]) =
            one_way_key_change(self.profile(), run)?.filter(|_| run.state.disrupted)
        else {
            return Ok(());
        };
        let note =
            files::read(self.master.env.fs, &run.directory.join(REVISION_FILE)).unwrap_or_default();
        let note: Value = serde_json::from_str(&note).unwrap_or_default();
        let since = note["revision"].as_i64().filter(|_| note["format"] == 1).unwrap_or(0);
        let (writers, began) = (new.unreadable_by(&old), Instant::now());
        let resources = writers.iter().map(|(resource, _)| resource.clone()).collect();
        let count = async || {
            Storage::of(&self.master.node().await)?.count(&resources, &[&old, &new], since).await
        };
        let evidence = loop {
            match count().await {
                Ok(counts) => {
                    break writers.iter().find_map(|(resource, key)| {
                        let count = counts.get(&(resource.clone(), key.prefix.clone()))?;
                        Some(count.describe(resource, &key.prefix))
                    });
                }
                Err(reason) if began.elapsed() >= self.timeouts().cluster => break Some(reason),
                Err(_) => tokio::time::sleep(POLL_INTERVAL * 4).await,
            }
        };
        evidence.map_or(Ok(()), |evidence| {
            let keys = crate::list(writers.iter().map(|(_, key)| &key.prefix));
            let message = format!(
                "the old configuration lacks {keys}, with which the apiserver may have written\n\
                 {evidence}\n\
                 Run `quorate recover --finish`, or apply a corrective change that keeps it."
            );
            Err(Fault::refusal(message))
        })
    }
}
