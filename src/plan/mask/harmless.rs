//! The files, variables and headers that are known to hold no secret. All others are hidden.

use serde::Deserialize;

use super::is_secret_name;
use crate::yaml;

/// Variables and probe headers. A password in a proxy's URL is masked all the same.
pub const NAMES: [&str; 22] = [
    "Accept",
    "AWS_REGION",
    "GODEBUG",
    "GOGC",
    "GOMAXPROCS",
    "GOMEMLIMIT",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOTRACEBACK",
    "Host",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "KUBECONFIG",
    "LANG",
    "NO_PROXY",
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_RESOURCE_ATTRIBUTES",
    "OTEL_SERVICE_NAME",
    "PATH",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "TZ",
    "User-Agent",
];

/// Configuration kinds that refer to credentials only by path.
const KINDS: [&str; 9] = [
    "AdmissionConfiguration",
    "AuthenticationConfiguration",
    "AuthorizationConfiguration",
    "EgressSelectorConfiguration",
    "KubeletConfiguration",
    "KubeSchedulerConfiguration",
    "PodSecurityConfiguration",
    "Policy",
    "TracingConfiguration",
];

const SECRET_PARTS: [&str; 2] = ["PRIVATE KEY", "staticPodURLHeader"];

/// etcd's variables are its flags in another form.
pub fn name(name: &str) -> bool {
    NAMES.iter().any(|known| known.eq_ignore_ascii_case(name))
        || name.starts_with("ETCD_") && !is_secret_name(name)
}

pub fn file(content: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(content) else { return false };
    is_public_pem(text) || !SECRET_PARTS.iter().any(|it| text.contains(it)) && is_known_kind(text)
}

fn is_known_kind(text: &str) -> bool {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Head {
        api_version: String,
        kind: String,
    }
    yaml::read(text).is_ok_and(|Head { api_version, kind }| {
        api_version.contains(".k8s.io/") && KINDS.contains(&&*kind)
            || api_version.starts_with("eventratelimit.admission.k8s.io/")
    })
}

/// Whether the text has only certificates and public keys.
fn is_public_pem(text: &str) -> bool {
    let mut inside = false;
    text.lines().map(str::trim).all(|line| {
        match line {
            "-----BEGIN CERTIFICATE-----" | "-----BEGIN PUBLIC KEY-----" => inside = true,
            "-----END CERTIFICATE-----" | "-----END PUBLIC KEY-----" => inside = false,
            _ => return line.is_empty() || inside && !line.contains('-'),
        }
        true
    })
}
