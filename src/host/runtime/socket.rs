//! Finds the socket of the kubelet's container runtime.

use serde::Deserialize;

use crate::host::{kubelet_config, process};
use crate::ports::{Env, Network};

/// A kubelet with no configured socket serves the first of these itself, or else uses the second.
/// The rest are tried for a kubelet that is not running.
const DEFAULT_SOCKETS: [&str; 4] = [
    "/var/run/dockershim.sock",
    "/run/containerd/containerd.sock",
    "/run/crio/crio.sock",
    "/run/cri-dockerd.sock",
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    container_runtime_endpoint: String,
}

pub async fn find(env: Env) -> Result<String, String> {
    let (main, drop_ins) = kubelet_config::read::<Config>(env);
    let files = [main].into_iter().chain(drop_ins).map(|file| file.container_runtime_endpoint);
    choose(
        env.net,
        files.chain(process::kubelet_flag(env.processes, "container-runtime-endpoint")),
        &DEFAULT_SOCKETS,
    )
    .await
    .ok_or_else(|| "no container runtime's socket was found".into())
}

/// The last setting wins. With none, this takes the first default socket that accepts a connection,
/// because a socket file can outlive its runtime.
async fn choose(
    net: &dyn Network,
    settings: impl Iterator<Item = String>,
    usual: &[&str],
) -> Option<String> {
    if let Some(url) = settings.filter(|url| !url.is_empty()).last() {
        return Some(url.trim_start_matches("unix://").into());
    }
    for path in usual {
        if net.connect_unix(path.as_ref()).await.is_ok() {
            return Some(path.to_string());
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;
    use crate::adapters::ENV;

    #[tokio::test]
    async fn the_kubelets_setting_wins_and_a_dead_default_socket_is_skipped() {
        let folder = tempfile::tempdir().unwrap();
        let [dead, live] =
            ["dead", "live"].map(|name| format!("{}/{name}", folder.path().display()));
        drop(UnixListener::bind(&dead).unwrap());
        let _listener = UnixListener::bind(&live).unwrap();
        let chosen = async |settings: &[&str]| {
            choose(ENV.net, settings.iter().map(ToString::to_string), &[&dead, &live])
                .await
                .unwrap()
        };
        assert_eq!(chosen(&["unix:///file", "unix:///drop-in", ""]).await, "/drop-in");
        assert_eq!(chosen(&[""]).await, live);
    }
}
