//! What the container runtime says of a running container, and which of a pod's fields that proves.

use std::path::{Path, PathBuf};

use crate::change::{Component, Field, Setting};
use crate::manifest::{Mount, Pod};

#[derive(Debug, Clone, Default)]
pub struct RunningContainer {
    /// Every tag and digest of its image.
    pub image_names: Vec<String>,
    pub mounts: Vec<RunningMount>,
    /// Older runtimes do not report limits.
    pub limits: Option<Limits>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RunningMount {
    pub path: PathBuf,
    pub host_path: PathBuf,
    pub read_only: bool,
}

/// Zero is no limit.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub millicores: u64,
    pub memory_bytes: u64,
}

impl RunningContainer {
    /// Whether the container certainly matches `pod` in this field. The runtime does not know some
    /// fields, such as probes.
    pub fn proves(&self, pod: &Pod, component: Component, field: &Field) -> bool {
        let Some(container) = pod.container(component) else { return false };
        let mounted_at = |path: &str| self.mounts.iter().find(|m| m.path == Path::new(path));
        let has = |mount: &Mount| {
            mounted_at(&mount.mount_path).is_some_and(|running| {
                pod.host_path(container, &mount.mount_path).as_ref() == Some(&running.host_path)
                    && mount.is_read_only() == running.read_only
            })
        };
        let limit_is = |thousandths: u128| {
            let written = pod.read(component, &Setting::Field(field.clone())).pop();
            written.unwrap_or("0m".into()) == format!("{thousandths}m")
        };
        match (field, self.limits) {
            (Field::Image, _) => self.has_image(&container.image),
            (Field::Mount(path), _) => {
                let mut mounts = container.mounts.iter();
                let written = mounts.find(|mount| Path::new(&mount.mount_path) == Path::new(path));
                written.map_or_else(|| mounted_at(path).is_none(), has)
            }
            (Field::Volume(name), _) => {
                let mut mounts = container.mounts.iter().filter(|m| m.name == *name).peekable();
                mounts.peek().is_some() && mounts.all(has)
            }
            (Field::Limit(name), Some(limits)) if name == "cpu" => {
                limit_is(limits.millicores.into())
            }
            (Field::Limit(name), Some(limits)) if name == "memory" => {
                limit_is(u128::from(limits.memory_bytes) * 1000)
            }
            _ => false,
        }
    }

    /// The runtime adds the default registry to an image name that has none.
    fn has_image(&self, image: &str) -> bool {
        let is_it = |name: &String| match image.split_once('@') {
            Some((_, digest)) => name.ends_with(digest),
            None => {
                let start = name.strip_suffix(image);
                matches!(start, Some("" | "docker.io/" | "docker.io/library/"))
            }
        };
        self.image_names.iter().any(is_it)
    }
}
