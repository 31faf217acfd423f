//! The manifests that the kubelet runs, and the files that they come from.

use std::path::{Path, PathBuf};

use super::{Error, aside, detect, logs, process};
use crate::change::{Component, Flags};
use crate::manifest::{self, Container, Pod};
use crate::plan::{Appended, Source};
use crate::ports::{Env, Fs};
use crate::profile::environment::split_flags;
use crate::profile::{Profile, Template};
use crate::{cause, yaml};

#[derive(Debug, Default)]
pub struct Manifests {
    pub sources: Vec<Source>,
    /// For each file that is not a pod, the reason.
    pub unreadable: Vec<String>,
}

impl Manifests {
    /// What the kubelet sees now: every file that is not hidden, whatever its extension. One that
    /// quorate has set aside or parked still counts.
    pub fn live(fs: &dyn Fs, profile: &Profile) -> Self {
        if profile.etcd_only {
            return Self::default();
        }
        let root = &profile.manifests;
        let paths = if fs.is_dir(root) { aside::list(fs, root) } else { Ok(vec![root.clone()]) };
        match paths {
            Ok(paths) => Self::read(fs, paths.into_iter().filter(|path| !fs.is_dir(path))),
            Err(error) => Self { sources: vec![], unreadable: vec![cause::chain(&error)] },
        }
    }

    /// What a change edits: the template if the host has one.
    pub fn editable(fs: &dyn Fs, profile: &Profile) -> Result<Self, Error> {
        match &profile.template {
            Some(template) => Ok(Self::read(fs, [template_path(fs, template)?])),
            None => Ok(Self::live(fs, profile)),
        }
    }

    fn read(fs: &dyn Fs, paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let mut found = Self::default();
        for path in paths {
            let parsed = aside::read(fs, &path)
                .and_then(|text| Ok((first_pod(&text).map_err(Error::content(&path))?, text)));
            match parsed {
                Ok((pod, text)) => found.sources.push(Source { path, text, pod }),
                Err(error) => found.unreadable.push(cause::chain(&error)),
            }
        }
        found
    }

    pub fn find(&self, component: Component) -> Option<(&Pod, &Container)> {
        self.sources.iter().find_map(|source| Some((&source.pod, source.pod.container(component)?)))
    }

    pub fn flags(&self, component: Component) -> Flags {
        self.find(component).map_or_else(|| Flags::parse(&[]), |(pod, _)| pod.flags(component))
    }

    /// The name of this host's Node. A cloud may choose it, and the kubelet may be down, so the best
    /// evidence is what the kubelet last called the apiserver's pod.
    pub fn node_name(&self, env: Env) -> String {
        let given =
            self.find(Component::Apiserver).and_then(|(pod, c)| logs::node_name(env.fs, pod, c));
        let given = given.or_else(|| process::kubelet_flag(env.processes, "hostname-override"));
        given.unwrap_or_else(|| env.processes.hostname()).to_lowercase()
    }

    /// The host path of the file that one of a component's flags names.
    pub fn host_file(&self, component: Component, flag: &str) -> Option<PathBuf> {
        let (pod, container) = self.find(component)?;
        pod.host_path(container, self.flags(component).last(flag)?)
    }
}

/// The kubelet runs a file's first document, and ignores the rest.
fn first_pod(text: &str) -> Result<Pod, manifest::Error> {
    if yaml::opens_with_empty_document(text) {
        let reason = "its first document is empty, and the kubelet reads no other";
        return Err(manifest::Error::NotAPod(reason.into()));
    }
    Pod::parse(text).or_else(|error| {
        let manifest::Error::Yaml(yaml::Error::SeveralDocuments { .. }) = error else {
            return Err(error);
        };
        let mut markers = text.match_indices("\n---").take(2);
        markers.find_map(|(at, _)| Pod::parse(&text[..at]).ok()).ok_or(error)
    })
}

fn template_path(fs: &dyn Fs, template: &Template) -> Result<PathBuf, Error> {
    if let Some(path) = &template.path {
        return Ok(path.clone());
    }
    let release = detect::environment(fs, &[Path::new("/etc/os-release")])?;
    let id = release.value("ID").unwrap_or("unknown");
    // Every host has the templates of every OS. Editing the wrong one would cost a full drain and
    // change nothing.
    template.by_os.get(id).cloned().ok_or_else(|| {
        Error::Unrecognised(format!(
            "the profile does not say which template a `{id}` host uses; \
             set `template: PATH` in /etc/quorate/config.yaml"
        ))
    })
}

/// The arguments that rendering will append to the template's own.
pub fn appended(
    fs: &dyn Fs,
    profile: &Profile,
    editable: &Manifests,
    live: &Manifests,
) -> Result<Vec<Appended>, Error> {
    let Some(template) = &profile.template else { return Ok(Vec::new()) };
    let environment = detect::environment(fs, &profile.environment)?;
    let mut appended = Vec::new();
    for (&component, name) in &template.flag_variables {
        if let Some(variable) = environment.get(name) {
            let origin = format!("{name} in {}", variable.file.display());
            appended.push(Appended { component, origin, args: split_flags(&variable.value) });
        }
    }
    for component in Component::CONTROL_PLANE {
        // Cloud overlays add `args`, which follow all of `command`.
        if let (Some((_, base)), Some((_, rendered))) =
            (editable.find(component), live.find(component))
            && base.args.is_empty()
        {
            let origin = format!("the overlay that adds `args` to {}", profile.manifests.display());
            appended.push(Appended { component, origin, args: rendered.args.clone() });
        }
    }
    Ok(appended)
}
