//! The files that a host needs before `kubeadm join`, so that its apiserver starts with the same
//! configuration as the others. A bundle is a stored format (`docs/developers/formats.md`): a field
//! may be added if it has a default, and none may change.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::encryption::retired;
use super::kubeadm::{self, ConfigUpdate};
use crate::change::{Body, Edit, NodeValues, SideFile};
use crate::checks::preflight::paths::is_output;
use crate::host::{files, side};
use crate::observe::master::Master;
use crate::observe::proposal::refused;
use crate::plan::desired::{DesiredChange, final_edits};
use crate::plan::footprint::names_master;
use crate::plan::kubeadm::{is_patch, paths_in};
use crate::plan::{self, Disk, Facts, FileEntry, Source, secrets};
use crate::ports::Fs;
use crate::protocol::run::event::Fault;
use crate::targets;

pub const FORMAT: u32 = 1;
/// What `kubeadm join` writes into its directory of certificates.
const CERTIFICATES: &str = "^((etcd/)?ca|sa|apiserver(-etcd-client|-kubelet-client)?|front-proxy-(ca|client)\
    |etcd/(server|peer|healthcheck-client))\\.(crt|key|pub)$";
const CERTIFICATE_FOLDERS: [&str; 2] = ["/etc/kubernetes/pki", "/etc/kubernetes/ssl"];
const KUBECONFIGS: &str = "^/etc/kubernetes/(admin|controller-manager|kubelet|scheduler)\\.conf$";

#[derive(Default, Serialize, Deserialize)]
pub struct Bundle {
    pub format: u32,
    /// Recorded here because the profile cannot be detected on a host that has not joined yet.
    pub profile: String,
    files: BTreeMap<PathBuf, BundledFile>,
    patches: BTreeMap<String, Value>,
    /// Files that the changes need, and that may differ from master to master.
    #[serde(rename = "needs")]
    required_files: BTreeSet<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct BundledFile {
    /// `None` for a directory.
    base64: Option<String>,
    mode: u32,
    uid: u32,
    gid: u32,
}

impl Bundle {
    /// Bundles the changes in the cluster's record for the master that `node` describes.
    pub async fn create(master: &Master, node: NodeValues) -> Result<Self, Fault> {
        let (record, facts) = (master.record().await?, targets::facts(master).await?);
        if let Some(rollout) = record.rollouts.active_unless_dry_run() {
            return Err(Fault::refusal(format!(
                "rollout {} is under way; let it end first",
                rollout.id
            )));
        }
        let here = master.desired(Some(&record))?;
        let config = ConfigUpdate::plan(master, &record.changes, &here.changes, &facts).await?;
        if config.as_ref().is_some_and(ConfigUpdate::is_needed) {
            return Err(Fault::refusal(
                "kubeadm-config does not match the changes in force; run `quorate sync`",
            ));
        }
        let changes: Vec<_> = record.changes.iter().filter(|it| !it.is_retired(&facts)).collect();
        let unchanged =
            plan::without_changes(&here, master.profile(), &facts).map_err(|it| refused(&it))?;
        let theirs = Facts { node: node.clone(), sources: unchanged.sources, ..facts.clone() };
        let mut patches = kubeadm::patches(changes.iter().copied(), config.as_ref(), &theirs)?;
        for patch in patches.values_mut() {
            replace_node_addresses(patch, &facts.node, &node)?;
        }
        let mut bundle = Self {
            format: FORMAT,
            profile: master.profile().name.clone(),
            patches,
            ..Self::default()
        };
        for (desired, edit) in final_edits(changes.iter().copied(), &theirs) {
            for (path, file) in &edit.files {
                file.as_ref().map_or(Ok(()), |file| bundle.add(desired, path, file, &facts))?;
            }
        }
        for desired in &changes {
            bundle.add_config_files(desired, &facts)?;
        }
        let certificates = config.as_ref().and_then(|it| it.stored.0["certificatesDir"].as_str());
        bundle.add_required_files(master.env.fs, &changes, &facts, certificates);
        // The new master needs the secret source files to repair drift and join later rollouts.
        // It needs the retired encryption keys to serve an old backup.
        let sources = changes.iter().flat_map(|desired| secrets::sources(&desired.change));
        for path in sources.chain(retired::key_paths(master.env.fs)) {
            let found =
                facts.disk.resolve_allowed(&path).and_then(|real| facts.disk.read_entry(&real));
            bundle.files.extend(found.ok().flatten().map(|entry| (path, entry.into())));
        }
        Ok(bundle)
    }

