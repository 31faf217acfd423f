//! This master and its clients. Each client is created on first use, and again after a failure,
//! because a rollback must be able to proceed without any of them.

use std::cell::Cell;
use std::net::IpAddr;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::OnceCell;

use super::control_plane::{Deadline, Depth, Observations, observe};
use super::local::Node;
use crate::cause;
use crate::change::{Component, NodeValues};
use crate::cluster::api::Api;
use crate::cluster::etcd::Etcd;
use crate::cluster::http::Http;
use crate::cluster::last_seen::LastSeenFile;
use crate::cluster::state_store::{StateStore, read_key};
use crate::cluster::{Error, tenant};
use crate::host::manifests::Manifests;
use crate::host::side::SideFileDirectories;
use crate::host::{self, aside, own_processes};
use crate::journal::store::{LocalLock, RunStore};
use crate::ports::{Env, SetupError};
use crate::profile::config::Settings;
use crate::profile::{EtcdAccess, Profile};
use crate::protocol::records::{AgentRegistration, ClusterState};
use crate::protocol::run::baseline::OldInstances;

/// The flags that name the service-account signing key, in order of preference.
const KEY_FLAGS: [(Component, &str); 2] = [
    (Component::ControllerManager, "service-account-private-key-file"),
    (Component::Apiserver, "service-account-signing-key-file"),
];

pub struct Master {
    pub env: Env,
    pub settings: Settings,
    pub store: RunStore,
    pub http: Http,
    api: OnceCell<Rc<Api>>,
    etcd: OnceCell<Rc<Etcd>>,
    state_store: OnceCell<Rc<StateStore>>,
    node_address: Rc<Cell<Option<IpAddr>>>,
}

impl Master {
    pub fn new(env: Env, settings: Settings) -> Self {
        Self {
            env,
            store: RunStore::new(env, settings.state_dir.clone()),
            settings,
            http: Http(env.clients.anonymous()),
            api: OnceCell::new(),
            etcd: OnceCell::new(),
            state_store: OnceCell::new(),
            node_address: Rc::default(),
        }
    }

    /// This master, with an etcd client other than the one that its settings lead to.
    pub fn with_etcd(&self, etcd: Rc<Etcd>) -> Self {
        Self { etcd: OnceCell::new_with(Some(etcd)), ..Self::new(self.env, self.settings.clone()) }
    }

    pub fn profile(&self) -> &Profile {
        &self.settings.profile
    }

    /// Takes the local lock, or returns `None` if another process holds it. It then restores any
    /// manifest that a dead run had moved aside, whatever the state of the journals and their disk.
    pub fn try_local_lock(&self) -> Result<Option<LocalLock>, host::Error> {
        let local_lock = self.store.try_local_lock()?;
        if local_lock.is_some()
            && let Err(error) = aside::restore(self.env.fs, &self.profile().manifests)
        {
            tracing::error!("{}", cause::chain(&error));
        }
        Ok(local_lock)
    }

    /// Reads the manifests and the processes again.
    pub async fn node(&self) -> Node {
        self.node_with(self.etcd().await.map_err(|error| cause::chain(&error))).await
    }

    /// Observes the whole control plane once, within `timeout`.
    pub async fn observe(&self, timeout: Duration, depth: Depth) -> Observations {
        let (began, chain) = (tokio::time::Instant::now(), |error: Error| cause::chain(&error));
        let etcd = async {
            let (known, etcd) = (self.etcd.initialized(), self.etcd().await.map_err(chain)?);
            // If the refresh fails, the cached member list is better than none.
            if known {
                let _ = etcd.refresh_members().await;
            }
            Ok(etcd)
        };
        // An unresponsive etcd must leave time for everything else.
        let node = self.node_with(Deadline(began + timeout / 2).run(etcd).await).await;
        let cluster_state = async {
            node.etcd.as_ref()?;
            self.cluster_state().await.map_err(chain)
        };
        Box::pin(observe(&self.settings, &node, cluster_state, Deadline(began + timeout), depth))
            .await
    }

    async fn node_with(&self, etcd: Result<Rc<Etcd>, String>) -> Node {
        let api = self.api().await.map_err(|error| cause::chain(&error));
        let live = Manifests::live(self.env.fs, self.profile());
        let members =
            etcd.as_ref().map_or_else(|_| self.store.cached_members(), |etcd| etcd.members());
        let member = members.iter().find(|member| member.is_local(self.env.net));
        let processes =
            own_processes::own(self.env, &live, member.and_then(|member| member.socket()));
        let node = Node {
            env: self.env,
            live_manifests: live,
            processes,
            retired: OldInstances::default(),
            skipped_probes: [].into(),
            node_address: self.node_address.clone(),
            http: self.http.clone(),
            api,
            etcd,
        };
        if let Ok(api) = &node.api {
            let members = node.etcd.iter().flat_map(|etcd| etcd.members()).collect::<Vec<_>>();
            let stacked = members.iter().any(|member| member.is_local(self.env.net));
            let peers = members.iter().filter(|_| stacked).filter_map(|member| member.address);
            api.add_server(node.apiserver());
            peers.for_each(|address| api.add_server(node.apiserver_at(address)));
        }
        node
    }

    pub fn node_values(&self, node: &Node) -> NodeValues {
        let Settings { node: given, is_node_given, .. } = &self.settings;
        let name =
            if *is_node_given { given.clone() } else { node.live_manifests.node_name(self.env) };
        NodeValues { name: Some(name), address: node.address() }
    }

