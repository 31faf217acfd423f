//! The host's configuration: one fragment for each file, merged in order, then applied to a
//! profile.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use super::agent::AgentSettings;
use super::backup::BackupSettings;
use super::balancer::Balancer;
use super::{ApiVersion, Error, EtcdAccess, Profile, duration, validate};
use crate::text::ParseCache;
use crate::{spelling, yaml};

/// The key file of a host that runs only etcd, in the configuration directory.
pub const SEALING_KEY: &str = "sealing.key";

#[derive(Debug, Clone, Copy, Deserialize)]
enum Kind {
    Config,
}

/// The checks of `health` that can be made gates.
pub const CHECKS: [&str; 27] = [
    "node",
    "workers",
    "masters",
    "clock",
    "pods",
    "etcd",
    "etcd-lag",
    "etcd-size",
    "etcd-quorum",
    "etcd-leader",
    "etcd-alarms",
    "etcd-data",
    "etcd-restore",
    "etcd-backup",
    "sealing-key",
    "kube-apiserver",
    "endpoint",
    "kube-controller-manager",
    "kube-scheduler",
    "controller-manager-leader",
    "scheduler-leader",
    "configuration",
    "manifest",
    "shadow",
    "cpu",
    "certificates",
    "disk",
];

/// The mildest verdict of a check that blocks a change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GateThreshold {
    Warn,
    Unknown,
    Fail,
    Never,
}

