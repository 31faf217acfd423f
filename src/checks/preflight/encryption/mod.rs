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
use crate::observe::encryption::running::{self, Apiservers, Loaded, PeerKeys};
use crate::observe::encryption::stored::{Counts, Storage};
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::plan::Plan;
use crate::plan::encryption::{Config, Key, Resource, resources};

pub use kms::check_rewrite;
pub use passes::check_passes;

const ADD_SECOND: &str = "Add it in second place on every master, and only then move it first.";
const KEEP: &str = "Keep it after the new writing key until every master writes with that one, and \
    a `reencrypt` pass has rewritten what is stored.";
const PUBLISH: &str = "A master publishes its keys while its agent runs, and at each `quorate \
    apply` there. If its encryption file is newer than its apiserver, restart that first.";

pub async fn check(master: &Master, node: &Node, plan: &Plan) -> Option<Check> {
    let pods = plan.intended.get(&Apiserver).map(|intended| [&intended.was, &intended.pod]);
    let [old, new] = files::around(master.env.fs, &node.live, pods, &plan.side);
    let new = match new {
        _ if old == new && !plan.restarts.contains(&Apiserver) => return None,
        Err(_) if old == new => return None,
        Err(reason) => return Some(unknown(reason)),
        Ok(new) => new,
    };
    // A restart also loads any edit that was made to the file by hand.
    let is_in_force = match running::from_file(node, &[]) {
        Loaded::Known(loaded) => loaded == new,
        Loaded::Unknown => false,
        Loaded::NotRunning => true,
    };
    if is_in_force && old.as_ref() == Ok(&new) {
        return None;
    }
    Some(ask(master, node, old.ok(), new).await.unwrap_or_else(unknown))
}

fn unknown(reason: String) -> Check {
    Check::guard(Guard::Encryption, "it is unknown whether what is stored could still be decrypted")
        .evidence(reason.lines().map(Into::into))
}

async fn ask(
    master: &Master,
    node: &Node,
    on_disk: Option<Config>,
    new: Config,
) -> Result<Check, String> {
    let chain = |error| cause::chain(&error);
    let state_store = master.state_store().await.map_err(chain)?;
    let apiservers = Apiservers::find(node, &state_store).await?;
    let (loaded, peers) = tokio::join!(apiservers.own(), apiservers.peers());
    let on_disk = on_disk.map(|config| apiservers.blind(config));
    let change = KeyChange { loaded, on_disk, new: apiservers.blind(new), peers };
    let counts = Storage::of(node)?.count(&change.to_count(), &change.configs(), 0).await?;
    let mut check = change.judge(&counts);
    // Waiting helps only if each peer whose keys are unknown has an agent to publish them.
    let agents = state_store.read().await.map_err(chain)?.agents;
    let has_agent = |peer: &PeerKeys| agents.iter().any(|it| it.address == Some(peer.address));
    if check.verdict == Verdict::Unknown && !change.silent_peers().all(has_agent) {
        check.verdict = Verdict::Fail;
    }
    Ok(check)
}

/// In all these configurations, each secret is replaced by the same keyed hash.
struct KeyChange {
    loaded: Loaded,
    /// `None` if it cannot be read.
    on_disk: Option<Config>,
    new: Config,
    peers: Vec<PeerKeys>,
}

impl KeyChange {
    fn judge(&self, counts: &Counts) -> Check {
        let resources = resources(self.configs());
        let objections = resources.iter().flat_map(|resource| {
            let dropped = self.dropped(resource).filter_map(|key| self.still_writes(resource, key));
            self.stranded(resource, counts)
                .into_iter()
                .chain(self.unread(resource, counts))
                .chain(dropped)
        });
        objections.min_by_key(|check| check.verdict != Verdict::Fail).unwrap_or_else(|| {
            Check::new(Guard::Encryption, Verdict::Pass, "every apiserver can read what is stored")
        })
    }

    /// Refuses to make stored values unreadable.
    fn stranded(&self, resource: &Resource, counts: &Counts) -> Option<Check> {
        let mut stored = counts.iter().filter(|((of, _), _)| of == resource);
        let ((_, prefix), count) = stored.find(|((_, prefix), _)| {
            self.dropped(resource).any(|key| key.prefix == *prefix)
                || self.before().is_none() && !self.new.reads_prefix(resource, prefix)
        })?;
        let (summary, next) = match self.new.reads_prefix(resource, prefix) {
            true => (
                format!(
                    "{prefix} would get another secret, and stored {resource} need the old one"
                ),
                "Give a new key a name of its own, and keep the old key until all data is rewritten.",
            ),
            false => {
                (format!("the apiserver would lose {prefix}, which stored {resource} need"), KEEP)
            }
        };
        Some(
            Check::guard(Guard::Encryption, summary)
                .evidence([count.describe(resource, prefix)])
                .next(next),
        )
    }

    /// Refuses a new writing key that another master cannot decrypt with.
    fn unread(&self, resource: &Resource, counts: &Counts) -> Option<Check> {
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
            None => in_use || prefix.is_clear(),
        };
        let summary = format!("this apiserver would write {resource} with {prefix}");
        self.ask_peers(lacks, !repairs, ADD_SECOND, |certain| match certain {
            true => format!("{summary}, which another master cannot read"),
            false => format!("{summary}, which another master is not known to read"),
        })
    }

    /// Refuses to remove a key that an apiserver may still write with.
    fn still_writes(&self, resource: &Resource, key: &Key) -> Option<Check> {
        let summary = format!("the apiserver would lose {}", key.prefix);
        if matches!(&self.loaded, Loaded::Known(own) if own.writer(resource) == key) {
            let summary = format!("{summary}, with which it writes {resource} now");
            return Some(Check::guard(Guard::Encryption, summary).next(KEEP));
        }
        let writes = |theirs: &Config| {
            (theirs.writer(resource) == key).then(|| format!("writes {resource} with it"))
        };
        self.ask_peers(writes, self.loaded != Loaded::NotRunning, KEEP, |certain| match certain {
            true => format!("{summary}, with which another master still writes"),
            false => format!("{summary}, with which another master may still write"),
        })
    }

    /// `summary` is told whether the fault is certain.
    fn ask_peers(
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
        (!doubts.is_empty()).then(|| check.evidence(doubts).next(format!("{safe_way} {PUBLISH}")))
    }

    /// The configuration that this master's apiserver uses now, or would use if it were running.
    fn before(&self) -> Option<&Config> {
        match &self.loaded {
            Loaded::Known(config) => Some(config),
            Loaded::NotRunning => self.on_disk.as_ref(),
            Loaded::Unknown => None,
        }
    }

    fn dropped<'a>(&'a self, resource: &'a Resource) -> impl Iterator<Item = &'a Key> {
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
    fn to_count(&self) -> BTreeSet<Resource> {
        let mut resources = resources(self.configs());
        resources.retain(|it| {
            self.dropped(it).next().is_some()
                || self.before().is_none_or(|before| !before.reads(it, self.new.writer(it)))
        });
        resources
    }

    fn silent_peers(&self) -> impl Iterator<Item = &PeerKeys> {
        self.peers.iter().filter(|peer| peer.config.is_err())
    }
}
