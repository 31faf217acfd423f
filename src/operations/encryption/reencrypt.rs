//! Rewriting stored objects with the current write key. The work is found by reading etcd, so it
//! can be interrupted and repeated, and a final scan that finds nothing proves that it is done.

use std::cell::Cell;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use crate::cause;
use crate::cluster::api::Api;
use crate::observe::encryption::running::{self, Apiservers, LoadedConfig};
use crate::observe::encryption::stored::Storage;
use crate::observe::master::Master;
use crate::plan::encryption::{Config, Prefix, Resource};
use crate::plan::mask::mask;

const WORKERS: usize = 4;
const MAX_LISTED_OBJECTS: usize = 8;

/// The objects that this master rewrites first, so that the masters work in parallel.
#[derive(Clone, Copy)]
pub struct Shard {
    pub index: usize,
    pub count: usize,
}

/// The objects that one scan of etcd found not to be encrypted with the write key.
#[derive(Default)]
struct StaleObjects {
    found: usize,
    /// The first few, each with why it could not be rewritten.
    examples: Vec<String>,
}

/// Returns this apiserver's configuration once all apiservers use the same write keys.
pub async fn common_config(master: &Master, resources: &[Resource]) -> Result<Config, String> {
    let began = Instant::now();
    loop {
        running::publish(master).await;
        match require_same_write_keys(master, resources).await {
            Err(_) if began.elapsed() < master.settings.timeouts.cluster => {}
            result => return result,
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

async fn require_same_write_keys(
    master: &Master,
    resources: &[Resource],
) -> Result<Config, String> {
    let node = master.node().await;
    let state_store = master.state_store().await.map_err(|error| cause::chain(&error))?;
    let apiservers = Apiservers::find(&node, &state_store).await?;
    let LoadedConfig::Known(own) = apiservers.own().await else {
        return Err(
            "the apiserver here has not loaded its current encryption file; restart it".into()
        );
    };
    for peer in apiservers.peers().await {
        let name = &peer.name;
        let theirs = peer.config.map_err(|why| format!("the keys of {name} are unknown: {why}"))?;
        if let Some(resource) = resources.iter().find(|it| theirs.writer(it) != own.writer(it)) {
            return Err(format!("{name} and this master encrypt {resource} with different keys"));
        }
    }
    Ok(own)
}

/// Returns whether there was anything to rewrite. The error names the objects that are left.
/// `rewritten` counts this master's writes meanwhile.
pub async fn rewrite(
    (storage, api): (&Storage, &Api),
    config: &Config,
    resource: &Resource,
    share: Shard,
    rewritten: &Cell<usize>,
) -> Result<bool, String> {
    if config.readers(resource).iter().all(|key| key.prefix.is_plaintext()) {
        return Err(format!("the apiserver has no encryption key for {resource}"));
    }
    let sweep = async |share| {
        rewrite_stale_objects((storage, api), config, resource, share, rewritten).await
    };
    if sweep(share).await?.found == 0 {
        return Ok(false);
    }
    // Another master may not have finished, and a write may fail once.
    let (whole, mut left) = (Shard { index: 0, count: 1 }, StaleObjects::default());
    for _ in 0..3 {
        left = sweep(whole).await?;
        if left.found == 0 {
            return Ok(true);
        }
    }
    Err(format!(
        "{} of {resource} could not be rewritten with {}\n\
         Fix what blocks updates to these objects, or delete them, then continue the rollout.\n{}",
        left.found,
        config.writer(resource).prefix,
        left.examples.join("\n")
    ))
}

async fn rewrite_stale_objects(
    (storage, api): (&Storage, &Api),
    config: &Config,
    resource: &Resource,
    share: Shard,
    rewritten: &Cell<usize>,
) -> Result<StaleObjects, String> {
    let chain = |error| cause::chain(&error);
    let (known, writer) = (config.prefixes().cloned().collect(), &config.writer(resource).prefix);
    let mut sweep = StaleObjects::default();
    for folder in storage.etcd_prefixes(resource)? {
        let mut pages = storage.etcd.pages(&folder);
        while let Some(page) = pages.next().await.map_err(chain)? {
            let stale = page.into_iter().filter(|it| Prefix::of(&it.value, &known) != *writer);
            let names: Vec<String> =
                stale.map(|it| String::from_utf8_lossy(&it.key[folder.len()..]).into()).collect();
            if names.is_empty() {
                continue;
            }
            sweep.found += names.len();
            // The file may list a group that is gone, so this waits until there is an object.
            let base = api.group_path(resource.group()).await.map_err(chain)?;
            let rewrite = async |name: &String| {
                let outcome = api.rewrite(&object_path(&base, resource, name)).await;
                rewritten.update(|count| count + usize::from(outcome.is_ok()));
                let why = outcome
                    .err()
                    .map_or("the update succeeded, but it was not re-encrypted".into(), chain);
                let why: String = mask(&why).replace('\n', " ").chars().take(200).collect();
                format!("{name}: {why}")
            };
            let own = stream::iter(names.iter().filter(|name| share.includes(name)));
            sweep.examples.extend(own.map(rewrite).buffered(WORKERS).collect::<Vec<_>>().await);
            sweep.examples.truncate(MAX_LISTED_OBJECTS);
        }
    }
    Ok(sweep)
}

impl Shard {
    fn includes(self, name: &str) -> bool {
        name.bytes().map(usize::from).sum::<usize>() % self.count == self.index
    }
}

fn object_path(base: &str, resource: &Resource, name: &str) -> String {
    match name.split_once('/') {
        Some((namespace, name)) => {
            format!("{base}/namespaces/{namespace}/{}/{name}", resource.name())
        }
        None => format!("{base}/{}/{name}", resource.name()),
    }
}