    /// Adds this master's copy of each file that a pod reads and the change edits field by field.
    fn add_config_files(&mut self, desired: &DesiredChange, facts: &Facts) -> Result<(), Fault> {
        let edits = desired.resolve(facts).map_err(|it| refused(&it))?.edits;
        for edit in edits.iter().filter(|edit| facts.source(edit.component).is_ok()) {
            for (field, _) in edit.config_fields() {
                let path = facts.document_path(edit.component, field).map_err(|it| refused(&it))?;
                let Some(entry) = facts.disk.read_entry(&path).map_err(Fault::refusal)? else {
                    continue;
                };
                let text = String::from_utf8_lossy(entry.content.as_deref().unwrap_or_default());
                match names_master(&text, &facts.node)
                    && desired.change.edits.iter().any(Edit::uses_node_values)
                {
                    true => _ = self.required_files.insert(path),
                    false => _ = self.files.insert(path, entry.into()),
                }
            }
        }
        Ok(())
    }

    /// Records the files that a change's flags name, but that neither it nor kubeadm provides.
    fn add_required_files(
        &mut self,
        fs: &dyn Fs,
        changes: &[&DesiredChange],
        facts: &Facts,
        certificates: Option<&str>,
    ) {
        let [certificate, kubeconfig] = [CERTIFICATES, KUBECONFIGS].map(crate::pattern);
        let is_kubeadms = |path: &str| {
            let folders = CERTIFICATE_FOLDERS.into_iter().chain(certificates);
            let mut names =
                folders.filter_map(|it| Path::new(path).strip_prefix(it).ok()?.to_str());
            names.any(|name| certificate.is_match(name)) || kubeconfig.is_match(path)
        };
        for (_, edit) in final_edits(changes.iter().copied(), facts) {
            let Ok(Source { pod, .. }) = facts.source(edit.component) else { continue };
            let inputs = edit.arguments().filter(|(it, _)| !it.flag().is_some_and(is_output));
            let paths = inputs.flat_map(|(_, values)| paths_in(values));
            for path in paths.filter(|path| !is_kubeadms(path)) {
                let on_host = pod.container(edit.component).and_then(|it| pod.host_path(it, path));
                let is_own = names_master(path, &facts.node);
                let is_needed = |it: &PathBuf| fs.is_file(it) && !self.files.contains_key(it);
                self.required_files.extend(on_host.filter(|it| !is_own && is_needed(it)));
            }
        }
    }

    fn add(
        &mut self,
        desired: &DesiredChange,
        path: &Path,
        file: &SideFile,
        facts: &Facts,
    ) -> Result<(), Fault> {
        let own = facts
            .disk
            .resolve_allowed(path)
            .and_then(|real| facts.disk.read_entry(&real))
            .map_err(Fault::refusal)?;
        let made = |content: Option<Vec<u8>>, mode| {
            let model = own.clone().unwrap_or(FileEntry {
                content: None,
                mode: file.mode.unwrap_or(mode),
                uid: 0,
                gid: 0,
            });
            FileEntry { content, ..model }
        };
        let entry = match &file.body {
            Body::Content(text) => made(Some(text.clone().into()), 0o600),
            Body::Directory => made(None, 0o700),
            _ if desired.is_per_master(path) => {
                self.required_files.insert(path.into());
                return Ok(());
            }
            _ => own
                .clone()
                .filter(|it| desired.matches_file(path, file, it, facts) == Some(true))
                .ok_or_else(|| {
                    Fault::refusal(format!(
                        "{} on this master does not match the change {}; see `quorate drift`",
                        path.display(),
                        desired.name()
                    ))
                })?,
        };
        self.files.insert(path.into(), entry.into());
        Ok(())
    }

