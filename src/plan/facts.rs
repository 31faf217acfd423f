//! What planning knows of a master.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::Error;
use super::container::RunningContainer;
use super::overlay::Overlay;
use super::service::Service;
use super::side::{Disk, FileEntry};
use crate::change::{Change, Component, Flags, NodeValues, Setting};
use crate::manifest::{Pod, has_placeholder};

/// A manifest or template as it is on disk.
#[derive(Debug, Clone)]
pub struct Source {
    pub path: PathBuf,
    pub text: String,
    pub pod: Pod,
}

/// Arguments that rendering puts after a template's own.
#[derive(Debug, Clone)]
pub struct Appended {
    pub component: Component,
    pub origin: String,
    pub args: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct RunningProcess {
    pub component: Component,
    pub args: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub age: Duration,
    pub uid: u32,
    pub origin: Origin,
}

/// Whether a process comes from the manifest as the kubelet has it now.
#[derive(Debug, Clone)]
pub enum Origin {
    /// The process started after the manifest last changed, and only the kubelet starts it.
    CurrentManifest,
    /// The process is older than the manifest, so the kubelet may not have applied it. Holds the
    /// container runtime's report, if the runtime answered.
    Earlier(Option<RunningContainer>),
}

#[derive(Clone)]
pub struct Facts {
    /// The manifests that may be edited.
    pub sources: Vec<Source>,
    /// Why other files beside them could not be read as pods.
    pub unreadable: Vec<String>,
    pub appended: Vec<Appended>,
    /// The components that systemd runs, or why one's files cannot be read.
    pub services: BTreeMap<Component, Result<Service, String>>,
    /// The components that run here but can never be edited, with the reason.
    pub unmanaged: BTreeMap<Component, String>,
    /// The components that other hosts run instead. Their edits are skipped here.
    pub elsewhere: BTreeSet<Component>,
    /// The files that the apiserver has loaded since they were last written.
    pub reloaded: BTreeSet<PathBuf>,
    /// The pods that the kubelet is given. With a template, these are not the sources.
    pub kubelet_pods: Vec<Pod>,
    pub running: Vec<RunningProcess>,
    pub version: Result<semver::Version, String>,
    pub node: NodeValues,
    pub disk: Arc<dyn Disk>,
}

impl Facts {
    /// A master with no component.
    pub fn empty(disk: Arc<dyn Disk>, version: Result<semver::Version, String>) -> Self {
        Self {
            sources: Vec::new(),
            unreadable: Vec::new(),
            appended: Vec::new(),
            services: BTreeMap::new(),
            unmanaged: BTreeMap::new(),
            elsewhere: BTreeSet::new(),
            reloaded: BTreeSet::new(),
            kubelet_pods: Vec::new(),
            running: Vec::new(),
            version,
            node: NodeValues::default(),
            disk,
        }
    }

    /// With these files in place of the disk's.
    pub fn with_files(mut self, written: BTreeMap<PathBuf, Option<FileEntry>>) -> Self {
        self.write(written);
        self
    }

    pub(super) fn write(&mut self, written: BTreeMap<PathBuf, Option<FileEntry>>) {
        if written.is_empty() {
            return;
        }
        self.disk = Arc::new(Overlay { under: self.disk.clone(), written });
        for service in self.services.values_mut() {
            if let Ok(Service { definition, .. }) = service {
                *service = Service::read(definition.clone(), &*self.disk);
            }
        }
    }

    /// Makes the component's processes new ones. Where a rendering decides the arguments, they keep
    /// those that they have.
    pub(super) fn assume_restarted(&mut self, component: Component) {
        let container = self.pod(component).ok().and_then(|pod| pod.container(component));
        let args = container.and_then(|it| it.arguments()).filter(|args| {
            self.appended_to(component).next().is_none()
                && !args.iter().any(|it| has_placeholder(it))
        });
        for process in self.running.iter_mut().filter(|it| it.component == component) {
            process.age = Duration::ZERO;
            if let Some(args) = &args {
                process.args.clone_from(args);
            }
        }
    }