/// One file. Everything is optional.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Fragment {
    #[serde(rename = "apiVersion")]
    _api_version: Option<ApiVersion>,
    #[serde(rename = "kind")]
    _kind: Option<Kind>,
    pub profile: Option<String>,
    node: Option<String>,
    state_dir: Option<PathBuf>,
    key_file: Option<PathBuf>,
    manifests: Option<PathBuf>,
    template: Option<PathBuf>,
    kubeconfig: Option<PathBuf>,
    #[serde(deserialize_with = "yaml::or_default")]
    side_files: Vec<PathBuf>,
    #[serde(deserialize_with = "yaml::or_default")]
    etcd: EtcdAccess,
    #[serde(deserialize_with = "yaml::or_default")]
    gates: BTreeMap<String, GateThreshold>,
    #[serde(deserialize_with = "yaml::or_default")]
    timeouts: TimeoutsFragment,
    snapshots: Option<usize>,
    #[serde(deserialize_with = "yaml::or_default")]
    agent: AgentSettings,
    #[serde(deserialize_with = "yaml::or_default")]
    balancer: Balancer,
    #[serde(deserialize_with = "yaml::or_default")]
    backup: BackupSettings,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TimeoutsFragment {
    #[serde(deserialize_with = "duration::optional")]
    settle: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    verify: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    kubelet: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    restart: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    agents: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    cluster: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    health: Option<Duration>,
    #[serde(deserialize_with = "duration::optional")]
    drain: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Timeouts {
    /// How long a new process must stay healthy.
    pub settle: Duration,
    /// For the components to come up.
    pub verify: Duration,
    /// For the kubelet to act on a manifest, before it is restarted once.
    pub kubelet: Duration,
    /// For the restart command. nodelet's own waits add up to 32 minutes.
    pub restart: Duration,
    /// For a host agent to stop, start or converge.
    pub agents: Duration,
    /// For etcd to answer, for a peer's unknown health to become known, or for a balancer.
    pub cluster: Duration,
    /// For one evaluation of the health gates.
    pub health: Duration,
    /// For a node's pods to be evicted and to end.
    pub drain: Duration,
}

/// The resolved settings of this host. They do not depend on the cluster.
#[derive(Debug, Clone)]
pub struct Settings {
    pub node: String,
    /// Whether `node` was set in a file, rather than taken from the host name.
    pub is_node_given: bool,
    pub profile: Profile,
    pub config_dir: PathBuf,
    pub state_dir: PathBuf,
    pub key_file: Option<PathBuf>,
    pub gates: BTreeMap<String, GateThreshold>,
    pub timeouts: Timeouts,
    /// How many etcd snapshots to keep. 0 disables snapshots.
    pub snapshots: usize,
    pub agent: AgentSettings,
    pub balancer: Balancer,
    pub backup: BackupSettings,
}

impl Settings {
    pub fn backup_directory(&self) -> PathBuf {
        self.backup.directory(&self.state_dir)
    }
}

impl EtcdAccess {
    pub(super) fn validate(&self) -> Result<(), String> {
        validate::require_urls("etcd.endpoints", &self.endpoints)?;
        validate::require_full_paths(
            "etcd",
            [&self.ca, &self.cert, &self.key].into_iter().flatten(),
        )
    }

    pub fn merge_over(self, base: Self) -> Self {
        Self {
            endpoints: if self.endpoints.is_empty() { base.endpoints } else { self.endpoints },
            ca: self.ca.or(base.ca),
            cert: self.cert.or(base.cert),
            key: self.key.or(base.key),
        }
    }
}

impl Fragment {
    /// An agent reads its settings every few seconds, so recent results are cached.
    pub fn parse(text: &str) -> Result<Self, Error> {
        thread_local!(static RECENT: ParseCache<Fragment> = const { ParseCache::new() });
        RECENT.with(|recent| recent.get_or_parse(text, Self::parse_uncached))
    }

    fn parse_uncached(text: &str) -> Result<Self, Error> {
        let fragment: Self = match yaml::read_input(text) {
            Err(yaml::Error::Empty) => Self::default(),
            read => read?,
        };
        if fragment.node.as_ref().is_some_and(|node| node.is_empty() || node.contains(['/', ' '])) {
            return Err(Error::Invalid("node must be a name with no space or slash".into()));
        }
        for (key, path) in [
            ("stateDir", &fragment.state_dir),
            ("keyFile", &fragment.key_file),
            ("manifests", &fragment.manifests),
            ("template", &fragment.template),
            ("kubeconfig", &fragment.kubeconfig),
        ] {
            validate::require_full_paths(key, path).map_err(Error::Invalid)?;
        }
        validate::require_full_paths("sideFiles", &fragment.side_files).map_err(Error::Invalid)?;
        fragment.etcd.validate().map_err(Error::Invalid)?;
        if let Some(name) = fragment.gates.keys().find(|name| !CHECKS.contains(&name.as_str())) {
            return Err(Error::Invalid(spelling::unknown("gate", name, &CHECKS)));
        }
        fragment.agent.validate()?;
        fragment.balancer.validate().map_err(Error::Invalid)?;
        fragment.backup.validate().map_err(Error::Invalid)?;
        Ok(fragment)
    }

    /// This fragment, with `base` filling in what it leaves out.
    pub fn merge_over(self, base: Self) -> Self {
        let (ours, theirs) = (self.timeouts, base.timeouts);
        Self {
            profile: self.profile.or(base.profile),
            node: self.node.or(base.node),
            state_dir: self.state_dir.or(base.state_dir),
            key_file: self.key_file.or(base.key_file),
            manifests: self.manifests.or(base.manifests),
            template: self.template.or(base.template),
            kubeconfig: self.kubeconfig.or(base.kubeconfig),
            side_files: [base.side_files, self.side_files].concat(),
            etcd: self.etcd.merge_over(base.etcd),
            snapshots: self.snapshots.or(base.snapshots),
            agent: self.agent.merge_over(base.agent),
            balancer: self.balancer.merge_over(base.balancer),
            backup: self.backup.merge_over(base.backup),
            gates: base.gates.into_iter().chain(self.gates).collect(),
            timeouts: TimeoutsFragment {
                settle: ours.settle.or(theirs.settle),
                verify: ours.verify.or(theirs.verify),
                kubelet: ours.kubelet.or(theirs.kubelet),
                restart: ours.restart.or(theirs.restart),
                agents: ours.agents.or(theirs.agents),
                cluster: ours.cluster.or(theirs.cluster),
                health: ours.health.or(theirs.health),
                drain: ours.drain.or(theirs.drain),
            },
            ..Self::default()
        }
    }

    /// `etcd-data` is a gate by default: a restart causes an election, and a member with
    /// inconsistent data could become the leader.
    pub fn gates(&self) -> BTreeMap<String, GateThreshold> {
        [("etcd-data".into(), GateThreshold::Fail)].into_iter().chain(self.gates.clone()).collect()
    }

    pub fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(|| "/var/lib/quorate".into())
    }

    pub fn timeouts(&self) -> Result<Timeouts, Error> {
        let or = |given: Option<Duration>, seconds| given.unwrap_or(Duration::from_secs(seconds));
        let timeouts = Timeouts {
            settle: or(self.timeouts.settle, 5),
            verify: or(self.timeouts.verify, 6 * 60),
            kubelet: or(self.timeouts.kubelet, 90),
            restart: or(self.timeouts.restart, 40 * 60),
            agents: or(self.timeouts.agents, 10 * 60),
            cluster: or(self.timeouts.cluster, 2 * 60),
            health: or(self.timeouts.health, 10),
            drain: or(self.timeouts.drain, 10 * 60),
        };
        if timeouts.verify <= timeouts.settle {
            return Err(Error::Invalid(
                "timeouts.verify must be longer than timeouts.settle, or no change can pass".into(),
            ));
        }
        Ok(timeouts)
    }

    pub fn into_settings(
        self,
        mut profile: Profile,
        hostname: &str,
        config_dir: &Path,
    ) -> Result<Settings, Error> {
        let (timeouts, gates, state_dir) = (self.timeouts()?, self.gates(), self.state_dir());
        profile.manifests = self.manifests.unwrap_or(profile.manifests);
        profile.kubeconfig = self.kubeconfig.unwrap_or(profile.kubeconfig);
        profile.side_files.extend(self.side_files);
        profile.etcd = self.etcd.merge_over(profile.etcd);
        if let Some(path) = self.template {
            profile.template.get_or_insert_default().path = Some(path);
        }
        profile.validate()?;
        Ok(Settings {
            is_node_given: self.node.is_some(),
            node: self.node.unwrap_or_else(|| hostname.to_lowercase()),
            key_file: self.key_file.or(profile.etcd_only.then(|| config_dir.join(SEALING_KEY))),
            profile,
            config_dir: config_dir.into(),
            state_dir,
            gates,
            timeouts,
            snapshots: self.snapshots.unwrap_or(3),
            agent: self.agent,
            balancer: self.balancer,
            backup: self.backup,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::built_in;

    #[test]
    fn a_later_fragment_wins_key_by_key() {
        let first = Fragment::parse("node: a\ntimeouts: {settle: 9s, verify: 1m}").unwrap();
        let second = Fragment::parse("timeouts: {verify: 2m}\netcd: {ca: /ca}").unwrap();
        let settings = second
            .merge_over(first)
            .into_settings(built_in("platform9"), "host", Path::new("/c"))
            .unwrap();
        assert_eq!(settings.node, "a");
        assert_eq!(settings.timeouts.settle, Duration::from_secs(9));
        assert_eq!(settings.timeouts.verify, Duration::from_secs(120));
        assert_eq!(settings.profile.etcd.ca, Some("/ca".into()));
        assert_eq!(settings.profile.etcd.endpoints, ["https://127.0.0.1:4001"]);
    }

    #[test]
    fn a_file_of_comments_changes_nothing() {
        let fragment = Fragment::parse("# nothing\n\n").unwrap();
        let settings = fragment.into_settings(built_in("kubeadm"), "M1", Path::new("/c")).unwrap();
        assert_eq!(settings.node, "m1");
        assert_eq!(settings.timeouts.settle, Duration::from_secs(5));
    }

    #[test]
    fn the_packaged_file_sets_nothing_and_shows_the_true_defaults() {
        let packaged = include_str!("../../packaging/config.yaml");
        let uncommented = crate::pattern(r"(?m)^#(\w|  )").replace_all(packaged, "$1");
        let [shipped, shown] = [packaged, &uncommented].map(|text| {
            let fragment = Fragment::parse(text).unwrap();
            fragment.into_settings(built_in("kubeadm"), "host", Path::new("/c")).unwrap()
        });
        assert_eq!((&*shipped.node, &*shown.node), ("host", "m1"));
        let defaults = |s: Settings| {
            let agent = (s.agent.metrics_address(), s.agent.rescan(), s.agent.quiet());
            (s.state_dir, s.gates, s.timeouts, s.snapshots, agent)
        };
        assert_eq!(defaults(shipped), defaults(shown));
    }

    #[test]
    fn time_outs_that_no_change_could_meet_are_refused() {
        let fragment = Fragment::parse("timeouts: {settle: 10m}").unwrap();
        assert!(fragment.timeouts().unwrap_err().to_string().contains("longer than"));
    }

    #[test]
    fn a_section_with_all_its_keys_commented_out_is_ignored() {
        for text in [
            "timeouts:\n#  settle: 9s\nagent:\ngates:\nsideFiles:\netcd:\n",
            "etcd:\n  endpoints:\n",
            "---\n",
        ] {
            let fragment = Fragment::parse(text).unwrap();
            assert_eq!(format!("{fragment:?}"), format!("{:?}", Fragment::default()));
        }
    }

    #[test]
    fn shell_syntax_and_other_invalid_values_are_refused_with_the_correct_form() {
        for (text, expected) in [
            (
                "stateDir: ~/q",
                "stateDir: `~/q` is not a full path; start it with `/`, such as /root/q",
            ),
            ("balancer: {takeOut: [/bin/true]}", "must be set together"),
            ("balancer: {endpoint: 'api.example:6443'}", "https://HOST:PORT"),
            ("keyFile: key", "not a full path"),
            ("etcd: {ca: $HOME/ca}", "not a full path"),
            ("agent: {metricsFile: m.prom}", "agent.metricsFile"),
            ("etcd: {endpoints: ['https://a:1,https://b:1']}", r#"["https://a:1", "https://b:1"]"#),
            ("agent: {notify: [/bin/mail root]}", r#"["/bin/mail", "root"]"#),
            (
                "node: a\ntimeouts:\n  verify: 10M",
                "line 3, column 11: `10M` is not a valid duration",
            ),
            ("agent: {quiet: 5M}", "write 5m for minutes"),
            ("timeouts: {settle: 5}", "such as 90s"),
            ("snapshots: '3'", "a whole number of 0 or more, unquoted"),
        ] {
            let message = Fragment::parse(text).unwrap_err().to_string();
            assert!(message.contains(expected), "{text}: {message}");
        }
    }
}
