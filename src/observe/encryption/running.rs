//! The keys that each running apiserver has loaded.
//!
//! An apiserver does not expose its keys, so each master publishes its own in etcd, with each
//! secret replaced by a keyed hash. A record is valid only while the apiserver's metrics show the
//! same start time and the same reloads.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::files::Location;
use crate::cause;
use crate::change::Component::Apiserver;
use crate::change::Flags;
use crate::cluster::state_store::StateStore;
use crate::host::process::Process;
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::observe::masters::{self, Peer};
use crate::observe::reload::{LoadState, ReloadMetrics};
use crate::plan::ReloadKind;
use crate::plan::encryption::{Config, FLAG};
use crate::ports::etcd::wire;
use crate::ports::etcd::wire::request_op::Request;
use crate::protocol::seal::RecordPosition;

const RECORDS_PREFIX: &str = "/quorate/encryption/";
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(PartialEq, Serialize, Deserialize)]
struct Record {
    /// A keyed hash of the metrics, because they may contain an unkeyed digest of the file.
    process: String,
    config: Config,
}

/// What this master's apiserver has loaded.
#[derive(Clone, PartialEq)]
pub enum LoadedConfig {
    Known(Config),
    /// Its encryption file has been written since it started.
    Unknown,
    NotRunning,
}

/// Another master, and its apiserver's keys (with hashed secrets) or why they are not known.
pub struct PeerKeys {
    pub name: String,
    pub address: IpAddr,
    pub config: Result<Config, String>,
}

fn process(node: &Node) -> Option<&Process> {
    node.processes.iter().filter(|p| p.component == Apiserver).min_by_key(|p| p.age)
}

/// The path of the process's encryption file, as the process sees it. `None` if it has none.
fn encryption_file(process: &Process) -> Option<PathBuf> {
    let flags = Flags::parse(&process.args);
    let path = flags.last(FLAG).filter(|path| !path.is_empty())?;
    Some(process.host_path(path))
}

/// What the apiserver has loaded, judged from the local file. The secrets are not hashed. `metrics`
/// may contain the digest of the loaded file.
pub fn from_file(node: &Node, metrics: &[String]) -> LoadedConfig {
    let Some(process) = process(node) else { return LoadedConfig::NotRunning };
    let Some(path) = encryption_file(process) else {
        return LoadedConfig::Known(Config::default());
    };
    let read = || {
        let content = node.env.fs.read(&path).ok()?;
        // Use the ctime: unlike the mtime, it cannot be preserved when a file is copied.
        let changed = node.env.fs.metadata(&path).ok()?.changed;
        let metrics = ReloadMetrics::parse(ReloadKind::Encryption, metrics);
        let is_loaded = metrics.state(&content, changed) == LoadState::Loaded
            || metrics.hash.is_none() && changed + process.age < node.env.now();
        Config::parse(&content).filter(|_| is_loaded)
    };
    read().map_or(LoadedConfig::Unknown, LoadedConfig::Known)
}

pub struct Apiservers<'a> {
    node: &'a Node,
    state_store: &'a StateStore,
    own: Option<IpAddr>,
    peers: Vec<Peer>,
    records: Vec<wire::KeyValue>,
}

impl<'a> Apiservers<'a> {
    pub async fn find(node: &'a Node, state_store: &'a StateStore) -> Result<Self, String> {
        let masters = masters::find(node).await?;
        let records =
            state_store.etcd.list(RECORDS_PREFIX).await.map_err(|error| cause::chain(&error))?;
        let own = masters.own.or_else(|| node.address());
        Ok(Self { node, state_store, own, peers: masters.peers, records })
    }

    pub fn hash_secrets(&self, config: Config) -> Config {
        config.with_hashed_secrets(|secret| self.state_store.key.keyed_hash(secret))
    }

    /// What this master's apiserver has loaded, with the secrets hashed.
    pub async fn own(&self) -> LoadedConfig {
        let metrics = self.metrics(self.node.apiserver()).await.unwrap_or_default();
        match from_file(self.node, &metrics) {
            LoadedConfig::Known(config) => LoadedConfig::Known(self.hash_secrets(config)),
            LoadedConfig::Unknown => {
                let record = self.own.and_then(|own| self.record(own));
                let current =
                    record.filter(|record| record.process == self.process_fingerprint(&metrics));
                current.map_or(LoadedConfig::Unknown, |record| LoadedConfig::Known(record.config))
            }
            LoadedConfig::NotRunning => LoadedConfig::NotRunning,
        }
    }

