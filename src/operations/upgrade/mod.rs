//! Finding what would break a Kubernetes upgrade. The new binaries are run, so there is no
//! table of removals here to go stale.

mod apis;
mod arguments;
mod files;
mod hand_edits;
mod kubeadm;
mod kubelet;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use semver::Version;
use serde::Serialize;

use super::kubeadm::ConfigUpdate;
use crate::change::file::{ChangeFile, EditFile};
use crate::change::{Change, Component, Setting};
use crate::host::runtime;
use crate::observe::master::Master;
use crate::observe::proposal;
use crate::plan::Facts;
use crate::plan::desired::DesiredChange;
use crate::plan::kubeadm::{Configuration, Export};
use crate::ports::{Env, Fs};
use crate::protocol::run::event::Fault;
use crate::targets;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Version,
    Flag,
    Gate,
    Plugin,
    File,
    Api,
    HandEdit,
    KubeadmConfig,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub component: Option<Component>,
    pub summary: String,
    /// The change that brought it in.
    pub change: Option<String>,
    /// Whether the change that the check suggests fixes this finding.
    #[serde(rename = "inFix")]
    pub is_in_fix: bool,
}

#[derive(Default)]
pub struct UpgradeCheck {
    pub findings: Vec<Finding>,
    /// What could not be checked, and why.
    pub unchecked: Vec<String>,
    /// One of the new binaries could not be checked at all.
    pub is_incomplete: bool,
    pub notes: Vec<String>,
    pub in_force: Vec<DesiredChange>,
    edits: BTreeMap<Component, EditFile>,
}

/// What is known of the master, and of the version that it is to get.
struct Upgrade<'a> {
    env: Env,
    facts: &'a Facts,
    running: &'a Version,
    target: &'a Version,
    changes: &'a [DesiredChange],
    /// The configuration that kubeadm will generate the manifests from, if it generates them.
    configuration: Option<&'a Configuration>,
}

/// A component's binary in its new image.
struct NewBinary {
    env: Env,
    component: Component,
    image: String,
}

/// Pulls the new images, and changes nothing else.
pub async fn check(
    master: &Master,
    target: &Version,
    etcd_image: Option<&str>,
    next_kubelet: Option<&Path>,
) -> Result<UpgradeCheck, Fault> {
    let (record, facts) = (master.record().await?, targets::facts(master).await?);
    let changes = master.desired(Some(&record))?.changes;
    let running = facts.known_version().map_err(Fault::refusal)?;
    let config = ConfigUpdate::plan(master, &record.changes, &changes, &facts).await?;
    let configuration = config.as_ref().map(|config| &config.stored);
    let upgrade = Upgrade {
        env: master.env,
        facts: &facts,
        running,
        target,
        changes: &changes,
        configuration,
    };

    let mut check = UpgradeCheck::default();
    if target.major != running.major || !(running.minor..=running.minor + 1).contains(&target.minor)
    {
        let summary =
            format!("this master runs {running}, and an upgrade goes up one minor version at most");
        check.add_finding(Kind::Version, None, summary, None);
    }
    files::find_missing(&upgrade, &mut check);
    let mut binaries = Vec::new();
    for component in Component::CONTROL_PLANE.into_iter().filter(|it| facts.source(*it).is_ok()) {
        match upgrade.binary(master, component, etcd_image).await {
            Ok(None) => {}
            Ok(Some(binary)) => {
                arguments::check_arguments(&upgrade, &binary, &mut check).await;
                files::check_config_files(&upgrade, &binary, &mut check).await;
                binaries.push(binary);
            }
            Err(reason) => {
                check.is_incomplete |= component != Component::Etcd || etcd_image.is_some();
                check.unchecked.push(format!("{component}: {reason}"));
            }
        }
    }
    let asked = match next_kubelet {
        Some(program) => kubelet::check(&upgrade, program, &mut check).await,
        None => Err("its next binary is not known; give --kubelet".into()),
    };
    if let Err(reason) = asked {
        check.is_incomplete |= next_kubelet.is_some();
        check.unchecked.push(format!("kubelet: {reason}"));
    }
    apis::check_removed_apis(master, target, &mut check).await;
    hand_edits::find(master, &upgrade, &binaries, &mut check).await;
    if let Some(config) = &config {
        upgrade.note_dropped_settings(master, config, &mut check)?;
    }
    Ok(UpgradeCheck { in_force: changes, ..check })
}

