//! The format of a change file. The doc comments here are the descriptions in its JSON Schema.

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
    /// The name by which `history` and `revert` refer to the change.
    pub name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub description: Option<String>,
    /// Parameters, set with `--param NAME=VALUE` and used in edits as `${params.NAME}`.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub parameters: BTreeMap<String, Parameter>,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub when: WhenFile,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub edits: Vec<EditFile>,
    /// An alternative to `edits`: each pass finishes on every master before the next begins.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub passes: Vec<PassFile>,
    /// Secret files that a rollout gives to every master that lacks them, before anything else.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub distribute: Vec<DistributeFile>,
    /// Checks whose risk you accept, so that they do not refuse this change.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub accept: BTreeSet<Guard>,
    /// Refuse the change if it would replace an encryption file that has other keys or resources.
    #[serde(default, skip_serializing_if = "is_default")]
    pub keep_encryption: bool,
    /// Set only when this value represents one pass of a larger change.
    #[serde(skip)]
    pub reencrypt: Vec<String>,
    /// `false` lets an installer such as kubeadm drop the change.
    #[serde(default, skip_serializing_if = "is_default")]
    pub persist: Option<bool>,
    /// What the agent does when a master loses the change in any other way.
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_drift: OnDrift,
    /// Outcomes to check once every master has the change.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub verify: Vec<OutcomeFile>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PassFile {
    pub name: String,
    /// Once this pass has begun, neither it nor an earlier pass can be undone.
    #[serde(default)]
    pub irreversible: bool,
    #[serde(default)]
    pub edits: Vec<EditFile>,
    /// An alternative to `edits`: resources, such as secrets, to re-encrypt with the current key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reencrypt: Vec<String>,
}

