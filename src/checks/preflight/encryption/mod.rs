//! Refusing a change of encryption keys after which some apiserver could not read what is stored.

mod kms;
mod passes;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use crate::cause;
use crate::change::Component::Apiserver;
use crate::change::Guard;
use crate::checks::{Check, Verdict};
use crate::observe::encryption::files;
use crate::observe::encryption::running::{self, Apiservers, LoadedConfig, PeerKeys};
use crate::observe::encryption::stored::{Counts, Storage};
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::plan::Plan;
use crate::plan::encryption::{Config, Key, Resource, resources};

pub use kms::check_rewrite;
pub use passes::check_passes;

const ADD_KEY_ADVICE: &str = "Add it in second place on every master, and only then move it first.";
const KEEP_KEY_ADVICE: &str = "Keep it after the new writing key until every master writes with that one, and \
    a `reencrypt` pass has rewritten what is stored.";
const PUBLISH_KEYS_ADVICE: &str = "A master publishes its keys while its agent runs, and at each `quorate \
    apply` there. If its encryption file is newer than its apiserver, restart that first.";

pub async fn check(master: &Master, node: &Node, plan: &Plan) -> Option<Check> {
    let pods = plan.intended.get(&Apiserver).map(|intended| [&intended.old_pod, &intended.pod]);
    let [old, new] =
        files::before_and_after(master.env.fs, &node.live_manifests, pods, &plan.side_files);
    let new = match new {
        _ if old == new && !plan.restarts.contains(&Apiserver) => return None,
        Err(_) if old == new => return None,
        Err(reason) => return Some(unknown(reason)),
        Ok(new) => new,
    };
    // A restart also loads any edit that was made to the file by hand.
    let is_in_force = match running::from_file(node, &[]) {
        LoadedConfig::Known(loaded) => loaded == new,
        LoadedConfig::Unknown => false,
        LoadedConfig::NotRunning => true,
    };
    if is_in_force && old.as_ref() == Ok(&new) {
        return None;
    }
    Some(check_key_change(master, node, old.ok(), new).await.unwrap_or_else(unknown))
}

fn unknown(reason: String) -> Check {
    Check::guard(Guard::Encryption, "it is unknown whether what is stored could still be decrypted")
        .evidence(reason.lines().map(Into::into))
}

async fn check_key_change(
    master: &Master,
    node: &Node,
    on_disk: Option<Config>,
    new: Config,
) -> Result<Check, String> {
    let chain = |error| cause::chain(&error);
    let state_store = master.state_store().await.map_err(chain)?;
    let apiservers = Apiservers::find(node, &state_store).await?;
    let (loaded, peers) = tokio::join!(apiservers.own(), apiservers.peers());
    let on_disk = on_disk.map(|config| apiservers.hash_secrets(config));
    let change = KeyChange { loaded, on_disk, new: apiservers.hash_secrets(new), peers };
    let counts =
        Storage::of(node)?.count(&change.resources_to_count(), &change.configs(), 0).await?;
    let mut check = change.check(&counts);
    // Waiting helps only if each peer whose keys are unknown has an agent to publish them.
    let agents = state_store.read().await.map_err(chain)?.agents;
    let has_agent = |peer: &PeerKeys| agents.iter().any(|it| it.address == Some(peer.address));
    if check.verdict == Verdict::Unknown && !change.peers_with_unknown_keys().all(has_agent) {
        check.verdict = Verdict::Fail;
    }
    Ok(check)
}

/// In all these configurations, each secret is replaced by the same keyed hash.
struct KeyChange {
    loaded: LoadedConfig,
    /// `None` if it cannot be read.
    on_disk: Option<Config>,
    new: Config,
    peers: Vec<PeerKeys>,
}

impl KeyChange {
    fn check(&self, counts: &Counts) -> Check {
        let resources = resources(self.configs());
        let objections = resources.iter().flat_map(|resource| {
            let dropped =
                self.dropped_keys(resource).filter_map(|key| self.check_dropped_key(resource, key));
            self.check_stored_values(resource, counts)
                .into_iter()
                .chain(self.check_new_writing_key(resource, counts))
                .chain(dropped)
        });
        objections.min_by_key(|check| check.verdict != Verdict::Fail).unwrap_or_else(|| {
            Check::new(Guard::Encryption, Verdict::Pass, "every apiserver can read what is stored")
        })
    }

    /// Refuses to make stored values unreadable.
    fn check_stored_values(&self, resource: &Resource, counts: &Counts) -> Option<Check> {
        let mut stored = counts.iter().filter(|((of, _), _)| of == resource);
        let ((_, prefix), count) = stored.find(|((_, prefix), _)| {
            self.dropped_keys(resource).any(|key| key.prefix == *prefix)
                || self.before().is_none() && !self.new.reads_prefix(resource, prefix)
        })?;
        let (summary, next) = match self.new.reads_prefix(resource, prefix) {
            true => (
                format!(
                    "{prefix} would get another secret, and stored {resource} need the old one"
                ),
                "Give a new key a name of its own, and keep the old key until all data is rewritten.",
            ),
            false => (
                format!("the apiserver would lose {prefix}, which stored {resource} need"),
                KEEP_KEY_ADVICE,
            ),
        };
        Some(
            Check::guard(Guard::Encryption, summary)
                .evidence([count.describe(resource, prefix)])
                .next(next),
        )
    }

