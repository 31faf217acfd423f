//! Where the kubelet reaches its runtime.

use std::os::unix::net::UnixStream;

use serde::Deserialize;

use crate::host::{kubelet_config, process};

/// A kubelet that names no socket serves the first itself, or else uses the second. The rest are
/// for a kubelet that is not running.
const USUAL: [&str; 4] = [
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

pub fn find() -> Result<String, String> {
    let (main, drop_ins) = kubelet_config::read::<Config>();
    let files = [main].into_iter().chain(drop_ins).map(|file| file.container_runtime_endpoint);
    choose(files.chain(process::kubelet_flag("container-runtime-endpoint")), &USUAL)
        .ok_or_else(|| "no container runtime's socket was found".into())
}

/// The last setting wins. A socket's file outlives the runtime that made it.
fn choose(settings: impl Iterator<Item = String>, usual: &[&str]) -> Option<String> {
    let named = settings.filter(|url| !url.is_empty()).last();
    let listening = || usual.iter().copied().find(|path| UnixStream::connect(path).is_ok());
    named.as_deref().or_else(listening).map(|url| url.trim_start_matches("unix://").into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn the_kubelets_setting_wins_and_a_dead_socket_is_no_guess() {
        let folder = tempfile::tempdir().unwrap();
        let [dead, live] =
            ["dead", "live"].map(|name| format!("{}/{name}", folder.path().display()));
        drop(UnixListener::bind(&dead).unwrap());
        let _listener = UnixListener::bind(&live).unwrap();
        let chosen = |settings: &[&str]| {
            choose(settings.iter().map(ToString::to_string), &[&dead, &live]).unwrap()
        };
        assert_eq!(chosen(&["unix:///file", "unix:///drop-in", ""]), "/drop-in");
        assert_eq!(chosen(&[""]), live);
    }
}