    /// How a component is started, whether by the kubelet or by systemd.
    pub fn pod(&self, component: Component) -> Result<&Pod, Error> {
        match self.services.contains_key(&component) || self.unmanaged.contains_key(&component) {
            true => Ok(&self.service(component)?.launch.pod),
            false => Ok(&self.source(component)?.pod),
        }
    }

    pub fn service(&self, component: Component) -> Result<&Service, Error> {
        let reason = match (self.services.get(&component), self.unmanaged.get(&component)) {
            (Some(Ok(service)), _) => return Ok(service),
            (Some(Err(reason)), _) | (None, Some(reason)) => reason.clone(),
            (None, None) => "systemd does not run it".into(),
        };
        Err(Error::Service { component, reason })
    }

    /// Whether every process of the component started before the file was last written.
    pub fn is_newer_than_process(&self, path: &Path, component: Component) -> bool {
        self.disk.age(path).is_some_and(|age| self.processes(component).all(|it| it.age > age))
    }

    /// Whether an edit of the component is left out on this master.
    pub(super) fn skips(&self, component: Component, if_present: bool) -> bool {
        self.elsewhere.contains(&component) || if_present && self.is_certainly_absent(component)
    }

    /// Whether other hosts make all of a change's edits.
    pub fn is_all_elsewhere(&self, change: &Change) -> bool {
        !change.edits.is_empty()
            && change.edits.iter().all(|edit| self.elsewhere.contains(&edit.component))
    }

    pub fn known_version(&self) -> Result<&semver::Version, String> {
        self.version.as_ref().map_err(|why| format!("the Kubernetes version is unknown: {why}"))
    }

    pub fn source(&self, component: Component) -> Result<&Source, Error> {
        let mut holders = self.sources.iter().filter(|s| s.pod.container(component).is_some());
        let Some(first) = holders.next() else {
            let unreadable = self.unreadable.iter().map(|why| format!("\n{why}")).collect();
            return Err(Error::Absent { component, unreadable });
        };
        let same_pod = |other: &&Source| {
            other.path != first.path
                && (&other.pod.name, &other.pod.namespace)
                    == (&first.pod.name, &first.pod.namespace)
        };
        match holders.next().or_else(|| self.sources.iter().find(same_pod)) {
            Some(second) => Err(Error::DuplicateManifest {
                component,
                first: first.path.clone(),
                second: second.path.clone(),
            }),
            None => Ok(first),
        }
    }

    /// Whether the component certainly is not on this master. An unreadable file may be its
    /// manifest, unless the file is clearly about something else.
    pub(super) fn is_certainly_absent(&self, component: Component) -> bool {
        matches!(self.source(component), Err(Error::Absent { .. }))
            && !self.services.contains_key(&component)
            && (self.unreadable.is_empty() || self.processes(component).next().is_none())
            && !self.unreadable.iter().any(|why| why.contains(component.name()))
    }

    pub(super) fn processes(&self, component: Component) -> impl Iterator<Item = &RunningProcess> {
        self.running.iter().filter(move |process| process.component == component)
    }

    /// The uid that a component runs as: from its pod spec, or else from its running process.
    pub fn user(&self, component: Component) -> u32 {
        let stated = self.pod(component).ok().and_then(|pod| pod.user(component));
        stated.or_else(|| Some(self.processes(component).next()?.uid)).unwrap_or(0)
    }

    pub(super) fn appended_to(&self, component: Component) -> impl Iterator<Item = &Appended> {
        self.appended.iter().filter(move |appended| appended.component == component)
    }

    /// The flags that a process started from `pod` would have.
    pub fn flags(&self, pod: &Pod, component: Component) -> Flags {
        if self.appended_to(component).next().is_none() {
            return pod.flags(component);
        }
        let mut args = pod.container(component).and_then(|c| c.arguments()).unwrap_or_default();
        args.extend(self.appended_to(component).flat_map(|appended| appended.args.clone()));
        Flags::parse(&args)
    }

    /// A setting's values, with the flags that rendering adds.
    pub(super) fn rendered(&self, component: Component, setting: &Setting) -> Vec<String> {
        match self.pod(component) {
            Ok(pod) if setting.flag().is_some() => self.flags(pod, component).read(setting),
            _ => self.read(component, setting),
        }
    }
}