/// A secret file that `source` or `secrets` names. It is copied from a master that has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DistributeFile {
    pub path: String,
    /// Make the secret if no master has the file.
    #[serde(default, skip_serializing_if = "is_default")]
    pub generate: Option<Generate>,
    /// Take the secret from the apiserver's encryption file, where it is the key PROVIDER:NAME.
    #[serde(default, skip_serializing_if = "is_default")]
    pub encryption_key: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Generate {
    /// 32 random bytes, in base64.
    Random,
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
    /// The parameter may be omitted. A setting whose whole value is this parameter is then dropped.
    pub optional: bool,
    /// A regular expression that the whole value must match.
    pub pattern: Option<String>,
    /// Shown by `recipes`, and used by `validate`.
    pub example: Option<Text>,
    /// The parameter takes a quantity such as 8Gi, which the edits receive as a plain number.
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
    /// A path that should exist on the master.
    FileAppears(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct EditFile {
    pub component: Component,
    /// Skip this edit on a master that does not run the component.
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_present: bool,
    /// Apply this edit only if at least one of these conditions is met.
    #[serde(rename = "if", default, deserialize_with = "or_default")]
    #[serde(skip_serializing_if = "is_default")]
    pub only_if: Vec<ConditionFile>,
    /// Skip this edit, and keep the existing settings, if any of these conditions is met.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub unless: Vec<ConditionFile>,
    /// Refuse the change with this reason, instead of editing anything.
    #[serde(default, skip_serializing_if = "is_default")]
    pub refuse: Option<String>,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub flags: FlagsFile,
    /// Feature gates to merge into --feature-gates. null removes one.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub feature_gates: BTreeMap<String, Option<bool>>,
    /// Fields of the file that the kubelet's or the scheduler's --config names. null removes one.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub config: Fields,
    /// Fields of other YAML or JSON files that the component reads.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub config_files: Vec<ConfigFileFile>,
    /// By path, the mode and owner of files that exist already. Their content is not touched.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub permissions: BTreeMap<String, PermissionsFile>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub image: Option<String>,
    /// Environment variables. null removes one.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub env: Pairs,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub resources: ResourcesFile,
    /// Keys to merge into each probe. null removes the probe.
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

/// A condition. It is met when all of its keys are met.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ConditionFile {
    /// One of these flags of the component has a value before the change.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub flags: Vec<String>,
    /// A regular expression that the flag's whole value must match.
    #[serde(skip_serializing_if = "is_default")]
    pub matches: Option<Text>,
    /// A regular expression that the flag's whole value must not match.
    #[serde(skip_serializing_if = "is_default")]
    pub other_than: Option<Text>,
    /// The flag's value must be a whole number no less than this.
    #[serde(skip_serializing_if = "is_default")]
    pub at_least: Option<Text>,
    /// A path that must exist on the master. A trailing `*` matches the rest of the file name.
    #[serde(skip_serializing_if = "is_default")]
    pub file: Option<String>,
    /// NAME or NAME=VALUE. Met if it was passed with --param.
    #[serde(skip_serializing_if = "is_default")]
    pub given: Option<String>,
    /// NAME or NAME=VALUE. Met if it was not passed with --param.
    #[serde(skip_serializing_if = "is_default")]
    pub not_given: Option<String>,
}

/// By path, such as `a.b` or `list[name=x]`. A mapping is merged, and null removes a field.
pub type Fields = IndexMap<String, serde_json::Value>;

/// Give exactly one of flag and path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ConfigFileFile {
    /// The component's flag that names the file, such as authentication-config.
    #[serde(default, skip_serializing_if = "is_default")]
    pub flag: Option<String>,
    /// The file's path on the host.
    #[serde(default, skip_serializing_if = "is_default")]
    pub path: Option<String>,
    /// By path, such as `a.b` or `list[name=x]`. A mapping is merged, and null removes a field.
    pub fields: Fields,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct PermissionsFile {
    /// In octal, such as "0640".
    #[serde(skip_serializing_if = "is_default")]
    pub mode: Option<Text>,
    /// Take away the permissions that this mode lacks, and add none.
    #[serde(skip_serializing_if = "is_default")]
    pub at_most: Option<Text>,
    /// USER or USER:GROUP, as names or numbers.
    #[serde(skip_serializing_if = "is_default")]
    pub owner: Option<Text>,
    /// Skip the file on a master that lacks it.
    #[serde(skip_serializing_if = "is_default")]
    pub if_present: bool,
}

/// Keeps the written order, because an environment variable can refer only to earlier ones.
pub type Pairs = IndexMap<String, Option<Text>>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct FlagsFile {
    /// Flags with one value each.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    #[schemars(with = "BTreeMap<String, Text>")]
    pub set: Pairs,
    /// Flags to remove, with all their occurrences.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub remove: Vec<String>,
    /// Flags that are given once for each of these values, in this order.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub repeat: BTreeMap<String, Vec<Text>>,
    /// For each flag, entries to add to its comma-separated list.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub add_members: BTreeMap<String, Vec<Text>>,
    /// For each flag, entries to remove from its comma-separated list.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub remove_members: BTreeMap<String, Vec<Text>>,
    /// For each flag, keys to merge into its key=value list. null removes one.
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

/// Probe fields, as in a pod. Setting a handler removes the probe's other handlers.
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
    /// The path in the container. The default is hostPath.
    pub mount_path: Option<String>,
    /// If omitted, a new mount is writable and an existing one stays as it is.
    pub read_only: Option<bool>,
    pub path_type: Option<PathType>,
    /// Unmount it, and remove the volume unless another container uses it.
    #[serde(default)]
    pub absent: bool,
}

/// The hostPath type, which the kubelet checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PathType {
    Directory,
    DirectoryOrCreate,
    File,
    FileOrCreate,
    Socket,
}

/// A side file. Give exactly one of content, upload, base64, source, directory and absent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SideFileFile {
    pub path: String,
    pub content: Option<String>,
    /// For each `${secret.NAME}` in content, the file on the master that contains that key.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub secrets: BTreeMap<String, String>,
    /// A local text file to send with the change. A relative path starts at the change file's
    /// directory.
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
    /// Never show the content, and do not let other users read the file.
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
            config: Fields::new(),
            config_files: Vec::new(),
            permissions: BTreeMap::new(),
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

/// The JSON Schema, in draft 7, which editors support best.
pub fn schema() -> Schema {
    let generator = schemars::generate::SchemaSettings::draft07().into_generator();
    generator.into_root_schema_for::<ChangeFile>()
}
