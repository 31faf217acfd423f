//! A component that keeps exiting, and the flag that is to blame.
//!
//! An unknown flag may be a typo for a real one, and without a flag such as `--authorization-mode`
//! a component runs unprotected. So a fix either corrects the name or makes this master match the
//! working ones. If neither is possible, no fix is suggested.

use super::{Diagnosis, DiagnosisInput, THIS_MASTER, set_flag};
use crate::change::flags::{FEATURE_GATES, Occurrence, entry_name};
use crate::change::{Component, Flags, Setting};
use crate::checks::health::mirror_of;
use crate::spelling::is_typo;

/// How the components say that a flag or gate does not exist.
const UNKNOWN_NAME_ERRORS: [&str; 3] = ["unknown flag", "not defined", "unrecognized feature gate"];

/// Flags that guard access or data. A component that is not running cannot list its own flags.
const SAFETY_CRITICAL_FLAGS: [&str; 33] = [
    "admission-control-config-file",
    "anonymous-auth",
    "api-audiences",
    "audit-log-path",
    "audit-policy-file",
    "authentication-config",
    "authentication-kubeconfig",
    "authorization-config",
    "authorization-kubeconfig",
    "authorization-mode",
    "bind-address",
    "client-ca-file",
    "client-cert-auth",
    "data-dir",
    "disable-admission-plugins",
    "enable-admission-plugins",
    "encryption-provider-config",
    "etcd-prefix",
    "feature-gates",
    "kubelet-certificate-authority",
    "leader-elect",
    "oidc-client-id",
    "oidc-groups-prefix",
    "oidc-issuer-url",
    "oidc-required-claim",
    "oidc-username-prefix",
    "peer-client-cert-auth",
    "profiling",
    "requestheader-allowed-names",
    "service-account-issuer",
    "service-account-key-file",
    "tls-cipher-suites",
    "tls-min-version",
];

impl DiagnosisInput<'_> {
    pub(super) fn crashes(&self) -> impl Iterator<Item = Diagnosis> {
        self.observed.host.exit_reasons.iter().map(|(&component, last_error)| {
            let summary = format!("{component} is not running; it last said:");
            let fault = Diagnosis::new("crash-loop", summary, [last_error.clone()]);
            if self.typos(component).is_some() {
                return fault.advise("Correct the mistyped flags first.");
            }
            let copies = self
                .flags(component)
                .map(|own| FlagComparison { own, peers: self.peers(component) });
            match copies.and_then(|copies| copies.suggest_fix(last_error)) {
                Some(edit) => fault.with_command(
                    THIS_MASTER,
                    format!("quorate apply --component {component} {edit}"),
                ),
                None if is_unknown_name_error(last_error) => fault.advise(
                    "If that name is a typo, remove it and set the right one in one \
                     `quorate apply`. Removing it alone could turn a protection off.",
                ),
                None => fault.advise(
                    "Correct it with `quorate apply`. \
                     If a change caused it, see `quorate history` and `quorate revert`.",
                ),
            }
        })
    }

    fn peers(&self, component: Component) -> Vec<Flags> {
        let mirrors = self.observed.pods.as_ref().map_or(&[][..], |pods| &pods.mirrors);
        let others = self.observed.masters[1..].iter();
        others
            .filter_map(|master| mirror_of(mirrors, component, master))
            .filter(|(view, container)| view.mirror.ready_containers.contains(&container.name))
            .map(|(view, _)| view.mirror.pod.flags(component))
            .collect()
    }
}

fn is_unknown_name_error(last_error: &str) -> bool {
    UNKNOWN_NAME_ERRORS.iter().any(|phrase| last_error.contains(phrase))
}

/// A component's flags here, and on the other masters whose copy works.
struct FlagComparison {
    own: Flags,
    peers: Vec<Flags>,
}

