//! Profiles: how one kind of master keeps its manifests, restarts, and reaches its cluster.

pub mod agent;
pub mod backup;
pub mod balancer;
pub mod config;
pub mod duration;
pub mod environment;
mod installer;
pub mod validate;
pub mod window;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::OnceLock;

use serde::Deserialize;

use crate::change::Component;
use crate::yaml;

/// In detection order. kubeadm is the last for masters, because a kubespray host also has its paths, and a
/// Platform9 host may.
const BUILT_IN: [&str; 4] = [
    include_str!("../../profiles/platform9.yaml"),
    include_str!("../../profiles/kubespray.yaml"),
    include_str!("../../profiles/kubeadm.yaml"),
    include_str!("../../profiles/etcd.yaml"),
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Yaml(#[from] yaml::Error),
    #[error("{0}")]
    Invalid(String),
}

#[derive(Debug, Clone, Copy, Deserialize)]
pub enum ApiVersion {
    #[serde(rename = "quorate/v1")]
    V1,
}

#[derive(Debug, Clone, Copy, Deserialize)]
enum Kind {
    Profile,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Profile {
    #[serde(rename = "apiVersion")]
    _api_version: ApiVersion,
    #[serde(rename = "kind")]
    _kind: Kind,
    pub name: String,
    /// The profile fits a host that has all of these paths.
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub detect: Vec<PathBuf>,
    /// The host runs etcd and no master, so it needs no `manifests`, `kubelet` or `kubeconfig`.
    #[serde(default)]
    pub etcd_only: bool,
    /// The kubelet's `staticPodPath`: a directory or a single file.
    #[serde(default)]
    pub manifests: PathBuf,
    #[serde(default)]
    pub kubelet: String,
    #[serde(default)]
    pub kubeconfig: PathBuf,
    /// etcd's unit, for when it runs in no pod and has no process that shows the unit.
    #[serde(default = "usual_etcd_unit")]
    pub etcd_unit: String,
    /// The services that no edit would last on, each with the reason.
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub unmanaged: BTreeMap<Component, String>,
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub etcd: EtcdAccess,
    /// Shell files of `NAME=value` lines; later files win.
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub environment: Vec<PathBuf>,
    /// The environment variable with the cluster's shared endpoint, if the kubeconfig has a
    /// different address.
    pub endpoint_variable: Option<String>,
    /// Commands for `doctor` to print. quorate does not run them.
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub renew_certificates: Vec<String>,
    pub renewal_advice: Option<String>,
    /// A command that renews this master's certificates in place and restarts nothing. A job runs
    /// it.
    pub renew_command: Option<Vec<String>>,
    /// The directories that side files may go under.
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub side_files: Vec<PathBuf>,
    pub template: Option<Template>,
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub agents: HostAgents,
    /// If this is not set, the kubelet restarts a pod when its manifest changes.
    pub restart: Option<Restart>,
    pub gap: Option<ManifestGap>,
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub installer: installer::Installer,
}

fn usual_etcd_unit() -> String {
    "etcd.service".into()
}

/// The kubelet backs off for 10 s if a pod appears while the old one of that name is terminating.
/// These components restart sooner if their manifest is removed until the old pod has stopped.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ManifestGap {
    pub components: BTreeSet<Component>,
    /// How long to let the kubelet clean up after the process has exited.
    #[serde(deserialize_with = "duration::required")]
    pub pause: std::time::Duration,
    /// Whether to release a stopped leader's lease, so that standbys need not wait for it to
    /// expire.
    #[serde(default)]
    pub release_lease: bool,
}

/// How to reach etcd. Omitted values come from the apiserver's `--etcd-*` flags.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EtcdAccess {
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub endpoints: Vec<String>,
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

/// The file to edit, where the host renders its manifest from one.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Template {
    pub path: Option<PathBuf>,
    /// The template for each `ID` in `/etc/os-release`. It is used when there is no `path`.
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub by_os: BTreeMap<String, PathBuf>,
    /// Placeholders that the host fills in within the template itself.
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub rewrites: Vec<String>,
    /// Arguments that rendering always adds.
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub appends: BTreeMap<Component, Vec<String>>,
    /// Environment variables whose flags are appended after the template's, and so override them.
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub flag_variables: BTreeMap<Component, String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostAgents {
    /// Stopped in this order and restored in reverse. A unit that the host lacks is skipped.
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub units: Vec<String>,
    /// Must exit 0 before any unit is started again.
    pub check: Option<Vec<String>>,
    pub status: Option<HostAgentStatus>,
}

/// A JSON file in which a host agent reports on the node.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct HostAgentStatus {
    pub file: PathBuf,
    /// The unit that writes the file. While it is down, the file is stale.
    pub writer: String,
    /// The field with the time of the last check, in seconds since the epoch.
    pub timestamp: String,
    pub ready: BTreeMap<String, String>,
    /// Field values that mean the writer is busy and must not be stopped.
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub busy: BTreeMap<String, Vec<String>>,
    /// Fields that must equal an environment variable, or a restarted agent rebuilds the node.
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub matches_environment: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Restart {
    pub command: Vec<String>,
    pub precheck: Option<Precheck>,
    /// The components that the command stops, whichever component was edited.
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub disrupts: BTreeSet<Component>,
    /// Whether the command stops the node's pods. If so, they are evicted first.
    #[serde(default)]
    pub drains: bool,
    /// With this annotation set to `true`, the command leaves a cordon in place.
    pub cordon_annotation: Option<String>,
    /// Components that the command waits for. If one keeps crashing, the command is stopped early.
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub waits_for: BTreeSet<Component>,
    /// The command fails with swap on, unless this environment variable is `true`.
    pub refuses_swap_unless: Option<String>,
    /// The prefixes of output lines that are safe to show. Other lines may contain private keys.
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub quote: Vec<String>,
    /// Shown in every plan.
    #[serde(default, deserialize_with = "yaml::or_default")]
    pub notes: Vec<String>,
}

/// A harmless command that is run as the restart would be, before anything is touched.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Precheck {
    pub command: Vec<String>,
    /// What to do if it fails.
    #[serde(default)]
    pub advice: String,
}