    /// Checks everything before writing anything, and replaces no side file. Returns the new paths.
    pub fn install(&self, master: &Master) -> Result<Vec<PathBuf>, Fault> {
        if let Some(path) = self.required_files.iter().find(|path| !master.env.fs.exists(path)) {
            let advice =
                "a change needs it and the bundle does not include it, so put it there first";
            return Err(Fault::refusal(format!("{} is missing; {advice}", path.display())));
        }
        let (folders, mut new) = (master.side_file_folders(), Vec::new());
        for (path, packed) in &self.files {
            let (real, entry) =
                (folders.resolve_allowed(path).map_err(Fault::refusal)?, packed.entry()?);
            match side::read_entry(master.env.fs, &real)? {
                None => new.push((real, entry)),
                Some(found) if found.content == entry.content => {}
                Some(_) => {
                    return Err(Fault::refusal(format!(
                        "{} already exists with different content; move it away first",
                        path.display()
                    )));
                }
            }
        }
        let folder = master.profile().installer.patches.as_ref();
        if !self.patches.keys().all(|name| is_patch(name)) {
            return Err(Fault::refusal("the bundle has a patch that quorate did not make"));
        }
        for (path, entry) in &new {
            path.parent()
                .map_or(Ok(()), |parent| files::create_directory(master.env.fs, parent, 0o755))?;
            side::write_entry(master.env.fs, path, entry)?;
        }
        let mut written: Vec<_> = new.into_iter().map(|(path, _)| path).collect();
        if let Some(folder) = folder {
            folder
                .parent()
                .map_or(Ok(()), |parent| files::create_directory(master.env.fs, parent, 0o755))?;
            files::create_directory(master.env.fs, folder, 0o700)?;
            written.extend(kubeadm::write_patches(master.env.fs, folder, &self.patches)?);
            kubeadm::remove_other_patches(master.env.fs, folder, &self.patches)?;
        }
        Ok(written)
    }
}

/// A list that a change adds to may have this master's own name or address in it already.
fn replace_node_addresses(
    patch: &mut Value,
    own: &NodeValues,
    theirs: &NodeValues,
) -> Result<(), Fault> {
    let arguments = patch.as_array_mut().into_iter().flatten().map(|it| &mut it["value"]);
    for argument in arguments.filter(|it| it.as_str().is_some_and(|it| it.contains("-urls="))) {
        let neutral = own.replace_with_variables(argument.as_str().unwrap_or_default());
        *argument = theirs.fill(&neutral).map_err(|error| refused(&error))?.into();
    }
    Ok(())
}

impl From<FileEntry> for BundledFile {
    fn from(FileEntry { content, mode, uid, gid }: FileEntry) -> Self {
        Self { base64: content.map(|bytes| BASE64_STANDARD.encode(bytes)), mode, uid, gid }
    }
}

impl BundledFile {
    fn entry(&self) -> Result<FileEntry, Fault> {
        let content = self.base64.as_ref().map(|text| BASE64_STANDARD.decode(text)).transpose();
        let content = content.map_err(|_| Fault::refusal("the bundle is damaged"))?;
        Ok(FileEntry { content, mode: self.mode & 0o777, uid: self.uid, gid: self.gid })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::ENV;
    use crate::plan::tests::{Host, KCM, pod};

    #[test]
    fn a_new_master_needs_files_named_by_flags_except_kubeadm_and_per_master_files() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("pki")).unwrap();
        for name in ["oidc.pem", "pki/ca.crt", "m1.pem"] {
            std::fs::write(folder.path().join(name), "").unwrap();
        }
        let mut host = Host::new(&pod(KCM, "--v=1"));
        host.facts.node.name = Some("m1".into());
        let flags = "a-file: /in/oidc.pem, b-file: /in/pki/ca.crt, c-file: '/in/${node.name}.pem'";
        let volume = format!("name: in, hostPath: {}, mountPath: /in", folder.path().display());
        host.declare("a", &format!("flags: {{set: {{{flags}}}}}, volumes: [{{{volume}}}]"));

        let needs = |certificates| {
            let mut bundle = Bundle::default();
            bundle.add_required_files(
                ENV.fs,
                &Vec::from_iter(&host.state.changes),
                &host.facts,
                certificates,
            );
            crate::list(bundle.required_files.iter().flat_map(|it| it.file_name()?.to_str()))
        };
        assert_eq!([needs(Some("/in/pki")), needs(None)], ["oidc.pem", "oidc.pem, ca.crt"]);
    }
}