    /// Where side files may go.
    pub fn side_file_folders(&self) -> SideFileDirectories {
        let profile = self.profile();

        let reserved = [
            (
                profile.manifests.clone(),
                "is the static pod path, where the kubelet treats every file as a pod",
            ),
            (self.settings.state_dir.clone(), "holds quorate's journals"),
            (self.settings.config_dir.clone(), "is quorate's own configuration"),
        ];
        let edited = profile
            .templates()
            .map(|path| (path.clone(), "is a template, which is edited in place"));
        let key = self.key_path().map(|path| (path, "is the key for quorate's records in etcd"));
        SideFileDirectories {
            env: self.env,
            allowed: profile.side_files.clone(),
            reserved: reserved
                .into_iter()
                .filter(|(path, _)| path.is_absolute())
                .chain(edited)
                .chain(key)
                .collect(),
        }
    }

    pub async fn api(&self) -> Result<Rc<Api>, Error> {
        if self.profile().etcd_only {
            return Err(Error::Setup(SetupError::Other("this host runs only etcd".into())));
        }
        let open = async || Ok(Rc::new(Api::open(self.env, &self.profile().kubeconfig).await?));
        self.api.get_or_try_init(open).await.cloned()
    }

    /// The client is cached only after it has worked, because its settings may come from a broken
    /// manifest.
    pub async fn etcd(&self) -> Result<Rc<Etcd>, Error> {
        let connect = async || {
            let etcd = Etcd::new(self.env, &self.etcd_access(), self.store.cached_members())?;
            etcd.refresh_members().await?;
            Ok(Rc::new(etcd))
        };
        self.etcd.get_or_try_init(connect).await.cloned()
    }

    pub async fn state_store(&self) -> Result<Rc<StateStore>, Error> {
        let open = async || {
            let (path, memory) = (
                self.key_path(),
                LastSeenFile { env: self.env, state_dir: self.settings.state_dir.clone() },
            );
            let unnamed = "no manifest names the service-account signing key; set keyFile";
            let key = match path
                .as_deref()
                .map_or(Err(Error::Setup(SetupError::Other(unnamed.into()))), |path| {
                    read_key(self.env.fs, path)
                }) {
                // The flag that names the key may be what needs repair.
                Err(error) if self.settings.key_file.is_none() => {
                    memory.sealing_key(self.env.fs).ok_or(error)
                }
                other => other,
            }?;
            let flags = Manifests::live(self.env.fs, self.profile()).flags(Component::Apiserver);
            let etcd = self.etcd().await?;
            let prefix = match self.profile().etcd_only {
                true => tenant::recorded_prefix(&etcd).await?,
                false => flags.last("etcd-prefix").map(Into::into),
            };
            Ok(Rc::new(StateStore::open(etcd, path, key, memory, prefix.as_deref()).await?))
        };
        self.state_store.get_or_try_init(open).await.cloned()
    }

    pub async fn cluster_state(&self) -> Result<ClusterState, Error> {
        self.state_store().await?.read().await
    }

    /// The names of the etcd members whose hosts have none of these agents.
    pub async fn members_without_agent(
        &self,
        agents: &[AgentRegistration],
    ) -> Result<Vec<String>, Error> {
        let members = self.etcd().await?.members().into_iter();
        let lacking = members.filter(|it| {
            it.address.is_some() && agents.iter().all(|agent| agent.address != it.address)
        });
        Ok(lacking.map(|member| member.label()).collect())
    }

    /// The file with the key for the records in etcd.
    pub fn key_path(&self) -> Option<PathBuf> {
        self.settings.key_file.clone().or_else(|| self.signing_key_path())
    }

    pub fn signing_key_path(&self) -> Option<PathBuf> {
        // A template that failed to render leaves no manifest.
        let places = [
            Manifests::live(self.env.fs, self.profile()),
            Manifests::editable(self.env.fs, self.profile()).unwrap_or_default(),
        ];
        places.iter().find_map(|manifests| {
            KEY_FLAGS.into_iter().find_map(|(c, flag)| manifests.host_file(c, flag))
        })
    }

    pub fn etcd_access(&self) -> EtcdAccess {
        let live = Manifests::live(self.env.fs, self.profile());
        let file = |flag| live.host_file(Component::Apiserver, flag);
        let list = |component, flag| {
            let flags = live.flags(component);
            flags
                .last(flag)
                .iter()
                .flat_map(|list| list.split(','))
                .map(Into::into)
                .collect::<Vec<String>>()
        };
        let mut endpoints = list(Component::Apiserver, "etcd-servers");
        // If the only endpoint is the local member and it is down, the others in
        // `--initial-cluster` may answer.
        if let [only] = &endpoints.clone()[..]
            && let Some((_, port)) = only.rsplit_once(':')
        {
            let founders = list(Component::Etcd, "initial-cluster");
            let hosts =
                founders.iter().filter_map(|entry| entry.split_once('=')?.1.rsplit_once(':'));
            endpoints
                .extend(hosts.map(|(host, _)| format!("{host}:{port}")).filter(|url| url != only));
        }
        let from_flags = EtcdAccess {
            endpoints,
            ca: file("etcd-cafile"),
            cert: file("etcd-certfile"),
            key: file("etcd-keyfile"),
        };
        self.profile().etcd.clone().merge_over(from_flags)
    }
}
