//! The container runtime, through the interface that the kubelet uses (CRI).

mod containers;
mod credentials;
mod images;
mod socket;
mod tools;

use std::time::Duration;

use http::uri::PathAndQuery;
use tonic::client::Grpc;
use tonic::transport::Endpoint;
use tonic::{Code, Request};
use tonic_prost::ProstCodec;

pub use containers::{Instance, container, instances, stop};
pub use images::{has_image, pull};
pub use tools::{MOUNT, PATH, last_output, run_once};

/// Both have the same messages, as far as ours go.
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
use wrapper;

/// An image's name, or a container's id.
#[derive(Clone, prost::Message)]
struct Named {
    #[prost(string, tag = "1")]
    name: String,
}

async fn call<Q, R>(method: &str, request: Q, deadline: Duration) -> Result<R, String>
where
    Q: prost::Message + Clone + 'static,
    R: prost::Message + Default + 'static,
{
    let socket = socket::find()?;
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
