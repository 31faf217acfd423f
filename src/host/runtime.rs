//! The container runtime's images and containers, through the interface that the kubelet uses (CRI).

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use http::uri::PathAndQuery;
use tonic::client::Grpc;
use tonic::transport::Endpoint;
use tonic::{Code, Request};
use tonic_prost::ProstCodec;

use super::process;
use crate::plan::{Limits, RunningContainer, RunningMount};

/// Where a kubelet that names no socket looks, the older ways first.
const SOCKETS: [&str; 4] = [
    "/var/run/dockershim.sock",
    "/run/cri-dockerd.sock",
    "/run/crio/crio.sock",
    "/run/containerd/containerd.sock",
];
/// Both have the same messages, as far as these go.
const VERSIONS: [&str; 2] = ["v1", "v1alpha2"];
const TIMEOUT: Duration = Duration::from_secs(10);

/// Many requests and replies are one message under the first tag.
macro_rules! wrapper {
    ($name:ident, $inner:ty) => {
        #[derive(Clone, prost::Message)]
        struct $name {
            #[prost(message, tag = "1")]
            inner: Option<$inner>,
        }
    };
}

wrapper!(ImageRequest, Named);
wrapper!(ImageReply, Image);
wrapper!(ListRequest, Filter);
wrapper!(StatusReply, ContainerStatus);
wrapper!(Resources, LinuxResources);

/// An image's name, or a container's id.
#[derive(Clone, prost::Message)]
struct Named {
    #[prost(string, tag = "1")]
    name: String,
}

#[derive(Clone, prost::Message)]
struct Image {
    #[prost(string, repeated, tag = "2")]
    tags: Vec<String>,
    #[prost(string, repeated, tag = "3")]
    digests: Vec<String>,
}

#[derive(Clone, prost::Message)]
struct Filter {
    #[prost(btree_map = "string, string", tag = "4")]
    labels: BTreeMap<String, String>,
}

#[derive(Clone, prost::Message)]
struct ListReply {
    #[prost(message, repeated, tag = "1")]
    containers: Vec<Listed>,
}

#[derive(Clone, prost::Message)]
struct Listed {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(int32, tag = "6")]
    state: i32,
}

const RUNNING: i32 = 1;

#[derive(Clone, prost::Message)]
struct ContainerStatus {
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

pub async fn has_image(image: &str) -> Result<bool, String> {
    Ok(find_image(image).await?.is_some())
}

pub async fn pull(image: &str, deadline: Duration) -> Result<(), String> {
    call::<_, Named>("ImageService/PullImage", image_request(image), deadline).await.map(drop)
}

/// The container of that name that runs in the pod with that uid.
pub async fn container(pod: &str, name: &str) -> Result<RunningContainer, String> {
    let labels = [("io.kubernetes.pod.uid", pod), ("io.kubernetes.container.name", name)];
    let labels = labels.map(|(key, value)| (key.into(), value.into())).into();
    let request = ListRequest { inner: Some(Filter { labels }) };
    let listed: ListReply = call("RuntimeService/ListContainers", request, TIMEOUT).await?;
    let running = listed.containers.into_iter().find(|container| container.state == RUNNING);
    let id = Named { name: running.ok_or("the runtime has no such container")?.id };
    let reply: StatusReply = call("RuntimeService/ContainerStatus", id, TIMEOUT).await?;
    let ContainerStatus { image_ref, mounts, resources } = reply.inner.unwrap_or_default();

    // Docker's shim puts a scheme of its own before the name.
    let image = find_image(image_ref.rsplit("://").next().unwrap_or_default()).await?;
    let Image { tags, digests } = image.unwrap_or_default();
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

async fn find_image(image: &str) -> Result<Option<Image>, String> {
    let reply: ImageReply = call("ImageService/ImageStatus", image_request(image), TIMEOUT).await?;
    Ok(reply.inner)
}

fn image_request(image: &str) -> ImageRequest {
    ImageRequest { inner: Some(Named { name: image.into() }) }
}

async fn call<Q, R>(method: &str, request: Q, deadline: Duration) -> Result<R, String>
where
    Q: prost::Message + Clone + 'static,
    R: prost::Message + Default + 'static,
{
    let socket = process::kubelet_flag("container-runtime-endpoint")
        .map(|url| url.trim_start_matches("unix://").to_owned())
        .or_else(|| SOCKETS.into_iter().find(|path| Path::new(path).exists()).map(Into::into))
        .ok_or("no container runtime's socket was found")?;
    let fail = |error: &(dyn std::error::Error + 'static)| {
        format!("{socket}: {}", crate::cause::root(error))
    };
    let ask = async {
        let endpoint = Endpoint::from_shared(format!("unix://{socket}")).map_err(|e| fail(&e))?;
        let mut client = Grpc::new(endpoint.connect().await.map_err(|e| fail(&e))?);
        for version in VERSIONS {
            let path = PathAndQuery::try_from(format!("/runtime.{version}.{method}"));
            let request = Request::new(request.clone());
            client.ready().await.map_err(|e| fail(&e))?;
            match client.unary(request, path.map_err(|e| fail(&e))?, ProstCodec::default()).await {
                Ok(reply) => return Ok(reply.into_inner()),
                Err(status) if status.code() == Code::Unimplemented => {}
                Err(status) => return Err(status.message().into()),
            }
        }
        Err(format!("{socket} does not speak CRI"))
    };
    let late = format!("no answer in {}", humantime::format_duration(deadline));
    tokio::time::timeout(deadline, ask).await.unwrap_or(Err(late))
}