    pub async fn peers(&self) -> Vec<PeerKeys> {
        let ask = async |peer: &Peer| PeerKeys {
            name: peer.name.clone(),
            address: peer.address,
            config: self.peer(peer).await,
        };
        join_all(self.peers.iter().map(ask)).await
    }

    async fn peer(&self, peer: &Peer) -> Result<Config, String> {
        let metrics = self.metrics(self.node.apiserver_at(peer.address)).await;
        let metrics = metrics.map_err(|why| format!("its apiserver's metrics: {why}"))?;
        match self.record(peer.address) {
            Some(record) if record.process == self.process_fingerprint(&metrics) => {
                Ok(record.config)
            }
            _ if self.has_no_file(peer).await => Ok(Config::default()),
            Some(_) => Err("its apiserver has restarted since it last published its keys".into()),
            None => Err("it has not published its keys".into()),
        }
    }

    /// A master that has never had an encryption file publishes nothing.
    async fn has_no_file(&self, peer: &Peer) -> bool {
        let Ok(api) = &self.node.api else { return false };
        let mirrors = api.mirror_pods().await.unwrap_or_default();
        let mut own = mirrors.iter().filter(|mirror| mirror.address == Some(peer.address));
        own.find(|mirror| mirror.pod.container(Apiserver).is_some_and(|c| c.arguments().is_some()))
            .is_some_and(|mirror| Location::in_pod(self.node.env.fs, &mirror.pod) == Location::None)
    }

    async fn metrics(&self, server: SocketAddr) -> Result<Vec<String>, String> {
        self.node.api.clone()?.encryption_metrics(server).await
    }

    fn process_fingerprint(&self, metrics: &[String]) -> String {
        self.state_store.key.keyed_hash(&metrics.join("\n"))
    }

    fn record(&self, address: IpAddr) -> Option<Record> {
        let key = format!("{RECORDS_PREFIX}{address}");
        let entry = self.records.iter().find(|entry| entry.key == key.as_bytes())?;
        self.state_store.key.open(place(&key), &entry.value).ok()
    }

    async fn publish(&self) -> Option<()> {
        let (own, process) = (self.own?, process(self.node)?);
        let old = self.record(own);
        if old.is_none() && encryption_file(process).is_none() {
            return None;
        }
        let metrics = self.metrics(self.node.apiserver()).await.ok()?;
        let LoadedConfig::Known(config) = from_file(self.node, &metrics) else { return None };
        let record = Record {
            process: self.process_fingerprint(&metrics),
            config: self.hash_secrets(config),
        };
        // The metrics must be those of the process whose file was read.
        if old.as_ref() == Some(&record) || !process.is_alive() {
            return None;
        }
        let key = format!("{RECORDS_PREFIX}{own}");
        let value = self.state_store.key.seal(place(&key), &record);
        let put = Request::Put(wire::PutRequest { key: key.into(), value, lease: 0 });
        let success = vec![wire::RequestOp { request: Some(put) }];
        let transaction = wire::TxnRequest { success, ..Default::default() };
        self.state_store.etcd.commit(&transaction).await.ok().map(drop)
    }
}

/// A replayed record describes a process that has exited, so the seal need not cover its revision.
fn place(key: &str) -> RecordPosition<'_> {
    RecordPosition { key, created: 0, version: 0 }
}

/// Publishes this master's keys. A failure is not reported: the other masters then find its keys
/// unknown, and refuse.
pub async fn publish(master: &Master) {
    let publish = async {
        let (node, state_store) = (master.node().await, master.state_store().await.ok()?);
        Apiservers::find(&node, &state_store).await.ok()?.publish().await
    };
    let _ = tokio::time::timeout(PUBLISH_TIMEOUT, publish).await;
}

/// As `publish`, but sends no request if the apiserver has no encryption file.
pub async fn publish_if_encrypting(master: &Master) {
    let processes = crate::host::process::components(master.env);
    if processes.iter().any(|it| it.component == Apiserver && encryption_file(it).is_some()) {
        publish(master).await;
    }
}