impl Profile {
    /// Host agents stay stopped across a reboot. Where they are what starts the control plane, a
    /// run that may restart nothing leaves them running.
    pub fn agents_to_stop(&self, disrupts: &BTreeSet<Component>) -> &[String] {
        if self.restart.is_some() && disrupts.is_empty() { &[] } else { &self.agents.units }
    }

    pub fn parse(text: &str) -> Result<Self, Error> {
        let profile: Self = yaml::read_input(text)?;
        profile.validate()?;
        Ok(profile)
    }

    /// Parsed once, since an idle agent reads its settings every few seconds.
    pub fn built_in() -> Result<Vec<Self>, Error> {
        static PARSED: OnceLock<Vec<Profile>> = OnceLock::new();
        if let Some(profiles) = PARSED.get() {
            return Ok(profiles.clone());
        }
        let profiles = BUILT_IN.into_iter().map(Self::parse).collect::<Result<_, _>>()?;
        Ok(PARSED.get_or_init(|| profiles).clone())
    }

    /// The template paths for every OS.
    pub fn templates(&self) -> impl Iterator<Item = &PathBuf> {
        self.template
            .iter()
            .flat_map(|template| template.path.iter().chain(template.by_os.values()))
    }

    pub fn rewrites(&self) -> &[String] {
        self.template.as_ref().map_or(&[], |template| &template.rewrites)
    }

    fn validate(&self) -> Result<(), Error> {
        let invalid = |reason: String| Err(Error::Invalid(reason));
        let restart = self.restart.as_ref();
        for (key, command) in [
            ("restart.command", restart.map(|restart| &restart.command)),
            (
                "restart.precheck.command",
                restart.and_then(|restart| Some(&restart.precheck.as_ref()?.command)),
            ),
            ("agents.check", self.agents.check.as_ref()),
            ("renewCommand", self.renew_command.as_ref()),
        ] {
            validate::require_command(key, command).or_else(invalid)?;
        }
        let of_master = [
            ("manifests", self.manifests.as_os_str()),
            ("kubelet", self.kubelet.as_ref()),
            ("kubeconfig", self.kubeconfig.as_os_str()),
        ];
        match of_master.iter().find(|(_, value)| value.is_empty() != self.etcd_only) {
            Some((key, _)) if self.etcd_only => {
                return invalid(format!("with etcdOnly, leave out `{key}`"));
            }
            Some((key, _)) => return invalid(format!("the key `{key}` is missing")),
            None => {}
        }
        let status = self.agents.status.as_ref().map(|status| &status.file);
        for (key, paths) in [
            ("detect", self.detect.iter().collect()),
            ("manifests", Vec::from_iter((!self.etcd_only).then_some(&self.manifests))),
            ("kubeconfig", Vec::from_iter((!self.etcd_only).then_some(&self.kubeconfig))),
            ("environment", self.environment.iter().collect()),
            ("sideFiles", self.side_files.iter().collect()),
            ("template", self.templates().collect()),
            ("agents.status.file", Vec::from_iter(status)),
            ("installer.patches", Vec::from_iter(&self.installer.patches)),
            ("installer.kubeletDropIns", Vec::from_iter(&self.installer.kubelet_drop_ins)),
        ] {
            validate::require_full_paths(key, paths).or_else(invalid)?;
        }
        self.etcd.validate().or_else(invalid)?;
        let kubelet = (!self.etcd_only).then_some(&self.kubelet);
        for unit in self.agents.units.iter().chain(kubelet).chain([&self.etcd_unit]) {
            if !unit.contains('.') || unit.contains('/') {
                return invalid(format!("`{unit}` is not a full unit name like kubelet.service"));
            }
        }
        if let Some(template) = &self.template {
            if self.restart.is_none() {
                return invalid("a template needs a restart.command that renders it".into());
            }
            if template.path.is_none() && template.by_os.is_empty() {
                return invalid("template needs a path or byOs".into());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
pub fn built_in(name: &str) -> Profile {
    Profile::built_in().unwrap().into_iter().find(|profile| profile.name == name).unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(extra: &str) -> String {
        Profile::parse(&format!("{}{extra}\n", BUILT_IN[2])).unwrap_err().to_string()
    }

    #[test]
    fn platform9_is_tried_first_and_stops_the_host_agent_before_nodeletd() {
        let profiles = Profile::built_in().unwrap();
        assert_eq!(profiles[0].name, "platform9");
        assert_eq!(profiles[0].agents.units, ["pf9-hostagent.service", "pf9-nodeletd.service"]);
    }

    #[test]
    fn a_command_is_never_looked_up_in_the_path() {
        assert!(refusal("restart: {command: [nodeletd]}").contains("absolute path"));
        assert!(refusal("agents: {check: []}").contains("absolute path"));
    }

    #[test]
    fn a_template_that_nothing_renders_is_refused() {
        assert!(refusal("template: {path: /t.yaml}").contains("restart.command"));
    }

    #[test]
    fn a_mistyped_key_gets_a_suggestion() {
        assert!(refusal("agent: {}").contains("agents"));
    }
}
