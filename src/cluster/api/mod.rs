//! A Kubernetes API client that fails over between apiservers. Objects are parsed into small types
//! of our own that work for every version from 1.20 on.

mod encryption;
mod kubeadm;
mod nodes;

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use http::Method;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Error;
use super::http::{Http, REQUEST_TIMEOUT};
use crate::change::Component;
use crate::manifest::Pod;
use crate::ports::Env;
use crate::ports::http::Reply;

pub use nodes::{NodeView, Workload};

pub struct Api {
    pub env: Env,
    pub http: Http,
    /// See `ApiClients` for `anonymous` and `for_components`.
    pub anonymous: Http,

    pub for_components: Http,
    /// The server that the kubeconfig names.
    pub kubeconfig_server: String,
    /// In the order to try. The server that answered last comes first.
    servers: RefCell<Vec<String>>,
}

/// The leader-election Lease of the controller-manager or the scheduler.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lease {
    #[serde(default)]
    pub holder_identity: String,
    pub renew_time: Option<Timestamp>,
    pub acquire_time: Option<Timestamp>,
    pub lease_duration_seconds: Option<i64>,
    #[serde(default, alias = "leaderTransitions")]
    pub lease_transitions: u64,
    /// When the lease was read, by this master's clock.
    #[serde(skip)]
    pub read_at: Timestamp,
}

