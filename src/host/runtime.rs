//! The container runtime's images, through the interface that the kubelet uses (CRI).

use std::path::Path;
use std::time::Duration;

use http::uri::PathAndQuery;
use tonic::client::Grpc;
use tonic::transport::Endpoint;
use tonic::{Code, Request};
use tonic_prost::ProstCodec;

use super::process;

/// Where a kubelet that names no socket looks, the older ways first.
const SOCKETS: [&str; 4] = [
    "/var/run/dockershim.sock",
    "/run/cri-dockerd.sock",
    "/run/crio/crio.sock",
    "/run/containerd/containerd.sock",
];
/// Both have the same messages, as far as these go.
const VERSIONS: [&str; 2] = ["v1", "v1alpha2"];

#[derive(Clone, prost::Message)]
struct ImageRequest {
    #[prost(message, tag = "1")]
    image: Option<Named>,
}

#[derive(Clone, prost::Message)]
struct StatusReply {
    #[prost(message, tag = "1")]
    image: Option<Named>,
}

/// An image's name in a request, and its id in a reply.
#[derive(Clone, prost::Message)]
struct Named {
    #[prost(string, tag = "1")]
    name: String,
}

pub async fn has_image(image: &str) -> Result<bool, String> {
    let reply: StatusReply = call("ImageStatus", image, Duration::from_secs(10)).await?;
    Ok(reply.image.is_some())
}

pub async fn pull(image: &str, deadline: Duration) -> Result<(), String> {
    call::<Named>("PullImage", image, deadline).await.map(drop)
}

async fn call<T>(method: &str, image: &str, deadline: Duration) -> Result<T, String>
where
    T: prost::Message + Default + 'static,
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
            let path = PathAndQuery::try_from(format!("/runtime.{version}.ImageService/{method}"));
            let request = Request::new(ImageRequest { image: Some(Named { name: image.into() }) });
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
