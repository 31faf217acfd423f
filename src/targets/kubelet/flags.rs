//! The kubelet's flags that override fields of its configuration, and their two forms.

use serde_json::{Map, Value};

use crate::change::{FieldPath, Flags};

/// Flags whose field is not simply their name in camel case.
const RENAMED: [(&str, &str); 25] = [
    ("anonymous-auth", "authentication.anonymous.enabled"),
    ("authentication-token-webhook", "authentication.webhook.enabled"),
    ("authentication-token-webhook-cache-ttl", "authentication.webhook.cacheTTL"),
    ("authorization-mode", "authorization.mode"),
    ("authorization-webhook-cache-authorized-ttl", "authorization.webhook.cacheAuthorizedTTL"),
    ("authorization-webhook-cache-unauthorized-ttl", "authorization.webhook.cacheUnauthorizedTTL"),
    ("cgroups-per-qos", "cgroupsPerQOS"),
    ("client-ca-file", "authentication.x509.clientCAFile"),
    ("cluster-dns", "clusterDNS"),
    ("contention-profiling", "enableContentionProfiling"),
    ("cpu-cfs-quota", "cpuCFSQuota"),
    ("cpu-cfs-quota-period", "cpuCFSQuotaPeriod"),
    ("event-qps", "eventRecordQPS"),
    ("image-gc-high-threshold", "imageGCHighThresholdPercent"),
    ("image-gc-low-threshold", "imageGCLowThresholdPercent"),
    ("kube-api-burst", "kubeAPIBurst"),
    ("kube-api-qps", "kubeAPIQPS"),
    ("make-iptables-util-chains", "makeIPTablesUtilChains"),
    ("pod-manifest-path", "staticPodPath"),
    ("pod-max-pids", "podPidsLimit"),
    ("provider-id", "providerID"),
    ("registry-qps", "registryPullQPS"),
    ("reserved-cpus", "reservedSystemCPUs"),
    ("rotate-server-certificates", "serverTLSBootstrap"),
    ("v", "logging.verbosity"),
];

/// Flags that have no field, or one in a form that is not converted.
const WITHOUT_FIELD: [&str; 17] = [
    "bootstrap-kubeconfig",
    "cert-dir",
    "cloud-config",
    "cloud-provider",
    "config",
    "config-dir",
    "hostname-override",
    "image-credential-provider-bin-dir",
    "image-credential-provider-config",
    "kubeconfig",
    "node-ip",
    "node-labels",
    "pod-infra-container-image",
    "register-with-taints",
    "reserved-memory",
    "root-dir",
    "runtime-cgroups",
];

const LISTS: [&str; 4] =
    ["allowed-unsafe-sysctls", "cluster-dns", "enforce-node-allocatable", "tls-cipher-suites"];

pub fn field_of(flag: &str) -> Option<FieldPath> {
    let renamed = RENAMED.iter().find(|(name, _)| *name == flag).map(|(_, field)| *field);
    let capitalised = |word: &str| word.get(..1).map(|first| first.to_uppercase() + &word[1..]);
    let mut words = flag.split('-');
    let camel = words.next()?.to_owned() + &String::from_iter(words.filter_map(capitalised));
    (!WITHOUT_FIELD.contains(&flag)).then(|| FieldPath::dotted(renamed.unwrap_or(&camel)))
}

/// For a flag that holds a map, what stands between a key and its value.
fn separator(flag: &str) -> Option<char> {
    match flag {
        "eviction-hard" | "eviction-soft" => Some('<'),
        "eviction-minimum-reclaim" | "eviction-soft-grace-period" | "feature-gates" => Some('='),
        _ if flag.ends_with("-reserved") || flag.ends_with("-policy-options") => Some('='),
        _ => None,
    }
}

/// A flag's value as its field would have it.
pub fn field_value(flags: &Flags, flag: &str) -> Value {
    let typed = |text: &str| {
        let value = serde_json::from_str(text).ok().filter(|_| flag != "reserved-cpus");
        value.filter(|it: &Value| it.is_number() || it.is_boolean()).unwrap_or(text.into())
    };
    let entries = flags.effective(flag).into_iter().flat_map(|it| it.entries());
    let entries = entries.map(str::trim).filter(|entry| !entry.is_empty());
    match separator(flag) {
        Some(separator) => {
            let value =
                |text: &str| if flag == "feature-gates" { typed(text) } else { text.into() };
            let pairs = entries.filter_map(|entry| entry.split_once(separator));
            Map::from_iter(pairs.map(|(key, text)| (key.into(), value(text)))).into()
        }
        None if LISTS.contains(&flag) => entries.collect(),
        None => typed(flags.last(flag).unwrap_or_default()),
    }
}

/// A field's value as its flag takes it.
pub fn flag_value(flag: &str, value: &Value) -> String {
    let parts: Vec<_> = match value {
        Value::String(text) => return text.clone(),
        Value::Array(items) => items.iter().map(|item| flag_value(flag, item)).collect(),
        Value::Object(entries) => {
            let separator = separator(flag).unwrap_or('=');
            entries
                .iter()
                .map(|(key, it)| format!("{key}{separator}{}", flag_value(flag, it)))
                .collect()
        }
        other => return other.to_string(),
    };
    parts.join(",")
}
