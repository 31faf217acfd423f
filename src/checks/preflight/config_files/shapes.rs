//! The fields of each kind of file, as of Kubernetes 1.36. No message shows a value that may be a
//! secret.

use serde_json::Value;

use super::Finding;
use crate::spelling;
use Shape::{Any, Boolean, Fields, List, Number, OneOf, Text};

pub enum Shape {
    Any,
    Text,
    Number,
    Boolean,
    OneOf(&'static [&'static str]),
    List(&'static Shape),
    Fields(&'static [(&'static str, Shape)]),
}

const TEXTS: Shape = List(&Text);
const STAGES: Shape =
    List(&OneOf(&["RequestReceived", "ResponseStarted", "ResponseComplete", "Panic"]));

#[rustfmt::skip]
pub const AUDIT: Shape = Fields(&[
    ("apiVersion", Text), ("kind", Text), ("metadata", Any),
    ("omitStages", STAGES), ("omitManagedFields", Boolean),
    ("rules", List(&Fields(&[
        ("level", OneOf(&["None", "Metadata", "Request", "RequestResponse"])),
        ("users", TEXTS), ("userGroups", TEXTS), ("verbs", TEXTS), ("namespaces", TEXTS),
        ("nonResourceURLs", TEXTS), ("omitStages", STAGES), ("omitManagedFields", Boolean),
        ("resources", List(&Fields(&[("group", Text), ("resources", TEXTS), ("resourceNames", TEXTS)]))),
    ]))),
]);

const PREFIXED: Shape = Fields(&[("claim", Text), ("prefix", Text), ("expression", Text)]);

#[rustfmt::skip]
pub const AUTHENTICATION: Shape = Fields(&[
    ("apiVersion", Text), ("kind", Text),
    ("anonymous", Fields(&[("enabled", Boolean), ("conditions", List(&Fields(&[("path", Text)])))])),
    ("jwt", List(&Fields(&[
        ("issuer", Fields(&[
            ("url", Text), ("discoveryURL", Text), ("certificateAuthority", Text), ("audiences", TEXTS),
            ("audienceMatchPolicy", OneOf(&["MatchAny", ""])), ("egressSelectorType", Text),
        ])),
        ("claimValidationRules", List(&Fields(&[
            ("claim", Text), ("requiredValue", Text), ("expression", Text), ("message", Text),
        ]))),
        ("claimMappings", Fields(&[
            ("username", PREFIXED), ("groups", PREFIXED),
            ("uid", Fields(&[("claim", Text), ("expression", Text)])),
            ("extra", List(&Fields(&[("key", Text), ("valueExpression", Text)]))),
        ])),
        ("userValidationRules", List(&Fields(&[("expression", Text), ("message", Text)]))),
    ]))),
]);

#[rustfmt::skip]
pub const AUTHORIZATION: Shape = Fields(&[
    ("apiVersion", Text), ("kind", Text),
    ("authorizers", List(&Fields(&[
        ("type", OneOf(&["Webhook", "Node", "RBAC", "ABAC", "AlwaysAllow", "AlwaysDeny"])),
        ("name", Text),
        ("webhook", Fields(&[
            ("authorizedTTL", Text), ("unauthorizedTTL", Text), ("timeout", Text),
            ("cacheAuthorizedRequests", Boolean), ("cacheUnauthorizedRequests", Boolean),
            ("subjectAccessReviewVersion", OneOf(&["v1", "v1beta1"])),
            ("matchConditionSubjectAccessReviewVersion", OneOf(&["v1"])),
            ("failurePolicy", OneOf(&["NoOpinion", "Deny"])),
            ("connectionInfo", Fields(&[
                ("type", OneOf(&["KubeConfigFile", "InClusterConfig"])), ("kubeConfigFile", Text),
            ])),
            ("matchConditions", List(&Fields(&[("expression", Text)]))),
        ])),
    ]))),
]);

#[rustfmt::skip]
pub const ADMISSION: Shape = Fields(&[
    ("apiVersion", Text), ("kind", Text),
    ("plugins", List(&Fields(&[("name", Text), ("path", Text), ("configuration", Any)]))),
]);

const POD_SECURITY_LEVEL: Shape = OneOf(&["privileged", "baseline", "restricted"]);

