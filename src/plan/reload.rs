//! The files that the apiserver reads again by itself, and the edits of them that need no restart.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::encryption::RELOAD_FLAG;
use super::{Facts, SideEdit};
use crate::change::Component::Apiserver;
use crate::change::{Flags, go_bool};

/// The first minor version with metrics that show a reload.
pub const FIRST_MINOR: u64 = 30;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ReloadKind {
    Authentication,
    Authorization,
    Encryption,
}

/// It is a stored format (`docs/developers/formats.md`).
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Reload {
    pub kind: ReloadKind,
    /// On the host.
    pub path: PathBuf,
}

impl ReloadKind {
    pub const ALL: [Self; 3] = [Self::Authentication, Self::Authorization, Self::Encryption];

    pub fn flag(self) -> &'static str {
        match self {
            Self::Authentication => "authentication-config",
            Self::Authorization => "authorization-config",
            Self::Encryption => super::encryption::FLAG,
        }
    }
}

/// What an edit of one of the apiserver's files takes.
pub(super) enum Need {
    Nothing,
    Reload(Reload),
    /// With the reason, if the file is of a kind that can be reloaded.
    Restart(Option<String>),
}

impl Facts {
    /// Each of the apiserver's files that is of a kind that can be reloaded.
    pub fn reloadable_files(&self) -> impl Iterator<Item = Reload> {
        ReloadKind::ALL.into_iter().filter_map(|kind| {
            let path = self.disk.resolve(&self.file_named_by(Apiserver, kind.flag()).ok()?).ok()?;
            Some(Reload { kind, path })
        })
    }

    /// Why the running apiserver would not notice a new version of the file.
    pub fn reload_obstacle(&self, Reload { kind, path }: &Reload) -> Option<String> {
        let (Some(process), Ok(pod)) = (self.processes(Apiserver).next(), self.pod(Apiserver))
        else {
            return Some("it is not running".into());
        };
        let (running, flags) = (Flags::parse(&process.args), self.flags(pod, Apiserver));
        let named = flags.last(kind.flag()).unwrap_or_default();
        let mount = pod.container(Apiserver).and_then(|it| it.mount_containing(named));
        let is_link =
            self.file_named_by(Apiserver, kind.flag()).is_ok_and(|it| self.disk.is_link(&it));
        Some(if !self.version.as_ref().is_ok_and(|version| version.minor >= FIRST_MINOR) {
            format!("a reload can be proven only from Kubernetes 1.{FIRST_MINOR}")
        } else if running.last(kind.flag()) != Some(named) {
            format!("it does not run with this --{}", kind.flag())
        } else if *kind == ReloadKind::Encryption
            && running.last(RELOAD_FLAG).and_then(go_bool) != Some(true)
        {
            format!("--{RELOAD_FLAG} is off")
        } else if is_link || mount.is_none_or(|(_, rest)| rest.as_os_str().is_empty()) {
            format!(
                "{} is linked or mounted by itself; mount its directory to have it reloaded",
                path.display()
            )
        } else {
            return None;
        })
    }
}

/// `facts` and `after` are the master without and with the edit.
pub(super) fn need(facts: &Facts, after: &Facts, edit: &SideEdit) -> Need {
    let mut files = facts.reloadable_files().filter(|file| file.path == edit.path);
    let Some(file) = files.next().filter(|_| edit.before.is_some() && edit.after.is_some()) else {
        return Need::Restart(None);
    };
    let [old, new] = [facts, after].map(|facts| facts.document_at(&file.path));
    let is_loaded = facts.has_loaded(&file.path);
    let obstacle = facts.reload_obstacle(&file).or_else(|| {
        Some(String::from(match file.kind {
            _ if !is_loaded => "it has not loaded the file as it is now",
            ReloadKind::Authentication if old["anonymous"] != new["anonymous"] => {
                "a reload cannot change `anonymous`"
            }
            ReloadKind::Authorization if built_in(&old) != built_in(&new) => {
                "a reload cannot add or remove Node or RBAC"
            }
            ReloadKind::Authorization if old != new && meaning(&old) == meaning(&new) => {
                "it would skip a file that means the same, so no reload could be proven"
            }
            _ => return None,
        }))
    });
    match obstacle {
        Some(reason) => Need::Restart(Some(reason)),
        // The apiserver skips such an edit, so no metric would show it.
        None if file.kind == ReloadKind::Authorization && old == new => Need::Nothing,
        None => Need::Reload(file),
    }
}

fn built_in(authorization: &Value) -> BTreeSet<&str> {
    let authorizers = authorization["authorizers"].as_array().into_iter().flatten();
    authorizers.filter_map(|it| it["type"].as_str()).filter(|kind| *kind != "Webhook").collect()
}

/// The authorizers as the apiserver compares them, with their defaults filled in.
fn meaning(authorization: &Value) -> Value {
    let mut authorizers = authorization["authorizers"].clone();
    let entries = authorizers.as_array_mut().into_iter().flatten();
    for webhook in entries.filter_map(|it| it.get_mut("webhook")?.as_object_mut()) {
        for (key, default) in [("authorizedTTL", 300), ("unauthorizedTTL", 30), ("timeout", 0)] {
            let given =
                webhook.get(key).and_then(|it| humantime::parse_duration(it.as_str()?).ok());
            let time =
                given.filter(|it| !it.is_zero()).map_or(default.into(), |it| it.as_secs_f64());
            webhook.insert(key.into(), time.into());
        }
        webhook.retain(|key, value| !(key.starts_with("cache") && *value == true));
    }
    authorizers
}

impl Facts {
    /// Whether the apiserver has started since the file was written, or has reloaded it.
    fn has_loaded(&self, path: &Path) -> bool {
        !self.is_newer_than_process(path, Apiserver) || self.reloaded.contains(path)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_default_that_is_written_out_means_the_same() {
        let file = |version, webhook| {
            meaning(&json!({"apiVersion": version, "authorizers": [{"webhook": webhook}]}))
        };
        let plain = file("v1beta1", json!({"timeout": "3s"}));
        let full =
            json!({"timeout": "3000ms", "authorizedTTL": "5m", "cacheAuthorizedRequests": true});
        assert_eq!(file("v1", full), plain);
        assert_ne!(file("v1", json!({"timeout": "3s", "authorizedTTL": "1m"})), plain);
    }
}
