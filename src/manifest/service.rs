//! A component that systemd runs, described as a pod, so that every check of a pod applies to it.

use serde_json::json;

use super::arguments::{self, Step};
use super::{Error, Pod};
use crate::change::{Component, Edit};

/// No real pod can have this namespace.
const NAMESPACE: &str = "(systemd)";

impl Pod {
    /// A pod that sees the host's files at their own paths.
    pub fn of_service<'a>(
        component: Component,
        command: &[String],
        environment: impl IntoIterator<Item = (&'a String, &'a String)>,
    ) -> Result<Pod, Error> {
        let env =
            environment.into_iter().map(|(name, value)| json!({"name": name, "value": value}));
        let container = json!({
            "name": component, "command": command, "env": Vec::from_iter(env),
            "volumeMounts": [{"name": "host", "mountPath": "/"}],
        });
        let volume = json!({"name": "host", "hostPath": {"path": "/"}});
        let pod = json!({
            "kind": "Pod",
            "metadata": {"name": component, "namespace": NAMESPACE},
            "spec": {"containers": [container], "volumes": [volume]},
        });
        Pod::parse(&pod.to_string())
    }

    pub fn is_service(&self) -> bool {
        self.namespace == NAMESPACE
    }
}

/// The arguments with the flags of `edit`.
pub fn edit_arguments(arguments: &[String], edit: &Edit) -> Result<Vec<String>, String> {
    let mut edited = arguments.to_vec();
    for step in arguments::plan(arguments, edit).map_err(|refusal| refusal.reason)? {
        match step {
            Step::Replace(index, word) => edited[index] = word,
            Step::Insert(index, words) => drop(edited.splice(index..index, words)),
            Step::Remove(index) => drop(edited.remove(index)),
        }
    }
    Ok(edited)
}