impl FlagComparison {
    fn suggest_fix(&self, last_error: &str) -> Option<String> {
        let tokens: Vec<_> =
            last_error.split(|c: char| c.is_whitespace() || "\"'\\:,=()[]".contains(c)).collect();
        let named: Vec<_> = gates(&self.own).filter(|gate| tokens.contains(gate)).collect();
        if let (true, [gate]) = (is_unknown_name_error(last_error), &named[..]) {
            return self.fix_unknown_gate(gate);
        }
        let blamed = self.own.all().iter().filter(|flag| {
            let by_value = flag.value.len() > 5
                && is_not_path_or_address(&flag.value)
                && tokens.contains(&&*flag.value);
            by_value
                || tokens
                    .iter()
                    .any(|word| word.starts_with('-') && word.trim_start_matches('-') == flag.name)
        });
        let [flag] = blamed.collect::<Vec<_>>()[..] else { return None };
        if is_unknown_name_error(last_error) {
            return self.fix_unknown_flag(flag);
        }
        match &self.values_on_peers(&flag.name)?[..] {
            [] => Some(format!("--remove-flag {}", flag.name)),
            [value] if *value != flag.value && is_not_path_or_address(value) => {
                set_flag(&flag.name, value)
            }
            _ => None,
        }
    }

    fn fix_unknown_gate(&self, gate: &str) -> Option<String> {
        let read = |flags: &Flags, gate: &str| flags.read(&Setting::Gate(gate.into())).pop();
        let peer = self.peers.first()?;
        let lacking = gates(peer).filter(|other| read(&self.own, other).is_none());
        let restored = lacking.filter_map(|other| match is_typo(gate, other) {
            true => Some(format!(",{other}={}", read(&self.own, gate)?)),
            false if self.peers.iter().all(|flags| read(flags, other) == read(peer, other)) => {
                Some(format!(",{other}={}", read(peer, other)?))
            }
            false => None,
        });
        Some(format!("--feature-gate {gate}=null{}", restored.collect::<String>()))
    }

    /// The component names only the first flag that it does not know, so other typos are fixed too.
    fn fix_unknown_flag(&self, blamed: &Occurrence) -> Option<String> {
        let theirs = || self.peers.iter().flat_map(Flags::names);
        let mut lacking: indexmap::IndexSet<_> =
            theirs().filter(|name| self.own.last(name).is_none()).collect();
        let mut edits = Vec::new();
        for flag in self.own.all() {
            let is_meant = |name: &&str| is_typo(&flag.name, name);
            let meant = match flag == blamed {
                true => theirs().chain(SAFETY_CRITICAL_FLAGS).find(is_meant),
                false if theirs().any(|name| name == flag.name) => continue,
                false => lacking.iter().copied().find(is_meant),
            };
            if flag == blamed || meant.is_some() {
                edits.push(format!("--remove-flag {}", flag.name));
            }
            match meant.map(|name| (name, self.own.last(name))) {
                Some((name, None)) => {
                    lacking.shift_remove(name);
                    edits.push(set_flag(name, &flag.value)?);
                }
                Some((_, Some(value))) if value != flag.value => return None,
                None if flag == blamed && self.peers.is_empty() => return None,
                _ => {}
            }
        }
        let is_explained =
            theirs().chain(SAFETY_CRITICAL_FLAGS).any(|name| is_typo(&blamed.name, name));
        for name in lacking.into_iter().filter(|_| !is_explained) {
            let [value] = &self.values_on_peers(name)?[..] else { return None };
            edits.push(
                set_flag(name, value)
                    .filter(|_| is_not_path_or_address(value) || self.peers.len() > 1)?,
            );
        }
        Some(edits.join(" "))
    }

    /// A flag's values, if there are peers and they agree.
    fn values_on_peers(&self, flag: &str) -> Option<Vec<String>> {
        let mut values: Vec<_> =
            self.peers.iter().map(|flags| flags.read(&Setting::Flag(flag.into()))).collect();
        values.dedup();
        values.pop().filter(|_| values.is_empty() && flag != "name")
    }
}

fn gates(flags: &Flags) -> impl Iterator<Item = &str> {
    let entries = flags.named(FEATURE_GATES).flat_map(Occurrence::entries);
    entries
        .map(|entry| entry_name(&Setting::Gate(String::new()), entry))
        .filter(|gate| !gate.is_empty())
}

/// Whether a value is neither a path nor an address. Those may differ by master, and in an error
/// they point to a missing file or peer, not to a wrong flag.
fn is_not_path_or_address(value: &str) -> bool {
    !value.contains(['/', '.', ':'])
}
