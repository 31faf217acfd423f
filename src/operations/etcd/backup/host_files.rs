//! The files that a master needs beside etcd's data: its manifests, all that their flags name, its
//! certificates and keys, and quorate's settings and changes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::archive::MAX_FILE_BYTES;
use crate::change::{Component, Flags};
use crate::checks::preflight::paths::is_output;
use crate::host::manifests::Manifests;
use crate::host::{self, aside, files, tree};
use crate::observe::master::Master;
use crate::operations::encryption::retired;
use crate::operations::etcd::local_member::{LocalMember, RunsAs};
use crate::plan::desired::DesiredChange;
use crate::plan::kubeadm::paths_in;
use crate::plan::{FileEntry, secrets};
use crate::protocol::run::event::Fault;

/// No flag names a CA's key, so the neighbours of each named file are taken too, if they have one of
/// these extensions.
const PKI_EXTENSIONS: [&str; 4] = ["crt", "key", "pem", "pub"];

pub fn collect(
    master: &Master,
    member: Option<&LocalMember>,
    changes: &[DesiredChange],
) -> Result<BTreeMap<PathBuf, FileEntry>, Fault> {
    let (fs, profile) = (master.env.fs, master.profile());
    let live = Manifests::live(fs, profile);
    let mut paths = named_files(master, &live, member);
    let folders = BTreeSet::from_iter(
        paths.iter().filter(|it| fs.is_file(it)).filter_map(|it| it.parent().map(Path::to_owned)),
    );
    for folder in folders {
        let is_pki = |path: &PathBuf| {
            path.extension().is_some_and(|it| PKI_EXTENSIONS.iter().any(|known| it == *known))
        };
        paths.extend(files::list(fs, &folder)?.into_iter().filter(is_pki));
    }
    if let Some(RunsAs::Service { launch, .. }) = member.map(|it| &it.runs_as) {
        paths.extend(launch.files.iter().cloned());
    }
    let settings = tree::walk(fs, &master.settings.config_dir)
        .unwrap_or_default()
        .into_iter()
        .map(|(path, _)| path);
    paths.extend(
        settings.filter(|path| path.extension().is_some_and(|it| it == "yaml" || it == "yml")),
    );
    paths.extend(profile.templates().chain(&profile.environment).cloned());
    paths.extend(retired::key_paths(fs));
    for DesiredChange { change, .. } in changes {
        paths.extend(secrets::sources(change));
        paths.extend(change.edits.iter().flat_map(|edit| edit.files.keys().cloned()));
    }

    let (mut found, mut room) = (BTreeMap::new(), MAX_FILE_BYTES);
    for path in paths.into_iter().filter(|path| path.is_absolute() && fs.is_file(path)) {
        let about = fs.metadata(&path).map_err(host::Error::io("read", &path))?;
        let too_large = || {
            Fault::refusal(format!(
                "with {}, the files for the backup pass {} MiB",
                path.display(),
                MAX_FILE_BYTES >> 20
            ))
        };
        room = room.checked_sub(about.len).ok_or_else(too_large)?;
        let content = Some(fs.read(&path).map_err(host::Error::io("read", &path))?);
        let plain = match path.iter().any(|part| part == "..") {
            true => fs.canonicalize(&path).map_err(host::Error::io("read", &path))?,
            false => path.components().collect(),
        };
        found
            .insert(plain, FileEntry { content, mode: about.mode, uid: about.uid, gid: about.gid });
    }
    // A run may have one of these set aside for a moment.
    for path in live.sources.iter().map(|source| &source.path) {
        let content = Some(aside::read(fs, path)?.into());
        found.insert(path.clone(), FileEntry { content, mode: 0o600, uid: 0, gid: 0 });
    }
    Ok(found)
}

fn named_files(
    master: &Master,
    live: &Manifests,
    member: Option<&LocalMember>,
) -> BTreeSet<PathBuf> {
    let inputs = |flags: &Flags| {
        let values = Vec::from_iter(
            flags.all().iter().filter(|it| !is_output(&it.name)).map(|it| it.value.clone()),
        );
        Vec::from_iter(paths_in(&values).map(String::from))
    };
    let mut paths = BTreeSet::new();
    for component in Component::CONTROL_PLANE {
        if let Some((pod, container)) = live.find(component) {
            paths.extend(
                inputs(&pod.flags(component)).iter().filter_map(|it| pod.host_path(container, it)),
            );
        }
    }
    paths.extend(
        member
            .filter(|it| it.unit().is_some())
            .into_iter()
            .flat_map(|it| inputs(&it.flags))
            .map(PathBuf::from),
    );
    let access = master.etcd_access();
    let own = [
        access.ca,
        access.cert,
        access.key,
        master.key_path(),
        Some(master.profile().kubeconfig.clone()),
    ];
    paths.into_iter().chain(own.into_iter().flatten()).collect()
}

/// A change that was extended under one name has several documents.
pub fn change_texts(changes: &[DesiredChange]) -> BTreeMap<String, String> {
    let mut texts = BTreeMap::<String, String>::new();
    for desired in changes {
        let (text, document) = (
            texts.entry(desired.name().into()).or_default(),
            format!("---\n{:#}\n", desired.given.as_document()),
        );
        if !text.ends_with(&document) {
            *text += &document;
        }
    }
    texts
}
