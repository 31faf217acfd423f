//! A container's probes, as the kubelet would run them.

use serde::Deserialize;
use serde_json::Value;

use crate::yaml;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    /// `liveness`, `readiness` or `startup`.
    pub kind: &'static str,
    pub action: ProbeAction,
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

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProbeSpec {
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

/// The number is any value, because a template has a placeholder there.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PortSpec {
    name: Option<String>,
    container_port: Value,
}

impl ProbeSpec {
    pub fn action(self, ports: &[PortSpec]) -> ProbeAction {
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