/// The mirror pod of a static pod. It can lag by over a minute.
#[derive(Debug)]
pub struct MirrorPod {
    pub node: String,
    pub address: Option<IpAddr>,
    pub pod: Pod,
    pub ready_containers: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct CronJob {
    pub spec: CronJobSpec,
    pub status: CronJobStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CronJobSpec {
    pub schedule: String,
    pub time_zone: Option<String>,
    pub suspend: bool,
    pub starting_deadline_seconds: Option<i64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CronJobStatus {
    pub last_schedule_time: Option<Timestamp>,
}

#[derive(Deserialize)]
struct Page {
    #[serde(default)]
    metadata: Value,
    items: Option<Vec<Box<serde_json::value::RawValue>>>,
}

impl Api {
    pub async fn open(env: Env, kubeconfig: &Path) -> Result<Self, Error> {
        let clients = env.clients.for_kubeconfig(kubeconfig).await?;
        Ok(Self {
            env,
            http: Http(clients.authenticated),
            anonymous: Http(clients.anonymous),
            for_components: Http(clients.for_components),
            kubeconfig_server: clients.server.clone(),
            servers: RefCell::new(vec![clients.server]),
        })
    }

    /// Another apiserver to fall back on.
    pub fn add_server(&self, server: SocketAddr) {
        let url = format!("https://{server}");
        if !self.servers.borrow().contains(&url) {
            self.servers.borrow_mut().push(url);
        }
    }

    /// Checks the readiness of one specific apiserver, with no failover.
    pub async fn health(&self, server: SocketAddr) -> Result<(), String> {
        self.health_at(&format!("https://{server}")).await
    }

    pub async fn health_at(&self, url: &str) -> Result<(), String> {
        // When etcd does not answer, two of the checks take 2 s each before the reply reports them.
        let timeout = Duration::from_secs(5);
        let ask = async |path| self.http.get(&format!("{url}/{path}"), &[], timeout).await;
        match ask("readyz").await? {
            reply if reply.status == 404 => ask("healthz").await?.healthy(),
            reply if reply.status == 403 => {
                Err("HTTP 403; the apiserver may not have loaded its RBAC rules from etcd yet"
                    .into())
            }
            reply => reply.healthy(),
        }
    }

    /// The version that one apiserver runs.
    pub async fn version(&self, server: SocketAddr) -> Result<String, String> {
        let reply =
            self.http.get(&format!("https://{server}/version"), &[], REQUEST_TIMEOUT).await?;
        reply.healthy()?;
        let info: Value = serde_json::from_str(&reply.body).map_err(|error| error.to_string())?;
        Ok(info["gitVersion"].as_str().unwrap_or_default().into())
    }

    /// How far an apiserver's clock is ahead of this host's, and the margin of error.
    pub async fn clock_skew(
        &self,
        server: SocketAddr,
    ) -> Result<(SignedDuration, SignedDuration), String> {
        let sent = self.env.now();
        let reply =
            self.http.get(&format!("https://{server}/version"), &[], REQUEST_TIMEOUT).await?;
        // The header drops the fraction of a second.
        let (one_way, half) =
            (self.env.now().duration_since(sent) / 2, SignedDuration::from_millis(500));
        Ok((
            reply.date.ok_or("its reply has no Date header")?.duration_since(sent + one_way) + half,
            one_way + half,
        ))
    }

    pub async fn lease(&self, namespace: &str, name: &str) -> Result<Option<Lease>, Error> {
        let read_now = |lease| Lease { read_at: self.env.now(), ..lease };
        if let Some(mut lease) = self.get::<Value>(&lease_path(namespace, name)).await? {
            return Ok(serde_json::from_value(lease["spec"].take()).ok().map(read_now));
        }
        // Old clusters keep the same record in an annotation.
        let path = format!("/api/v1/namespaces/{namespace}/endpoints/{name}");
        let endpoints = self.get::<Value>(&path).await?.unwrap_or_default();
        let record =
            &endpoints["metadata"]["annotations"]["control-plane.alpha.kubernetes.io/leader"];
        Ok(record.as_str().and_then(|record| serde_json::from_str(record).ok()).map(read_now))
    }

    /// Releases a lease if `holder`, which has exited, still has it, as the holder itself could
    /// have done at shutdown. The write carries the resourceVersion that was read, so it fails if
    /// anyone has renewed or taken the lease since.
    pub async fn release_lease(
        &self,
        namespace: &str,
        name: &str,
        holder: &str,
    ) -> Result<bool, Error> {
        let path = lease_path(namespace, name);
        let Some(mut object) = self.get::<Value>(&path).await? else { return Ok(false) };
        if object["spec"]["holderIdentity"] != holder {
            return Ok(false);
        }
        object["spec"]["holderIdentity"] = "".into();
        object["spec"]["leaseDurationSeconds"] = 1.into();
        let reply = self
            .request(&path, async |url| self.http.write(Method::PUT, url, &object).await)
            .await?;
        Ok(reply.status == 200)
    }

    /// The addresses that the live apiservers advertise.
    pub async fn apiservers(&self) -> Result<Vec<IpAddr>, Error> {
        let path = "/api/v1/namespaces/default/endpoints/kubernetes";
        let endpoints = self.get::<Value>(path).await?.unwrap_or_default();
        let addresses = items(&endpoints["subsets"]).flat_map(|subset| items(&subset["addresses"]));
        Ok(addresses.filter_map(|address| address["ip"].as_str()?.parse().ok()).collect())
    }

    pub async fn mirror_pods(&self) -> Result<Vec<MirrorPod>, Error> {
        let mut mirrors = Vec::new();
        self.for_each_item("/api/v1/namespaces/kube-system/pods", |item| {
            mirrors.extend(MirrorPod::read(&item))
        })
        .await?;
        Ok(mirrors)
    }

    /// Visits a list's items, with one page in memory and one item parsed at a time. A list that
    /// the server does not have is empty.
    pub async fn for_each_item(
        &self,
        path: &str,
        mut visit: impl FnMut(Value),
    ) -> Result<(), Error> {
        let (mut next, separator) = (String::new(), if path.contains('?') { '&' } else { '?' });
        while let Some(page) =
            self.get::<Page>(&format!("{path}{separator}limit=250&continue={next}")).await?
        {
            page.items
                .iter()
                .flatten()
                .flat_map(|item| serde_json::from_str(item.get()))
                .for_each(&mut visit);
            match page.metadata["continue"].as_str() {
                Some(token) if !token.is_empty() => next = token.into(),
                _ => break,
            }
        }
        Ok(())
    }

    pub async fn cron_job(&self, namespace: &str, name: &str) -> Result<Option<CronJob>, Error> {
        for version in ["v1", "v1beta1"] {
            let path = format!("/apis/batch/{version}/namespaces/{namespace}/cronjobs/{name}");
            if let Some(found) = self.get(&path).await? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// The object must have a name, so that trying the next server cannot make two.
    pub async fn create(&self, path: &str, object: &Value) -> Result<(), Error> {
        let reply = self
            .request(path, async |url| self.http.write(Method::POST, url, object).await)
            .await?;
        if reply.status == 409 {
            Ok(())
        } else {
            reply.healthy().map_err(Error::request("POST", path))
        }
    }

    /// `false` if the object is gone, or another object now has its name.
    pub async fn delete(&self, path: &str, uid: &str) -> Result<bool, Error> {
        let options = serde_json::json!({
            "apiVersion": "v1",
            "kind": "DeleteOptions",
            "preconditions": {"uid": uid},
        });
        let reply = self
            .request(path, async |url| self.http.write(Method::DELETE, url, &options).await)
            .await?;
        if matches!(reply.status, 404 | 409) {
            return Ok(false);
        }
        reply.healthy().map(|()| true).map_err(Error::request("DELETE", path))
    }

    /// `None` for an object that does not exist.
    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, Error> {
        let reply = self
            .request(path, async |url| self.http.get(url, &[], Duration::from_secs(5)).await)
            .await?;
        if reply.status == 404 {
            return Ok(None);
        }
        let parse = |()| serde_json::from_str(&reply.body).map_err(|error| error.to_string());
        reply.healthy().and_then(parse).map_err(Error::request("GET", path))
    }

    /// Tries each server in turn, and returns the first usable reply.
    async fn request(
        &self,
        path: &str,
        send: impl AsyncFn(&str) -> Result<Reply, String>,
    ) -> Result<Reply, Error> {
        // A starting apiserver denies everything until its caches have filled.
        self.request_with_failover(path, |status| matches!(status, 401 | 403 | 429 | 500..), send)
            .await
    }

    async fn request_with_failover(
        &self,
        path: &str,
        should_fail_over: fn(u16) -> bool,
        send: impl AsyncFn(&str) -> Result<Reply, String>,
    ) -> Result<Reply, Error> {
        let servers = self.servers.borrow().clone();
        let (mut reasons, mut denial) = (Vec::new(), None);
        for server in servers {
            match send(&format!("{server}{path}")).await {
                Ok(reply) if should_fail_over(reply.status) => {
                    let status: Value = serde_json::from_str(&reply.body).unwrap_or_default();
                    let message = status["message"].as_str().unwrap_or_default();
                    denial = denial.or(denied(message));
                    reasons.push(format!("{server}: HTTP {} {message}", reply.status));
                }
                Ok(reply) => {
                    self.servers.borrow_mut().sort_by_key(|other| *other != server);
                    return Ok(reply);
                }
                Err(reason) => reasons.push(format!("{server}: {reason}")),
            }
        }
        Err(denial.unwrap_or(Error::Unavailable { service: "the Kubernetes API", reasons }))
    }
}

fn lease_path(namespace: &str, name: &str) -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}")
}

fn denied(message: &str) -> Option<Error> {
    let shape = crate::pattern(r#"User "(.*)" cannot (\w+) resource "([^"]+)""#);
    let [user, verb, resource] = shape.captures(message)?.extract().1.map(Into::into);
    Some(Error::Denied { user, verb, resource })
}

impl Lease {
    /// Holders call themselves `HOSTNAME_UUID`.
    pub fn host(&self) -> &str {
        self.holder_identity.split('_').next().unwrap_or_default()
    }
}

impl MirrorPod {
    pub fn read(item: &Value) -> Option<Self> {
        item["metadata"]["annotations"].get("kubernetes.io/config.mirror")?;
        let manifest = serde_json::json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": item["metadata"]["name"]}, "spec": item["spec"],
        });
        let pod = Pod::parse(&manifest.to_string()).ok()?;
        // A scheduler's config file may keep it unready until it leads (`delayCacheUntilActive`).
        let may_wait = |status: &Value| {
            pod.container(Component::Scheduler).is_some_and(|own| status["name"] == own.name)
                && pod.flags(Component::Scheduler).last("config").is_some()
        };
        let statuses = items(&item["status"]["containerStatuses"]);
        let ready = statuses.filter(|c| c["ready"] == true || c["started"] == true && may_wait(c));
        let ready_containers = ready.filter_map(|c| Some(c["name"].as_str()?.into())).collect();
        Some(Self {
            node: item["spec"]["nodeName"].as_str()?.into(),
            address: item["status"]["hostIP"].as_str().and_then(|ip| ip.parse().ok()),
            pod,
            ready_containers,
        })
    }

    /// What its apiserver advertises, or else its node's address.
    pub fn apiserver_address(&self) -> Option<IpAddr> {
        self.pod.container(Component::Apiserver)?;
        let flags = self.pod.flags(Component::Apiserver);
        flags.last("advertise-address").and_then(|address| address.parse().ok()).or(self.address)
    }
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
