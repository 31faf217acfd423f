//! The parts of a pod that quorate needs. Everything else in the manifest is ignored.

use std::path::{Component as Part, Path, PathBuf};

use serde::Deserialize;

use super::probe::{PortSpec, ProbeSpec};
use super::{Error, Probe, has_template_markup, launch};
use crate::change::Component;
use crate::yaml;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub name: String,
    pub namespace: String,
    pub containers: Vec<Container>,
    volumes: Vec<Volume>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    pub name: String,
    pub image: String,
    pub component: Option<Component>,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub probes: Vec<Probe>,
    mounts: Vec<Mount>,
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
struct Mount {
    name: String,
    mount_path: String,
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
}

impl Pod {
    pub fn parse(text: &str) -> Result<Pod, Error> {
        let Document { kind, metadata, spec } =
            yaml::read(text).map_err(|error| blame_template(text, error))?;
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
        })
    }

    pub fn container(&self, component: Component) -> Option<&Container> {
        self.containers.iter().find(|container| container.component == Some(component))
    }

    /// Where `path` in the container is on the host, if a hostPath mount puts it there.
    pub fn host_path(&self, container: &Container, path: &str) -> Option<PathBuf> {
        let path = normalise(path);
        let (mount, rest) = container
            .mounts
            .iter()
            .filter_map(|mount| {
                Some((mount, path.strip_prefix(normalise(&mount.mount_path)).ok()?))
            })
            .min_by_key(|(_, rest)| rest.components().count())?;
        if mount.sub_path_expr.is_some() {
            return None;
        }
        let volume = self.volumes.iter().find(|volume| volume.name == mount.name)?;
        let mut resolved = volume.host_path.as_ref()?.path.clone()?;
        // Part by part: joining an empty path would leave a trailing slash on a mounted file.
        resolved.extend(Path::new(mount.sub_path.as_deref().unwrap_or_default()));
        resolved.extend(rest);
        Some(resolved)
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
            .filter_map(|(kind, probe)| Some(Probe { kind, action: probe?.action(&spec.ports) }));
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

    /// The component's own arguments, or `None` when a script stands between them and the manifest.
    pub fn arguments(&self) -> Option<Vec<String>> {
        launch::first_argument(self).map(|start| self.argv().split_off(start))
    }

    pub(super) fn argv(&self) -> Vec<String> {
        [&self.command[..], &self.args[..]].concat()
    }
}

/// A syntax error in a template is better explained by the markup than by the parser.
fn blame_template(text: &str, error: yaml::Error) -> Error {
    let markup = |line: &str| has_template_markup(line) && !line.trim_start().starts_with('#');
    match (&error, text.lines().position(markup)) {
        (yaml::Error::At { .. }, Some(index)) => Error::Template { line: index + 1 },
        _ => error.into(),
    }
}

/// Resolves `..` by the text alone, so that a path cannot seem to be inside a mount that it leaves.
fn normalise(path: &str) -> PathBuf {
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
