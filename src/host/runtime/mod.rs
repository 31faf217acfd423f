//! The container runtime, through the interface that the kubelet uses (CRI).

mod containers;
mod credentials;
mod images;
mod socket;
mod tools;

use std::time::Duration;

use crate::ports::Env;

pub use containers::{Instance, container, instances, stop};
pub use images::{has_image, pull};
pub use tools::{MOUNT, OneOff, PATH, last_output, run_once};

/// The messages that quorate uses are the same in both CRI versions.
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

async fn call<Q, R>(env: Env, method: &str, request: Q, deadline: Duration) -> Result<R, String>
where
    Q: prost::Message,
    R: prost::Message + Default,
{
    let socket = socket::find(env).await?;
    let ask = async {
        for version in VERSIONS {
            let method = format!("/runtime.{version}.{method}");
            if let Some(reply) =
                env.clients.call_runtime(&socket, &method, request.encode_to_vec()).await?
            {
                return R::decode(&*reply).map_err(|error| format!("{socket}: {error}"));
            }
        }
        Err(format!("{socket} does not speak CRI"))
    };
    let late = format!("no answer in {}", humantime::format_duration(deadline));
    tokio::time::timeout(deadline, ask).await.unwrap_or(Err(late))
}
