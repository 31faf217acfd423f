//! A container's probes, as the kubelet would run them.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use crate::yaml;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    /// `liveness`, `readiness` or `startup`.
    pub kind: &'static str,
    pub action: ProbeAction,
    /// How long after the container's start the probe may keep failing before the kubelet acts.
    pub failure_timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProbeAction {
    Http {
        https: bool,
        host: Option<String>,
        port: u16,
        path: String,
        headers: Vec<(String, String)>,
    },
    Tcp {
        host: Option<String>,
        port: u16,
    },
    /// exec, gRPC, or a port that cannot be resolved.
    Other,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ProbeSpec {
    initial_delay_seconds: Value,
    period_seconds: Value,
    failure_threshold: Value,
    http_get: Option<Target>,
    tcp_socket: Option<Target>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Target {
    scheme: Option<String>,
    host: Option<String>,
    port: Value,
    path: Option<String>,
    #[serde(deserialize_with = "yaml::or_default")]
    http_headers: Vec<Header>,
}

#[derive(Deserialize)]
struct Header {
    name: String,
    value: Option<String>,
}

/// `container_port` is untyped, because a template may have a placeholder there.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PortSpec {
    name: Option<String>,
    container_port: Value,
}

impl Probe {
    pub const KINDS: [&str; 3] = ["liveness", "readiness", "startup"];
}

impl ProbeAction {
    /// The host and port. A host of `None` means the node's address.
    pub fn target(&self) -> Option<(Option<&str>, u16)> {
        let (Self::Http { host, port, .. } | Self::Tcp { host, port }) = self else { return None };
        Some((host.as_deref(), *port))
    }
}

impl ProbeSpec {
    pub fn into_probe(self, kind: &'static str, ports: &[PortSpec]) -> Probe {
        let or = |given: &Value, default| {
            given.as_u64().filter(|n| *n > 0).unwrap_or(default).min(1 << 20)
        };
        let failing = or(&self.period_seconds, 10) * or(&self.failure_threshold, 3);
        let tolerance = Duration::from_secs(or(&self.initial_delay_seconds, 0) + failing);
        Probe { kind, action: self.action(ports), failure_timeout: tolerance }
    }

    fn action(self, ports: &[PortSpec]) -> ProbeAction {
        let http = self.http_get.is_some();
        let Some(target) = self.http_get.or(self.tcp_socket) else { return ProbeAction::Other };
        let Some(port) = resolve(&target.port, ports) else { return ProbeAction::Other };
        let host = target.host.filter(|host| !host.is_empty());
        if !http {
            return ProbeAction::Tcp { host, port };
        }
        let path = target.path.unwrap_or_default();
        let headers = target.http_headers.into_iter();
        ProbeAction::Http {
            https: target.scheme.is_some_and(|scheme| scheme.eq_ignore_ascii_case("https")),
            host,
            port,
            path: if path.starts_with('/') { path } else { format!("/{path}") },
            headers: headers.map(|h| (h.name, h.value.unwrap_or_default())).collect(),
        }
    }
}

fn resolve(port: &Value, ports: &[PortSpec]) -> Option<u16> {
    let named = ports.iter().find(|spec| port.is_string() && spec.name.as_deref() == port.as_str());
    match named.map_or(port, |spec| &spec.container_port) {
        Value::String(text) => text.parse().ok(),
        number => number.as_u64()?.try_into().ok(),
    }
}
