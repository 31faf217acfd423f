//! The runtime's containers.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use super::images::{self, Image};
use super::{Named, TIMEOUT, call, wrapper};
use crate::manifest::Pod;
use crate::plan::{Limits, RunningContainer, RunningMount};
use crate::ports::Env;

const POD_UID: &str = "io.kubernetes.pod.uid";
const CONTAINER_NAME: &str = "io.kubernetes.container.name";
const RUNNING: i32 = 1;
const EXITED: i32 = 2;

wrapper!(ListRequest, Filter);
wrapper!(StatusReply, Status);
wrapper!(Resources, LinuxResources);

#[derive(Clone, prost::Message)]
struct Filter {
    #[prost(btree_map = "string, string", tag = "4")]
    labels: BTreeMap<String, String>,
}

#[derive(Clone, prost::Message)]
struct ListReply {
    #[prost(message, repeated, tag = "1")]
    containers: Vec<ListedContainer>,
}

#[derive(Clone, prost::Message)]
struct ListedContainer {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(int32, tag = "6")]
    state: i32,
    #[prost(btree_map = "string, string", tag = "8")]
    labels: BTreeMap<String, String>,
}

#[derive(Clone, prost::Message)]
struct Status {
    #[prost(int32, tag = "3")]
    state: i32,
    #[prost(int64, tag = "4")]
    created_at: i64,
    #[prost(int32, tag = "7")]
    exit_code: i32,
    #[prost(string, tag = "9")]
    image_ref: String,
    #[prost(message, repeated, tag = "14")]
    mounts: Vec<Mount>,
    #[prost(message, tag = "16")]
    resources: Option<Resources>,
}

#[derive(Clone, prost::Message)]
struct Mount {
    #[prost(string, tag = "1")]
    path: String,
    #[prost(string, tag = "2")]
    host_path: String,
    #[prost(bool, tag = "3")]
    read_only: bool,
}

#[derive(Clone, prost::Message)]
struct LinuxResources {
    #[prost(int64, tag = "1")]
    cpu_period: i64,
    #[prost(int64, tag = "2")]
    cpu_quota: i64,
    #[prost(int64, tag = "4")]
    memory_limit: i64,
}

#[derive(Clone, prost::Message)]
struct StopRequest {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(uint64, tag = "2")]
    grace_seconds: u64,
}

/// One start of a static pod's container.
#[derive(Debug, Clone)]
pub struct Instance {
    pub id: String,
    pub pod_uid: String,
    pub created: Timestamp,
    pub is_running: bool,
    pub exit_code: Option<i32>,
}

/// The container of that name that runs in the pod with that uid.
pub async fn container(env: Env, pod: &str, name: &str) -> Result<RunningContainer, String> {
    let listed = list(env, &[(POD_UID, pod), (CONTAINER_NAME, name)]).await?;
    let running = listed.into_iter().find(|container| container.state == RUNNING);
    let id = running.ok_or("the runtime has no such container")?.id;
    let Status { image_ref, mounts, resources, .. } = status(env, &id).await?;

    // Docker's shim puts a scheme of its own before the name.
    let image = images::find(env, image_ref.rsplit("://").next().unwrap_or_default()).await?;
    let Image { tags, digests, .. } = image.unwrap_or_default();
    let mount = |Mount { path, host_path, read_only }| RunningMount {
        path: path.into(),
        host_path: host_path.into(),
        read_only,
    };
    let limits = |linux: LinuxResources| Limits {
        millicores: (linux.cpu_quota * 1000 / linux.cpu_period.max(1)).try_into().unwrap_or(0),
        memory_bytes: linux.memory_limit.try_into().unwrap_or(0),
    };
    Ok(RunningContainer {
        image_names: [tags, digests].concat(),
        mounts: mounts.into_iter().map(mount).collect(),
        limits: resources.and_then(|resources| resources.inner).map(limits),
    })
}

/// The instances of a static pod's container that the runtime still has, oldest first.
pub async fn instances(
    env: Env,
    pod: &Pod,
    node: &str,
    container: &str,
) -> Result<Vec<Instance>, String> {
    let labels = [
        ("io.kubernetes.pod.namespace", &*pod.namespace),
        ("io.kubernetes.pod.name", &format!("{}-{node}", pod.name)),
        (CONTAINER_NAME, container),
    ];
    let mut instances = Vec::new();
    for ListedContainer { id, mut labels, .. } in list(env, &labels).await? {
        let status = status(env, &id).await?;
        instances.push(Instance {
            id,
            pod_uid: labels.remove(POD_UID).unwrap_or_default(),
            created: Timestamp::from_nanosecond(status.created_at.into()).unwrap_or_default(),
            is_running: status.state == RUNNING,
            exit_code: (status.state == EXITED).then_some(status.exit_code),
        });
    }
    instances.sort_by_key(|instance| instance.created);
    Ok(instances)
}

/// Returns once the container has exited. The kubelet then starts another.
pub async fn stop(env: Env, instance: &Instance, grace: Duration) -> Result<(), String> {
    let request = StopRequest { id: instance.id.clone(), grace_seconds: grace.as_secs() };
    call::<_, ()>(env, "RuntimeService/StopContainer", request, grace + TIMEOUT).await
}

async fn list(env: Env, labels: &[(&str, &str)]) -> Result<Vec<ListedContainer>, String> {
    let labels = labels.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    let request = ListRequest { inner: Some(Filter { labels }) };
    Ok(call::<_, ListReply>(env, "RuntimeService/ListContainers", request, TIMEOUT)
        .await?
        .containers)
}

async fn status(env: Env, id: &str) -> Result<Status, String> {
    let request = Named { name: id.into() };
    let reply: StatusReply = call(env, "RuntimeService/ContainerStatus", request, TIMEOUT).await?;
    Ok(reply.inner.unwrap_or_default())
}