#[rustfmt::skip]
pub const POD_SECURITY: Shape = Fields(&[
    ("apiVersion", Text), ("kind", Text),
    ("defaults", Fields(&[
        ("enforce", POD_SECURITY_LEVEL), ("audit", POD_SECURITY_LEVEL), ("warn", POD_SECURITY_LEVEL),
        ("enforce-version", Text), ("audit-version", Text), ("warn-version", Text),
    ])),
    ("exemptions", Fields(&[("usernames", TEXTS), ("namespaces", TEXTS), ("runtimeClasses", TEXTS)])),
]);

const KEYS: Shape = Fields(&[("keys", List(&Fields(&[("name", Text), ("secret", Text)])))]);

#[rustfmt::skip]
pub const ENCRYPTION: Shape = Fields(&[
    ("apiVersion", Text), ("kind", Text),
    ("resources", List(&Fields(&[
        ("resources", TEXTS),
        ("providers", List(&Fields(&[
            ("aescbc", KEYS), ("aesgcm", KEYS), ("secretbox", KEYS), ("identity", Fields(&[])),
            ("kms", Fields(&[
                ("apiVersion", OneOf(&["v1", "v2"])), ("name", Text), ("endpoint", Text),
                ("cachesize", Number), ("timeout", Text),
            ])),
        ]))),
    ]))),
]);

#[rustfmt::skip]
pub const SCHEDULER: Shape = Fields(&[
    ("apiVersion", Text), ("kind", Text), ("parallelism", Number),
    ("enableProfiling", Boolean), ("enableContentionProfiling", Boolean),
    ("percentageOfNodesToScore", Number), ("delayCacheUntilActive", Boolean),
    ("podInitialBackoffSeconds", Number), ("podMaxBackoffSeconds", Number),
    ("healthzBindAddress", Text), ("metricsBindAddress", Text), ("extenders", Any),
    ("leaderElection", Fields(&[
        ("leaderElect", Boolean), ("leaseDuration", Text), ("renewDeadline", Text), ("retryPeriod", Text),
        ("resourceLock", Text), ("resourceName", Text), ("resourceNamespace", Text),
    ])),
    ("clientConnection", Fields(&[
        ("kubeconfig", Text), ("acceptContentTypes", Text), ("contentType", Text),
        ("qps", Number), ("burst", Number),
    ])),
    ("profiles", List(&Fields(&[
        ("schedulerName", Text), ("percentageOfNodesToScore", Number), ("plugins", Any),
        ("pluginConfig", List(&Fields(&[("name", Text), ("args", Any)]))),
    ]))),
]);

impl Shape {
    /// `keys` lead to `value`.
    pub fn check(&self, value: &Value, keys: &mut Vec<String>, findings: &mut Vec<Finding>) {
        let mut within =
            |key: String, shape: Option<&Shape>, value, unknown: &dyn Fn() -> String| {
                keys.push(key);
                match shape {
                    Some(shape) => shape.check(value, keys, findings),
                    None => findings.push((keys.clone(), unknown())),
                }
                keys.pop();
            };
        let expected = match (self, value) {
            (Any, _) | (_, Value::Null) => return,
            (Text, Value::String(_)) | (Number, Value::Number(_)) | (Boolean, Value::Bool(_)) => {
                return;
            }
            (OneOf(known), Value::String(word)) if known.contains(&word.as_str()) => return,
            (OneOf(known), Value::String(word)) => {
                return findings.push((keys.clone(), spelling::unknown("value", word, known)));
            }
            (List(shape), Value::Array(items)) => {
                let items = items.iter().enumerate();
                return items.for_each(|(index, it)| {
                    within(index.to_string(), Some(shape), it, &String::new)
                });
            }
            (Fields(known), Value::Object(fields)) => {
                let names = Vec::from_iter(known.iter().map(|(name, _)| *name));
                return fields.iter().for_each(|(key, value)| {
                    let shape = known.iter().find(|(name, _)| name == key).map(|(_, shape)| shape);
                    within(key.clone(), shape, value, &|| spelling::unknown("field", key, &names));
                });
            }
            (Text | OneOf(_), _) => "text",
            (Number, _) => "a number",
            (Boolean, _) => "true or false",
            (List(_), _) => "a list",
            (Fields(_), _) => "`key: value` pairs",
        };
        let name =
            keys.iter().rfind(|key| key.parse::<usize>().is_err()).cloned().unwrap_or_default();
        findings.push((keys.clone(), format!("{name} takes {expected} here")));
    }
}
