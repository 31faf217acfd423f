//! Checks each structured file that a component would newly read, before anything restarts. The
//! apiserver has no mode that only checks them, and it ignores an unknown field in an audit policy.

mod rules;
mod shapes;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::path::Path;

use serde_json::Value;

use crate::change::Component::{self, Apiserver, Scheduler};
use crate::checks::{Check, CheckId, Verdict};
use crate::host::side;
use crate::manifest::{Pod, has_placeholder};
use crate::observe::local::Node;
use crate::observe::proposal::running_version;
use crate::plan::{Intended, Plan};
use crate::yaml::{self, tree};
use shapes::Shape;

/// A kind of file, and the flag that names it.
struct FileKind {
    component: Component,
    flag: &'static str,
    kind: &'static str,
    /// Each apiVersion, with the minor versions of Kubernetes that read it.
    versions: &'static [(&'static str, Range<u64>)],
    fields: &'static Shape,
    rules: fn(&Value) -> Vec<Finding>,
}

/// The keys and list indices that lead to a fault, and what it is.
type Finding = (Vec<String>, String);

const NO_END: u64 = u64::MAX;

const KINDS: [FileKind; 6] = [
    FileKind {
        component: Apiserver,
        flag: "audit-policy-file",
        kind: "Policy",
        versions: &[("audit.k8s.io/v1", 0..NO_END), ("audit.k8s.io/v1beta1", 0..24)],
        fields: &shapes::AUDIT,
        rules: rules::audit,
    },
    FileKind {
        component: Apiserver,
        flag: "authentication-config",
        kind: "AuthenticationConfiguration",
        versions: &[
            ("apiserver.config.k8s.io/v1", 34..NO_END),
            ("apiserver.config.k8s.io/v1beta1", 30..NO_END),
            ("apiserver.config.k8s.io/v1alpha1", 29..NO_END),
        ],
        fields: &shapes::AUTHENTICATION,
        rules: rules::authentication,
    },
    FileKind {
        component: Apiserver,
        flag: "authorization-config",
        kind: "AuthorizationConfiguration",
        versions: &[
            ("apiserver.config.k8s.io/v1", 32..NO_END),
            ("apiserver.config.k8s.io/v1beta1", 30..NO_END),
            ("apiserver.config.k8s.io/v1alpha1", 29..NO_END),
        ],
        fields: &shapes::AUTHORIZATION,
        rules: rules::authorization,
    },
    FileKind {
        component: Apiserver,
        flag: "admission-control-config-file",
        kind: "AdmissionConfiguration",
        versions: &[
            ("apiserver.config.k8s.io/v1", 0..NO_END),
            ("apiserver.k8s.io/v1alpha1", 0..NO_END),
        ],
        fields: &shapes::ADMISSION,
        rules: rules::admission,
    },
    FileKind {
        component: Apiserver,
        flag: "encryption-provider-config",
        kind: "EncryptionConfiguration",
        versions: &[("apiserver.config.k8s.io/v1", 0..NO_END)],
        fields: &shapes::ENCRYPTION,
        rules: rules::encryption,
    },
    FileKind {
        component: Scheduler,
        flag: "config",
        kind: "KubeSchedulerConfiguration",
        versions: &[
            ("kubescheduler.config.k8s.io/v1", 25..NO_END),
            ("kubescheduler.config.k8s.io/v1beta3", 23..29),
            ("kubescheduler.config.k8s.io/v1beta2", 22..28),
            ("kubescheduler.config.k8s.io/v1beta1", 0..23),
        ],
        fields: &shapes::SCHEDULER,
        rules: |_| Vec::new(),
    },
];

pub async fn checks(
    node: &Node,
    plan: &Plan,
    component: Component,
    intended: &Intended,
) -> Vec<Check> {
    let mut checks = Vec::new();
    for kind in KINDS.iter().filter(|kind| kind.component == component) {
        let path_in = |pod: &Pod| {
            let flags = pod.flags(component);
            let named =
                flags.last(kind.flag).filter(|it| !it.is_empty() && !has_placeholder(it))?;
            side::resolve(node.env.fs, &pod.host_path(pod.container(component)?, named)?).ok()
        };
        let on_disk = |path: &Path| side::read_entry(node.env.fs, path).ok()??.content;
        let Some(path) = path_in(&intended.pod) else { continue };
        let old = path_in(&intended.old_pod).and_then(|path| on_disk(&path));
        let new = match plan.side_files.iter().find(|edit| edit.path == path) {
            Some(edit) => edit.after.clone().and_then(|entry| entry.content),
            None => on_disk(&path),
        };
        if let Some(new) = new.filter(|new| Some(new) != old.as_ref()) {
            let minor = running_version(node).await.ok().map(|version| version.minor);
            checks.push(kind.check(&path, old, new, minor));
        }
    }
    checks
}

impl FileKind {
    /// What the old file has too is not this change's fault, and may be a field from a newer
    /// Kubernetes.
    fn check(&self, path: &Path, old: Option<Vec<u8>>, new: Vec<u8>, minor: Option<u64>) -> Check {
        let known = old.map(|old| self.faults(old, minor)).unwrap_or_default();
        let mut faults = self.faults(new, minor);
        faults.retain(|(_, fault)| !known.iter().any(|(_, known)| known == fault));
        let (path, kind) = (path.display(), self.kind);
        if faults.is_empty() {
            return Check::new(CheckId::Files, Verdict::Pass, format!("{path} is a valid {kind}"));
        }
        let lines = faults.into_iter().take(10).map(|(line, fault)| match line {
            Some(line) => format!("line {line}: {fault}"),
            None => fault,
        });
        Check::new(CheckId::Files, Verdict::Fail, format!("{path} would not be a valid {kind}"))
            .evidence(lines)
    }

    fn faults(&self, content: Vec<u8>, minor: Option<u64>) -> Vec<(Option<usize>, String)> {
        let parse = |text: String| {
            Ok::<_, yaml::Error>((
                tree::parse(yaml::split_bom(&text).1)?,
                yaml::read::<Value>(&text)?,
            ))
        };
        let (root, document) = match yaml::decode(content).and_then(parse) {
            Ok(parsed) => parsed,
            Err(error) => return vec![(None, error.to_string())],
        };
        let mut findings = Vec::new();
        let versions =
            self.versions.iter().filter(|(_, read)| minor.is_none_or(|it| read.contains(&it)));
        let versions = Vec::from_iter(versions.map(|(name, _)| *name));
        // The first release that had encryption called its file otherwise.
        if document["kind"] == "EncryptionConfig" && self.kind == "EncryptionConfiguration" {
            return Vec::new();
        } else if document["kind"] != self.kind {
            findings.push((vec!["kind".into()], format!("its kind must be {}", self.kind)));
        } else if !versions.iter().any(|name| document["apiVersion"] == *name) {
            let known = versions.first().map_or("no version of it".into(), |it| it.to_string());
            findings.push((
                vec!["apiVersion".into()],
                format!("this Kubernetes does not read its apiVersion; it reads {known}"),
            ));
        } else {
            self.fields.check(&document, &mut Vec::new(), &mut findings);
            findings.extend((self.rules)(&document));
        }
        findings.into_iter().map(|(keys, fault)| (Some(line_of(&root, &keys)), fault)).collect()
    }
}

fn line_of(root: &tree::Node, keys: &[String]) -> usize {
    let (mut line, mut node) = (root.line, root);
    for key in keys {
        let Some((at, next)) = node.entry(key).or_else(|| node.item(key).map(|it| (it, it))) else {
            break;
        };
        (line, node) = (at.line, next);
    }
    line
}
