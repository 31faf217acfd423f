//! The validated edit that a change makes to one component.

use std::collections::BTreeMap;
use std::path::PathBuf;

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::{Value, json};

use super::file::PathType;
use super::{Component, DesiredSettings, Flags, Setting};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edit {
    pub component: Component,
    /// Whether to skip the edit if the component does not run here.
    pub if_present: bool,
    pub settings: DesiredSettings,
    /// Keys to merge into each probe. `None` removes the probe.
    pub probes: IndexMap<String, Option<Value>>,
    /// The host for each HTTP and TCP probe that the container has.
    pub probe_host: Option<String>,
    /// By name. `None` removes the volume.
    pub volumes: IndexMap<String, Option<Volume>>,
    /// `None` removes the file.
    pub files: IndexMap<PathBuf, Option<SideFile>>,
    pub restart: bool,
}

/// A path on the host, mounted into the component's container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Volume {
    pub host_path: String,
    pub mount_path: String,
    /// `None` leaves an existing mount as it is.
    pub read_only: Option<bool>,
    pub path_type: Option<PathType>,
}

/// A file or directory on the host that the component uses. If `mode` or `owner` is `None`, the
/// existing one is kept.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct SideFile {
    pub body: Body,
    pub mode: Option<u32>,
    pub owner: Option<String>,
    pub secret: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum Body {
    Content(String),
    /// A file on the master to copy.
    Source(PathBuf),
    Directory,
    /// Content with placeholders, and for each placeholder the file on the master that fills it in.
    Template(String, BTreeMap<String, PathBuf>),
}

impl Edit {
    pub fn new(component: Component, settings: DesiredSettings) -> Edit {
        Edit {
            component,
            if_present: false,
            settings,
            probes: IndexMap::new(),
            probe_host: None,
            volumes: IndexMap::new(),
            files: IndexMap::new(),
            restart: false,
        }
    }

    /// The settings that are on the command line.
    pub fn arguments(&self) -> impl Iterator<Item = (&Setting, &Vec<String>)> {
        self.settings.iter().filter(|(setting, _)| setting.flag().is_some())
    }

    pub fn arguments_match(&self, flags: &Flags) -> bool {
        self.arguments().all(|(setting, values)| flags.read(setting) == *values)
    }

    /// Whether a command line alone shows that the edit has been made.
    pub fn is_only_arguments(&self) -> bool {
        self.arguments().count() == self.effects().len()
    }

    /// One item for each thing that the edit does. Stored digests are computed from these items, so
    /// their format must not change.
    pub(super) fn effects(&self) -> Vec<Value> {
        let component = self.component;
        let settings = self.settings.iter().map(|(name, want)| json!([component, name, want]));
        let probes = self.probes.iter().map(|probe| json!([component, "probe", probe]));
        let volumes = self.volumes.iter().map(|volume| json!([component, "volume", volume]));
        let files = self.files.iter().map(|file| json!([component, "file", file]));
        let restart = self.restart.then(|| json!([component, "restart"]));
        let host = self.probe_host.iter().map(|host| json!([component, "probe-host", host]));
        settings.chain(probes).chain(host).chain(volumes).chain(files).chain(restart).collect()
    }
}

impl SideFile {
    /// With no stated mode, any will do, except one that lets every user at a secret.
    pub fn allows_mode(&self, mode: u32) -> bool {
        self.mode.map_or(!self.secret || mode & 0o007 == 0, |stated| stated == mode)
    }
}
