//! Nodes, and the pods that a drain has to move off one.

use std::fmt;
use std::net::IpAddr;

use http::Method;
use serde_json::{Value, json};

use super::{Api, Error, denied, items};
use crate::change::{parse_version, quantity};

const ROLES: [&str; 2] =
    ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];

#[derive(Debug, Clone, Default)]
pub struct NodeView {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub has_master_label: bool,
    /// Why it is not Ready.
    pub not_ready_reason: Option<String>,
    pub cordoned: bool,
    /// CPU capacity in millicores.
    pub cpu_millicores: Option<u128>,
    pub memory_bytes: Option<u128>,
    /// The boot id that its kubelet last reported.
    pub boot_id: String,
    pub kubelet_version: Option<semver::Version>,
}

/// A pod that runs on a node, and that is neither static nor a DaemonSet's.
#[derive(Debug, Clone, PartialEq)]
pub struct Workload {
    namespace: String,
    name: String,
    pub uid: String,
    pub is_terminating: bool,
    pub has_empty_dir: bool,
    pub has_controller: bool,
}

impl Api {
    pub async fn nodes(&self) -> Result<Vec<NodeView>, Error> {
        self.nodes_at("/api/v1/nodes").await
    }

    /// The Nodes with a control-plane role label. A Node with two such labels is listed twice.
    pub async fn master_nodes(&self) -> Result<Vec<NodeView>, Error> {
        let mut nodes = Vec::new();
        for label in ROLES.into_iter().chain(["kubernetes.io/role%3Dmaster"]) {
            nodes.extend(self.nodes_at(&format!("/api/v1/nodes?labelSelector={label}")).await?);
        }
        Ok(nodes)
    }

    pub async fn node(&self, name: &str) -> Result<Option<NodeView>, Error> {
        Ok(self
            .nodes_at(&format!("/api/v1/nodes?fieldSelector=metadata.name%3D{name}"))
            .await?
            .pop())
    }

    async fn nodes_at(&self, path: &str) -> Result<Vec<NodeView>, Error> {
        let mut nodes = Vec::new();
        self.for_each_item(path, |item| nodes.push(NodeView::read(&item))).await?;
        Ok(nodes)
    }

    pub async fn kubelet_config(&self, node: &str) -> Result<Value, Error> {
        self.ask_kubelet(node, "configz", "kubeletconfig").await
    }

    /// What the node's kubelet has measured of its memory, disks and processes.
    pub async fn node_usage(&self, node: &str) -> Result<Value, Error> {
        self.ask_kubelet(node, "stats/summary", "node").await
    }

    /// The object under `key` in one of the kubelet's pages.
    async fn ask_kubelet(&self, node: &str, page: &str, key: &str) -> Result<Value, Error> {
        let path = format!("/api/v1/nodes/{node}/proxy/{page}");
        let found = self.get::<Value>(&path).await?.unwrap_or_default()[key].take();
        let missing = || Error::request("GET", &path)("the kubelet does not serve it".into());
        Some(found).filter(Value::is_object).ok_or_else(missing)
    }

    pub async fn patch_node(&self, name: &str, patch: &Value) -> Result<(), Error> {
        let path = format!("/api/v1/nodes/{name}");
        let reply =
            self.request(&path, async |url| self.http.write(Method::PATCH, url, patch).await);
        reply.await?.healthy().map_err(Error::request("PATCH", &path))
    }

    pub async fn workloads(&self, node: &str) -> Result<Vec<Workload>, Error> {
        let (mut pods, path) =
            (Vec::new(), format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node}"));
        self.for_each_item(&path, |item| pods.extend(Workload::read(&item))).await?;
        Ok(pods)
    }

    /// The inner error says why the pod cannot be evicted now, such as a PodDisruptionBudget.
    pub async fn evict(&self, pod: &Workload, dry_run: bool) -> Result<Result<(), String>, Error> {
        let Workload { namespace, name, uid, .. } = pod;
        let query = if dry_run { "?dryRun=All" } else { "" };
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction{query}");
        let send = async |version| {
            let eviction = json!({
                "apiVersion": version, "kind": "Eviction",
                "metadata": {"name": name, "namespace": namespace},
                "deleteOptions": {"preconditions": {"uid": uid}},
            });
            let send = async |url: &str| self.http.write(Method::POST, url, &eviction).await;
            // A PodDisruptionBudget causes HTTP 429, and two budgets for one pod cause HTTP 500.
            self.request_with_failover(&path, |status| matches!(status, 401 | 501..), send).await
        };
        let reply = match send("policy/v1").await? {
            // Before Kubernetes 1.22.
            reply if reply.status == 400 => send("policy/v1beta1").await?,
            reply => reply,
        };
        if matches!(reply.status, 200..300 | 404) {
            return Ok(Ok(()));
        }
        let status: Value = serde_json::from_str(&reply.body).unwrap_or_default();
        if status["details"]["causes"][0]["reason"] == "NamespaceTerminating" {
            return Ok(Ok(()));
        } else if let Some(error) = status["message"].as_str().and_then(denied) {
            return Err(error);
        }
        let reason =
            status["details"]["causes"][0]["message"].as_str().or(status["message"].as_str());
        Ok(Err(reason.map_or_else(|| format!("HTTP {}", reply.status), Into::into)))
    }
}

impl NodeView {
    fn read(item: &Value) -> Self {
        let (status, labels) = (&item["status"], &item["metadata"]["labels"]);
        let ready = items(&status["conditions"]).find(|condition| condition["type"] == "Ready");
        let trouble = match ready {
            Some(ready) if ready["status"] == "True" => None,
            _ => Some(
                ready
                    .and_then(|ready| ready["message"].as_str())
                    .unwrap_or("its kubelet has not reported a status"),
            ),
        };
        Self {
            name: item["metadata"]["name"].as_str().unwrap_or_default().into(),
            addresses: items(&status["addresses"])
                .filter_map(|a| a["address"].as_str()?.parse().ok())
                .collect(),
            has_master_label: ROLES.iter().any(|role| labels.get(role).is_some())
                || labels["kubernetes.io/role"] == "master",
            not_ready_reason: trouble.map(Into::into),
            cordoned: item["spec"]["unschedulable"] == true,
            cpu_millicores: status["capacity"]["cpu"].as_str().and_then(quantity),
            memory_bytes: status["capacity"]["memory"]
                .as_str()
                .and_then(quantity)
                .map(|it| it / 1000),
            boot_id: status["nodeInfo"]["bootID"].as_str().unwrap_or_default().into(),
            kubelet_version: status["nodeInfo"]["kubeletVersion"].as_str().and_then(parse_version),
        }
    }
}

impl Workload {
    pub fn read(item: &Value) -> Option<Self> {
        let metadata = &item["metadata"];
        let controller = items(&metadata["ownerReferences"]).find(|o| o["controller"] == true);
        let stays = metadata["annotations"].get("kubernetes.io/config.mirror").is_some()
            || controller.is_some_and(|owner| owner["kind"] == "DaemonSet")
            || matches!(item["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
        let text = |key: &str| metadata[key].as_str().unwrap_or_default().to_owned();
        (!stays).then(|| Self {
            namespace: text("namespace"),
            name: text("name"),
            uid: text("uid"),
            is_terminating: metadata["deletionTimestamp"].is_string(),
            has_empty_dir: items(&item["spec"]["volumes"]).any(|v| v["emptyDir"].is_object()),
            has_controller: controller.is_some(),
        })
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}