impl Upgrade<'_> {
    /// Returns `None` if the image stays the same.
    async fn binary(
        &self,
        master: &Master,
        component: Component,
        etcd_image: Option<&str>,
    ) -> Result<Option<NewBinary>, String> {
        let mut live = self.facts.kubelet_pods.iter().filter_map(|pod| pod.container(component));
        let present = &live.next().ok_or("no pod runs it now")?.image;
        let image = match (component, etcd_image) {
            (Component::Etcd, Some(image)) => image.into(),
            (Component::Etcd, None) if self.has_pinned_image(component) => return Ok(None),
            (Component::Etcd, None) => {
                return Err("its next image is not known; give --etcd-image".into());
            }
            _ => format!("{}:v{}", repository(present), self.target),
        };
        if !runtime::has_image(self.env, &image).await? {
            let pulled = runtime::pull(self.env, &image, master.settings.timeouts.agents).await;
            pulled.map_err(|reason| {
                format!("{image} cannot be pulled: {}", reason.replace('\n', "; "))
            })?;
        }
        let binary = NewBinary { env: self.env, component, image };
        let answer = binary.run(&["--version".into()], None).await?;
        match answer.succeeded
            && (component == Component::Etcd
                || answer.output.contains(&format!("v{}", self.target)))
        {
            true => Ok(Some(binary)),
            false => Err(format!("{} does not report version {}", binary.image, self.target)),
        }
    }

    fn has_pinned_image(&self, component: Component) -> bool {
        self.configuration.is_some_and(|it| it.section(component)["imageTag"].is_string())
    }

    /// The last change that decides a setting.
    fn change_of(&self, component: Component, setting: &Setting) -> Option<&DesiredChange> {
        self.changes.iter().rfind(|desired| {
            let edits = desired.resolve(self.facts).map(|it| it.edits).unwrap_or_default();
            let mut own = edits.iter().filter(|edit| edit.component == component);
            own.any(|edit| !edit.part(|it| it.covers(setting), |_| false).is_empty())
        })
    }

    fn note_dropped_settings(
        &self,
        master: &Master,
        config: &ConfigUpdate,
        check: &mut UpgradeCheck,
    ) -> Result<(), Fault> {
        if config.is_needed() {
            let summary = "kubeadm-config does not match the changes in force; run `quorate sync`";
            check.add_finding(Kind::KubeadmConfig, None, summary.into(), None);
        }
        let (lasting, ending): (Vec<_>, Vec<_>) = (self.changes.iter())
            .filter(|desired| !desired.is_retired(self.facts))
            .partition(|desired| {
                desired.change.persists() && desired.change.when.check(self.target).is_ok()
            });
        let names = indexmap::IndexSet::<_>::from_iter(ending.iter().map(|desired| desired.name()));
        check.notes.extend(names.iter().map(|name| format!("{name} ends with this upgrade")));
        let mut export =
            Export::new(lasting, self.facts).map_err(|error| proposal::refused(&error))?;
        export.leave_out_shared(&config.shared);
        let images = export.leave_out_images();
        check.notes.extend(
            images
                .iter()
                .map(|what| format!("{what} is replaced by the upgrade, and will not be restored")),
        );
        if let rest @ [_, ..] = &export.leave_out(|_, _, _| true)[..] {
            let patches = master.profile().installer.patches.iter();
            let patches = patches.map(|it| {
                format!(
                    "; with `--patches {}`, kubeadm keeps those that a patch can express",
                    it.display()
                )
            });
            check.notes.push(format!(
                "the agent puts back {} after the upgrade{}",
                crate::list(rest),
                patches.collect::<String>()
            ));
        }
        Ok(())
    }
}

impl NewBinary {
    async fn run(
        &self,
        args: &[String],
        folder: Option<&Path>,
    ) -> Result<crate::host::sandbox::ProgramOutput, String> {
        runtime::run_once(self.env, &self.image, self.component.name(), args, folder).await
    }
}

/// A private directory that is deleted on drop.
struct ScratchFolder {
    fs: &'static dyn Fs,
    path: PathBuf,
}

impl ScratchFolder {
    fn new(env: Env) -> Result<Self, String> {
        let path = PathBuf::from(format!("/run/quorate-{:08x}", env.clock.random()));
        env.fs
            .create_dir(&path, 0o700)
            .map_err(|error| format!("cannot make a directory: {error}"))?;
        Ok(Self { fs: env.fs, path })
    }
}

impl Drop for ScratchFolder {
    fn drop(&mut self) {
        let _ = self.fs.remove_dir_all(&self.path);
    }
}

/// An image's name without its tag and digest.
fn repository(image: &str) -> &str {
    let named = image.split('@').next().unwrap_or(image);
    named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(named, |(name, _)| name)
}

impl UpgradeCheck {
    fn add_finding(
        &mut self,
        kind: Kind,
        component: Option<Component>,
        summary: String,
        change: Option<&DesiredChange>,
    ) -> &mut Finding {
        let change = change.map(|desired| desired.name().into());
        let index = self.findings.len();
        self.findings.push(Finding { kind, component, summary, change, is_in_fix: false });
        &mut self.findings[index]
    }

    fn edit(&mut self, component: Component) -> &mut EditFile {
        self.edits.entry(component).or_insert_with(|| EditFile::new(component))
    }

    /// A change that fixes every finding that a change can fix.
    pub fn fix(&self, name: String) -> Option<Change> {
        let edits = self.edits.values().filter(|edit| **edit != EditFile::new(edit.component));
        ChangeFile { name, edits: edits.cloned().collect(), ..ChangeFile::default() }
            .try_into()
            .ok()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_registry_port_is_not_mistaken_for_a_tag() {
        for image in ["r:5000/api", "r:5000/api:v1.33.4", "r:5000/api:v1@sha256:ab"] {
            assert_eq!(super::repository(image), "r:5000/api");
        }
    }
}
