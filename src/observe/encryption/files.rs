//! Finds and reads the apiserver's EncryptionConfiguration, before and after an edit.

use std::path::PathBuf;

use crate::change::Component::Apiserver;
use crate::host::manifests::Manifests;
use crate::host::side;
use crate::manifest::Pod;
use crate::plan::encryption::{Config, FLAG};
use crate::plan::{FileEntry, SideEdit};
use crate::ports::Fs;

#[derive(Debug, Clone, PartialEq)]
pub enum Location {
    /// The apiserver has no such flag.
    None,
    Host(PathBuf),
    /// A path in the container that is not mounted from the host.
    Container(String),
}

impl Location {
    pub fn in_pod(fs: &dyn Fs, pod: &Pod) -> Self {
        let flags = pod.flags(Apiserver);
        let Some(path) = flags.last(FLAG).filter(|path| !path.is_empty()) else {
            return Self::None;
        };
        match pod.container(Apiserver).and_then(|container| pod.host_path(container, path)) {
            Some(host) => Self::Host(side::resolve(fs, &host).unwrap_or(host)),
            None => Self::Container(path.into()),
        }
    }

    pub fn live(fs: &dyn Fs, live: &Manifests) -> Self {
        live.find(Apiserver).map_or(Self::None, |(pod, _)| Self::in_pod(fs, pod))
    }
}

/// The configuration before and after an edit, or why it cannot be read. `pods` is the apiserver's
/// pod before and after, if the edit changes it.
pub fn before_and_after(
    fs: &dyn Fs,
    live: &Manifests,
    pods: Option<[&Pod; 2]>,
    side: &[SideEdit],
) -> [Result<Config, String>; 2] {
    // A template may lack a flag that the rendered manifest has.
    let moved =
        pods.map(|pods| pods.map(|pod| Location::in_pod(fs, pod))).filter(|[old, new]| old != new);
    let [before, after] =
        moved.unwrap_or_else(|| [Location::live(fs, live), Location::live(fs, live)]);
    [read(fs, &before, side, |edit| &edit.before), read(fs, &after, side, |edit| &edit.after)]
}

fn read(
    fs: &dyn Fs,
    location: &Location,
    side: &[SideEdit],
    version: fn(&SideEdit) -> &Option<FileEntry>,
) -> Result<Config, String> {
    let path = match location {
        Location::None => return Ok(Config::default()),
        Location::Container(path) => return Err(format!("{path} is not mounted from the host")),
        Location::Host(path) => path,
    };
    let entry = match side.iter().find(|edit| edit.path == *path) {
        Some(edit) => version(edit).clone(),
        None => side::read_entry(fs, path).map_err(|error| crate::cause::chain(&error))?,
    };
    let (content, path) = (entry.and_then(|entry| entry.content), path.display());
    Config::parse(&content.ok_or(format!("{path} is missing or is not a file"))?)
        .ok_or(format!("{path} is not a valid EncryptionConfiguration"))
}