    /// Refuses a new writing key that another master cannot decrypt with.
    fn check_new_writing_key(&self, resource: &Resource, counts: &Counts) -> Option<Check> {
        let key = self.new.writer(resource);
        if self.before().is_some_and(|before| before.writer(resource) == key) {
            return None;
        }
        let prefix = &key.prefix;
        let lacks = |theirs: &Config| match theirs.reads_prefix(resource, prefix) {
            _ if theirs.reads(resource, key) => None,
            true => Some(format!("has another secret for {prefix}")),
            false if *theirs == Config::default() => Some("has no encryption file".into()),
            false => Some(format!("does not have {prefix} for {resource}")),
        };
        // A master that only adopts a key that stored values already use does the others no harm.
        let in_use = counts.contains_key(&(resource.clone(), prefix.clone()));
        let repairs = match self.before() {
            Some(before) => in_use && !before.reads_prefix(resource, prefix),
            None => in_use || prefix.is_plaintext(),
        };
        let summary = format!("this apiserver would write {resource} with {prefix}");
        self.check_peers(lacks, !repairs, ADD_KEY_ADVICE, |certain| match certain {
            true => format!("{summary}, which another master cannot read"),
            false => format!("{summary}, which another master is not known to read"),
        })
    }

    /// Refuses to remove a key that an apiserver may still write with.
    fn check_dropped_key(&self, resource: &Resource, key: &Key) -> Option<Check> {
        let summary = format!("the apiserver would lose {}", key.prefix);
        if matches!(&self.loaded, LoadedConfig::Known(own) if own.writer(resource) == key) {
            let summary = format!("{summary}, with which it writes {resource} now");
            return Some(Check::guard(Guard::Encryption, summary).next(KEEP_KEY_ADVICE));
        }
        let writes = |theirs: &Config| {
            (theirs.writer(resource) == key).then(|| format!("writes {resource} with it"))
        };
        self.check_peers(
            writes,
            self.loaded != LoadedConfig::NotRunning,
            KEEP_KEY_ADVICE,
            |certain| match certain {
                true => format!("{summary}, with which another master still writes"),
                false => format!("{summary}, with which another master may still write"),
            },
        )
    }

    /// `summary` is told whether the fault is certain.
    fn check_peers(
        &self,
        fault: impl Fn(&Config) -> Option<String>,
        must_know: bool,
        safe_way: &str,
        summary: impl Fn(bool) -> String,
    ) -> Option<Check> {
        let (mut faults, mut doubts) = (Vec::new(), Vec::new());
        for PeerKeys { name, config, .. } in &self.peers {
            match config {
                Ok(config) => faults.extend(fault(config).map(|it| format!("{name} {it}"))),
                Err(reason) => doubts.extend(must_know.then(|| format!("{name}: {reason}"))),
            }
        }
        let check = Check::guard(Guard::Encryption, summary(!faults.is_empty()));
        if !faults.is_empty() {
            return Some(check.evidence(faults).next(safe_way));
        }
        let check = Check { verdict: Verdict::Unknown, ..check };
        (!doubts.is_empty())
            .then(|| check.evidence(doubts).next(format!("{safe_way} {PUBLISH_KEYS_ADVICE}")))
    }

    /// The configuration that this master's apiserver uses now, or would use if it were running.
    fn before(&self) -> Option<&Config> {
        match &self.loaded {
            LoadedConfig::Known(config) => Some(config),
            LoadedConfig::NotRunning => self.on_disk.as_ref(),
            LoadedConfig::Unknown => None,
        }
    }

    fn dropped_keys<'a>(&'a self, resource: &'a Resource) -> impl Iterator<Item = &'a Key> {
        let old = self.before().or(self.on_disk.as_ref());
        let keys = old.into_iter().flat_map(|config| config.readers(resource));
        keys.filter(|key| !self.new.reads(resource, key))
    }

    fn configs(&self) -> Vec<&Config> {
        let peers = self.peers.iter().flat_map(|peer| &peer.config);
        [&self.new].into_iter().chain(self.before()).chain(&self.on_disk).chain(peers).collect()
    }

    /// The resources whose stored values must be counted. Adding a key or swapping two does not
    /// need etcd to be read.
    fn resources_to_count(&self) -> BTreeSet<Resource> {
        let mut resources = resources(self.configs());
        resources.retain(|it| {
            self.dropped_keys(it).next().is_some()
                || self.before().is_none_or(|before| !before.reads(it, self.new.writer(it)))
        });
        resources
    }

    fn peers_with_unknown_keys(&self) -> impl Iterator<Item = &PeerKeys> {
        self.peers.iter().filter(|peer| peer.config.is_err())
    }
}
