//! The parts of a pod that quorate needs. Everything else in the manifest is ignored.

use std::path::{Component as Part, Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::launch::{self, Launch};
use super::probe::{PortSpec, ProbeSpec};
use super::{Error, Probe, has_template_markup};
use crate::change::{Component, Flags};
use crate::text::ParseCache;
use crate::yaml;

#[derive(Clone, Debug)]
pub struct Pod {
    pub name: String,
    pub namespace: String,
    pub containers: Vec<Container>,
    volumes: Vec<Volume>,
    text: Arc<str>,
    /// `document` and `flags` are computed on first use, and shared by all clones.
    document: Arc<OnceLock<Value>>,
    flags: Arc<[OnceLock<Flags>; Component::ALL.len()]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    pub name: String,
    pub image: String,
    pub component: Option<Component>,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub probes: Vec<Probe>,
    pub mounts: Vec<Mount>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Document {
    kind: Option<String>,
    #[serde(deserialize_with = "yaml::or_default")]
    metadata: Metadata,
    #[serde(deserialize_with = "yaml::or_default")]
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: Option<String>,
    namespace: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(deserialize_with = "yaml::or_default")]
    containers: Vec<ContainerSpec>,
    #[serde(deserialize_with = "yaml::or_default")]
    volumes: Vec<Volume>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerSpec {
    name: String,
    image: Option<String>,
    #[serde(deserialize_with = "yaml::or_default")]
    command: Vec<String>,
    #[serde(deserialize_with = "yaml::or_default")]
    args: Vec<String>,
    #[serde(deserialize_with = "yaml::or_default")]
    ports: Vec<PortSpec>,
    #[serde(deserialize_with = "yaml::or_default")]
    volume_mounts: Vec<Mount>,
    liveness_probe: Option<ProbeSpec>,
    readiness_probe: Option<ProbeSpec>,
    startup_probe: Option<ProbeSpec>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Mount {
    pub name: String,
    pub mount_path: String,
    /// Untyped, because a template may have a placeholder here.
    read_only: Value,
    sub_path: Option<String>,
    sub_path_expr: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    name: String,
    host_path: Option<HostPath>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
struct HostPath {
    path: Option<PathBuf>,
    #[serde(rename = "type")]
    kind: Option<String>,
}

impl Pod {
    /// A run reads each manifest several times a second, so recent results are cached.
    pub fn parse(text: &str) -> Result<Pod, Error> {
        thread_local!(static RECENT: ParseCache<Pod> = const { ParseCache::new() });
        RECENT.with(|recent| recent.get_or_parse(text, Self::parse_uncached))
    }

    fn parse_uncached(text: &str) -> Result<Pod, Error> {
        let Document { kind, metadata, spec } =
            yaml::read(text).map_err(|error| explain_template_error(text, error))?;
        match kind.as_deref() {
            Some("Pod") => {}
            Some(kind) => return Err(Error::NotAPod(format!("its kind is {kind:?}"))),
            None => return Err(Error::NotAPod("it has no `kind`".into())),
        }
        if spec.containers.is_empty() {
            return Err(Error::NotAPod("it has no containers".into()));
        }
        let mut containers: Vec<_> = spec.containers.into_iter().map(Container::new).collect();
        launch::identify(&mut containers);
        let namespace = metadata.namespace.filter(|namespace| !namespace.is_empty());
        Ok(Pod {
            name: metadata.name.unwrap_or_default(),
            namespace: namespace.unwrap_or_else(|| "default".into()),
            containers,
            volumes: spec.volumes,
            text: text.into(),
            document: Arc::default(),
            flags: Default::default(),
        })
    }

    /// The whole manifest, or null if a part that `parse` ignores cannot be read. It is parsed
    /// lazily, because most callers do not need it.
    pub fn document(&self) -> &Value {
        self.document.get_or_init(|| yaml::read(&self.text).unwrap_or_default())
    }

    pub fn container(&self, component: Component) -> Option<&Container> {
        self.containers.iter().find(|container| container.component == Some(component))
    }

    pub fn flags(&self, component: Component) -> Flags {
        let arguments = || self.container(component).and_then(Container::arguments);
        let parse = || Flags::parse(&arguments().unwrap_or_default());
        self.flags[component as usize].get_or_init(parse).clone()
    }

    /// If the manifest sets a `uid`, the kubelet treats the edited pod as the same pod.
    pub fn has_fixed_uid(&self) -> bool {
        self.document()["metadata"]["uid"].as_str().is_some_and(|uid| !uid.is_empty())
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn user(&self, component: Component) -> Option<u32> {
        let spec = &self.document()["spec"];
        let stated = |part: &Value| part["securityContext"]["runAsUser"].as_u64()?.try_into().ok();
        stated(&spec["containers"][self.index(component)?]).or_else(|| stated(spec))
    }

    /// Whether the kubelet restarts a container that has stopped.
    pub fn restarts_containers(&self) -> bool {
        self.document()["spec"]["restartPolicy"].as_str().is_none_or(|policy| policy == "Always")
    }

    /// How long a container is given to exit.
    pub fn termination_grace_period(&self) -> Duration {
        Duration::from_secs(
            self.document()["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or(30),
        )
    }

    /// The `hostPath.type` that the kubelet checks for this mount, such as `Directory`.
    pub fn path_type(&self, mount: &Mount) -> Option<&str> {
        let volume = self.volumes.iter().find(|volume| volume.name == mount.name)?;
        volume.host_path.as_ref()?.kind.as_deref().filter(|_| mount.sub_path.is_none())
    }

    /// Where `path` in the container is on the host, if a hostPath mount puts it there.
    pub fn host_path(&self, container: &Container, path: &str) -> Option<PathBuf> {
        let (mount, rest) = container.mount_containing(path)?;
        if mount.sub_path_expr.is_some() {
            return None;
        }
        let volume = self.volumes.iter().find(|volume| volume.name == mount.name)?;
        let mut resolved = volume.host_path.as_ref()?.path.clone()?;
        // Extend by components: joining an empty path would leave a trailing slash on a mounted
        // file.
        resolved.extend(Path::new(mount.sub_path.as_deref().unwrap_or_default()));
        resolved.extend(&rest);
        Some(resolved)
    }
}

impl PartialEq for Pod {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Container {
    fn new(spec: ContainerSpec) -> Container {
        let probes = [
            ("liveness", spec.liveness_probe),
            ("readiness", spec.readiness_probe),
            ("startup", spec.startup_probe),
        ];
        let probes = probes
            .into_iter()
            .filter_map(|(kind, probe)| Some(probe?.into_probe(kind, &spec.ports)));
        Container {
            name: spec.name,
            image: spec.image.unwrap_or_default(),
            component: None,
            command: spec.command,
            args: spec.args,
            probes: probes.collect(),
            mounts: spec.volume_mounts,
        }
    }

    /// The component's arguments, or `None` if it is started in a way that cannot be interpreted.
    pub fn arguments(&self) -> Option<Vec<String>> {
        match launch::launch(self) {
            Launch::List(start) => Some(self.argv().split_off(start)),
            Launch::Script(_, invocation) => Some(invocation.arguments()),
            Launch::Unsupported(..) | Launch::Unknown => None,
        }
    }

    /// The program and any wrappers before the arguments. `None` if the pod has no `command`, or
    /// the arguments are in a script.
    pub fn launcher(&self) -> Option<Vec<String>> {
        let Launch::List(start) = launch::launch(self) else { return None };
        Some(self.argv()[..start].to_vec()).filter(|_| !self.command.is_empty())
    }

    /// The innermost mount that `path` is in, and the rest of the path.
    pub fn mount_containing(&self, path: &str) -> Option<(&Mount, PathBuf)> {
        let path = normalise(path);
        let within = |mount: &Mount| path.strip_prefix(normalise(&mount.mount_path)).ok();
        let mounts =
            self.mounts.iter().filter_map(|mount| Some((mount, within(mount)?.to_owned())));
        mounts.min_by_key(|(_, rest)| rest.components().count())
    }

    pub(super) fn argv(&self) -> Vec<String> {
        [&self.command[..], &self.args[..]].concat()
    }
}

impl Mount {
    pub fn is_read_only(&self) -> bool {
        self.read_only == true
    }
}

/// Reports a syntax error as an unrendered template if the text has template markup.
pub(super) fn explain_template_error(text: &str, error: yaml::Error) -> Error {
    // Quoted markup is valid YAML. A script's line may begin with `${`, but it would be indented.
    let markup = |line: &str| {
        line.starts_with("${")
            || has_template_markup(line.split(['#', '"', '\'']).next().unwrap_or_default())
    };
    match (&error, text.lines().position(markup)) {
        (yaml::Error::At { .. }, Some(index)) => Error::Template { line: index + 1 },
        _ => error.into(),
    }
}

/// Resolves `..` by the text alone, so that a path cannot seem to be inside a mount that it leaves.
pub(super) fn normalise(path: &str) -> PathBuf {
    let mut clean = PathBuf::from("/");
    for part in Path::new(path).components() {
        match part {
            Part::Normal(name) => clean.push(name),
            Part::ParentDir => _ = clean.pop(),
            _ => {}
        }
    }
    clean
}
