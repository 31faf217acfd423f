//! The written shape of a change. The comments here are the descriptions in its JSON Schema.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::{Component, Guard};
use crate::yaml::or_default;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ApiVersion {
    #[default]
    #[serde(rename = "quorate/v1")]
    V1,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Kind {
    #[default]
    Change,
}

/// A change to a Kubernetes control plane.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schemars(title = "quorate change")]
pub struct ChangeFile {
    pub api_version: ApiVersion,
    pub kind: Kind,
    /// What `history` and `revert` call the change.
    pub name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub description: Option<String>,
    /// Values that `--param NAME=VALUE` gives, and that edits use as `${params.NAME}`.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub parameters: BTreeMap<String, Parameter>,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub when: WhenFile,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub edits: Vec<EditFile>,
    /// In place of `edits`: each pass is finished on every master before the next begins.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub passes: Vec<PassFile>,
    /// Checks that would refuse this change, and whose risk is meant.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub accept: BTreeSet<Guard>,
    /// Refuse where the apiserver has an encryption file that none of the passes writes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub keep_encryption: bool,
    /// Only a pass has this, as a change of its own.
    #[serde(skip)]
    pub reencrypt: Vec<String>,
    /// `false` lets an installer such as kubeadm drop the change.
    #[serde(default, skip_serializing_if = "is_default")]
    pub persist: Option<bool>,
    /// What the agent does when a master loses the change in any other way.
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_drift: OnDrift,
    /// What should be seen once every master has the change.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub verify: Vec<OutcomeFile>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PassFile {
    pub name: String,
    /// Once it has begun, neither it nor an earlier pass is ever undone.
    #[serde(default)]
    pub irreversible: bool,
    #[serde(default)]
    pub edits: Vec<EditFile>,
    /// In place of `edits`: resources, such as secrets, to rewrite with the key that writes now.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reencrypt: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnDrift {
    #[default]
    Report,
    Reapply,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Parameter {
    pub description: Option<String>,
    pub default: Option<Text>,
    /// With no default, it may still be left out. A setting that is nothing but it is then dropped.
    pub optional: bool,
    /// A regular expression for the whole value.
    pub pattern: Option<String>,
    /// Shown by `recipes`, and used by `validate`.
    pub example: Option<Text>,
    /// It takes a quantity such as 8Gi, and the edits get the plain number.
    pub unit: Option<Unit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    Bytes,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct WhenFile {
    /// The versions that the change is for, such as ">=1.20, <1.21".
    pub kubernetes: Option<Text>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum OutcomeFile {
    /// NAMESPACE/NAME of a CronJob that should create a Job.
    CronJobSchedules(String),
    /// A URL that should answer a GET with a status below 400.
    HttpAnswers(String),
    /// A path on the master at which there should be something.
    FileAppears(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct EditFile {
    pub component: Component,
    /// Pass this edit over where no pod runs the component.
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_present: bool,
    /// Make this edit only where one of these is met.
    #[serde(rename = "if", default, deserialize_with = "or_default")]
    #[serde(skip_serializing_if = "is_default")]
    pub only_if: Vec<ConditionFile>,
    /// Keep what is there, where one of these is met.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub unless: Vec<ConditionFile>,
    /// In place of editing, refuse the change with this reason.
    #[serde(default, skip_serializing_if = "is_default")]
    pub refuse: Option<String>,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub flags: FlagsFile,
    /// Gates to merge into --feature-gates. null removes one.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub feature_gates: BTreeMap<String, Option<bool>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub image: Option<String>,
    /// Environment variables. null removes one.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub env: Pairs,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub resources: ResourcesFile,
    /// Keys to lay over each probe. null removes the probe.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub probes: BTreeMap<ProbeKind, Option<ProbeFile>>,
    /// The address for every HTTP and TCP probe that the container has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub probe_host: Option<String>,
    /// The pod's labels. null removes one.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub labels: Pairs,
    /// The pod's annotations. null removes one.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub annotations: Pairs,
    /// Paths on the host to mount into the container.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub volumes: Vec<VolumeFile>,
    /// Files and directories on the host that the component uses.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub files: Vec<SideFileFile>,
    /// Restart the component even if nothing changes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restart: bool,
}

/// It is met when all of its keys are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ConditionFile {
    /// One of these flags of the component has a value before the change.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub flags: Vec<String>,
    /// A regular expression that the whole of that value matches.
    #[serde(skip_serializing_if = "is_default")]
    pub matches: Option<Text>,
    /// A regular expression that the whole of that value does not match.
    #[serde(skip_serializing_if = "is_default")]
    pub other_than: Option<Text>,
    /// That value is a whole number, and no less than this.
    #[serde(skip_serializing_if = "is_default")]
    pub at_least: Option<Text>,
    /// A path that exists on the master. A last `*` stands for any end of the name.
    #[serde(skip_serializing_if = "is_default")]
    pub file: Option<String>,
    /// NAME or NAME=VALUE, which --param gave.
    #[serde(skip_serializing_if = "is_default")]
    pub given: Option<String>,
    /// NAME or NAME=VALUE, which --param did not give.
    #[serde(skip_serializing_if = "is_default")]
    pub not_given: Option<String>,
}

/// In the order written, since a variable can refer only to earlier ones.
pub type Pairs = IndexMap<String, Option<Text>>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct FlagsFile {
    /// Flags with one value each.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    #[schemars(with = "BTreeMap<String, Text>")]
    pub set: Pairs,
    /// Flags whose every occurrence goes.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub remove: Vec<String>,
    /// Flags that are given once for each of these values, in this order.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub repeat: BTreeMap<String, Vec<Text>>,
    /// By flag, entries to add to its comma list.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub add_members: BTreeMap<String, Vec<Text>>,
    /// By flag, entries to take out of its comma list.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub remove_members: BTreeMap<String, Vec<Text>>,
    /// By flag, keys to merge into its key=value list. null removes one.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub keys: BTreeMap<String, Pairs>,
}

/// Quantities such as `cpu: 250m`. null removes one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ResourcesFile {
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub requests: Pairs,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub limits: Pairs,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum ProbeKind {
    Liveness,
    Readiness,
    Startup,
}

/// As in a pod. A handler replaces the probe's other handlers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ProbeFile {
    pub http_get: Option<HttpGet>,
    pub tcp_socket: Option<TcpSocket>,
    pub exec: Option<Exec>,
    pub initial_delay_seconds: Option<u16>,
    pub period_seconds: Option<u16>,
    pub timeout_seconds: Option<u16>,
    pub success_threshold: Option<u16>,
    pub failure_threshold: Option<u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HttpGet {
    pub host: Option<String>,
    pub path: Option<String>,
    pub port: Option<Text>,
    pub scheme: Option<Scheme>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Scheme {
    Http,
    Https,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TcpSocket {
    pub host: Option<String>,
    pub port: Option<Text>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    pub command: Vec<Text>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct VolumeFile {
    pub name: String,
    pub host_path: Option<String>,
    /// Where the container sees it. The default is hostPath.
    pub mount_path: Option<String>,
    /// Unstated, a new mount is writable and an existing one stays as it is.
    pub read_only: Option<bool>,
    pub path_type: Option<PathType>,
    /// Unmount it, and remove the volume unless another container uses it.
    #[serde(default)]
    pub absent: bool,
}

/// What the kubelet requires hostPath to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PathType {
    Directory,
    DirectoryOrCreate,
    File,
    FileOrCreate,
    Socket,
}

/// It takes one of content, upload, base64, source, directory and absent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SideFileFile {
    pub path: String,
    pub content: Option<String>,
    /// By name, files on the master that each hold one key, for `${secret.NAME}` in content.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub secrets: BTreeMap<String, String>,
    /// A text file that travels with the change. A relative path starts at the change file's directory.
    #[serde(default, skip_serializing_if = "is_default")]
    pub upload: Option<String>,
    /// The content in base64, as `quorate render` writes an upload.
    #[serde(default, skip_serializing_if = "is_default")]
    pub base64: Option<String>,
    /// A file on the master to copy. A relative path starts at the change file's directory.
    pub source: Option<String>,
    #[serde(default)]
    pub directory: bool,
    #[serde(default)]
    pub absent: bool,
    /// In octal, such as "0640".
    pub mode: Option<Text>,
    /// USER or USER:GROUP, as names or numbers.
    pub owner: Option<Text>,
    /// Never show the content, and keep it from other users.
    #[serde(default)]
    pub secret: bool,
}

/// A scalar as it was typed: `0644`, `1.10` and `yes` keep their text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Text(pub String);

impl JsonSchema for Text {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Text".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": ["string", "number", "boolean"]})
    }
}

impl EditFile {
    pub fn new(component: Component) -> Self {
        Self {
            component,
            if_present: false,
            only_if: Vec::new(),
            unless: Vec::new(),
            refuse: None,
            flags: FlagsFile::default(),
            feature_gates: BTreeMap::new(),
            image: None,
            env: Pairs::new(),
            resources: ResourcesFile::default(),
            probes: BTreeMap::new(),
            probe_host: None,
            labels: Pairs::new(),
            annotations: Pairs::new(),
            volumes: Vec::new(),
            files: Vec::new(),
            restart: false,
        }
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The JSON Schema, in the draft that editors know best.
pub fn schema() -> Schema {
    let generator = schemars::generate::SchemaSettings::draft07().into_generator();
    generator.into_root_schema_for::<ChangeFile>()
}
