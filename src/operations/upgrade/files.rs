//! Checking what `--version` does not make a new binary validate: the versions of its
//! configuration files, and `--runtime-config`. The binary is started with no network. Each file is
//! replaced by a stub that has only the real one's `apiVersion` and `kind`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair};
use serde_json::{Value, json};

use super::arguments::{arguments, error_message_in, report_rejected};
use super::{Kind, NewBinary, ScratchFolder, Upgrade, UpgradeCheck};
use crate::change::{Component, Setting};
use crate::host::files;
use crate::host::runtime::MOUNT;
use crate::plan::desired::final_edits;
use crate::{cause, yaml};

const FILE_FLAGS: [(Component, &str); 8] = [
    (Component::Apiserver, ADMISSION),
    (Component::Apiserver, "audit-policy-file"),
    (Component::Apiserver, "authentication-config"),
    (Component::Apiserver, "authorization-config"),
    (Component::Apiserver, "egress-selector-config-file"),
    (Component::Apiserver, "encryption-provider-config"),
    (Component::Apiserver, "tracing-config-file"),
    (Component::Scheduler, "config"),
];
const ADMISSION: &str = "admission-control-config-file";
const UNKNOWN_VERSION: [&str; 2] = ["is registered for version", "unknown group version"];
const UNKNOWN_API: [&str; 2] = ["has not been registered", "unknown api groups"];
/// What comes before the point in the DER form of a P-256 public key.
const P256_DER_PREFIX: &str = "3059301306072a8648ce3d020106082a8648ce3d030107034200";

/// The files that a new component would be told to read, and that are not there.
pub(super) fn find_missing(upgrade: &Upgrade, check: &mut UpgradeCheck) {
    let facts = upgrade.facts;
    let mut wanted = BTreeMap::new();
    for (component, flag) in FILE_FLAGS {
        let setting = Setting::Flag(flag.into());
        let path =
            upgrade.future_settings(component).get(&setting).and_then(|it| it.last().cloned());
        let on_host = path.and_then(|path| on_host(upgrade, component, &path));
        wanted.extend(on_host.map(|it| (it, (component, upgrade.change_of(component, &setting)))));
    }
    for (desired, edit) in final_edits(upgrade.changes, facts) {
        let paths = edit.files.into_iter().filter(|(_, file)| file.is_some());
        wanted.extend(paths.map(|(path, _)| (path, (edit.component, Some(desired)))));
    }
    for (path, (component, change)) in
        wanted.into_iter().filter(|(path, _)| !upgrade.env.fs.exists(path))
    {
        let summary = format!("{component} needs {}, which is missing", path.display());
        check.add_finding(Kind::File, Some(component), summary, change);
    }
}

fn on_host(upgrade: &Upgrade, component: Component, path: &str) -> Option<PathBuf> {
    upgrade.facts.kubelet_pods.iter().find_map(|pod| pod.host_path(pod.container(component)?, path))
}

pub(super) async fn check_config_files(
    upgrade: &Upgrade<'_>,
    binary: &NewBinary,
    check: &mut UpgradeCheck,
) {
    let component = binary.component;
    for (setting, values) in upgrade.future_settings(component) {
        let is_file = |flag| FILE_FLAGS.contains(&(component, flag));
        let asked = match (&setting, values.last()) {
            (Setting::Flag(flag), Some(path)) if is_file(flag) && !path.is_empty() => {
                check_file_version(upgrade, binary, &setting, path, check).await
            }
            (Setting::Key { .. }, _) => {
                let output =
                    async { TrialRun::new(binary)?.run(&arguments(&setting, &values)).await }.await;
                output.map(|output| {
                    if UNKNOWN_API.iter().any(|words| output.contains(words)) {
                        report_rejected(upgrade, check, component, &setting, &output);
                    }
                })
            }
            _ => Ok(()),
        };
        check
            .unchecked
            .extend(asked.err().map(|reason| format!("{setting} of {component}: {reason}")));
    }
}

async fn check_file_version(
    upgrade: &Upgrade<'_>,
    binary: &NewBinary,
    setting: &Setting,
    path: &str,
    check: &mut UpgradeCheck,
) -> Result<(), String> {
    let (component, flag) = (binary.component, setting.flag().unwrap_or_default());
    let on_host = on_host(upgrade, component, path);
    let on_host = on_host.ok_or(format!("{path} is not mounted from the host"))?;
    let text = files::read(upgrade.env.fs, &on_host).map_err(|error| cause::chain(&error))?;
    let real: Value =
        yaml::read(&text).map_err(|_| format!("{} is not one YAML document", on_host.display()))?;
    let (version, kind) = (real["apiVersion"].as_str().zip(real["kind"].as_str()))
        .ok_or(format!("{} has no apiVersion and kind", on_host.display()))?;

    let trial = TrialRun::new(binary)?;
    let is_refused = async |version: &str| {
        let mut stub = json!({"apiVersion": version, "kind": kind});
        if flag == ADMISSION {
            stub["plugins"] = json!([{"name": "ResourceQuota", "path": format!("{MOUNT}/none")}]);
        }
        trial.write("file.yaml", &stub.to_string())?;
        let output = trial.run(&[format!("--{flag}={MOUNT}/file.yaml")]).await?;
        Ok::<_, String>(UNKNOWN_VERSION.iter().any(|words| output.contains(words)))
    };
    if is_refused(version).await? {
        let change = upgrade.changes.iter().rfind(|it| it.footprint.file(&on_host).is_some());
        let (target, on_host) = (upgrade.target, on_host.display());
        let summary = format!(
            "{component} {target} cannot read {on_host}, which is {version}; write it in a later version"
        );
        check.add_finding(
            Kind::File,
            Some(component),
            summary,
            change.or(upgrade.change_of(component, setting)),
        );
    // The lack of an error proves something only if the binary does reject a made-up version.
    } else if !is_refused(&format!("{version}0")).await? {
        return Err("the binary stopped before it had read that file".into());
    }
    if flag == ADMISSION {
        return Err("each plugin's own configuration is read only by a running apiserver".into());
    }
    Ok(())
}

/// A binary, and a folder for it to read.
struct TrialRun<'a> {
    binary: &'a NewBinary,
    folder: ScratchFolder,
}

impl<'a> TrialRun<'a> {
    fn new(binary: &'a NewBinary) -> Result<Self, String> {
        let trial = Self { binary, folder: ScratchFolder::new(binary.env)? };
        trial.write("key", &throwaway_key().ok_or("no key could be made")?).map(|()| trial)
    }

    fn write(&self, name: &str, text: &str) -> Result<(), String> {
        files::create(self.binary.env.fs, &self.folder.path.join(name), text, 0o600)
            .map_err(|error| cause::chain(&error))
    }

    /// Returns the error that the binary exits with.
    async fn run(&self, own: &[String]) -> Result<String, String> {
        let common = match self.binary.component {
            // It reads the admission file last, so a missing one ends it before it waits for etcd.
            Component::Apiserver => format!(
                "--advertise-address=192.0.2.1 --etcd-servers=http://127.0.0.1:1 --cert-dir={MOUNT} \
                 --service-cluster-ip-range=10.0.0.0/24 --service-account-issuer=https://trial.invalid \
                 --service-account-key-file={MOUNT}/key --service-account-signing-key-file={MOUNT}/key \
                 --{ADMISSION}={MOUNT}/none"
            ),
            _ => "--secure-port=0".into(),
        };
        let args: Vec<_> = common.split_whitespace().map(Into::into).chain(own.to_vec()).collect();
        Ok(error_message_in(&self.binary.run(&args, Some(&self.folder.path)).await?.output))
    }
}

/// A private and a public key in PEM. An apiserver does not start without a token signing key.
fn throwaway_key() -> Option<String> {
    let (algorithm, random) = (&ECDSA_P256_SHA256_ASN1_SIGNING, SystemRandom::new());
    let private = EcdsaKeyPair::generate_pkcs8(algorithm, &random).ok()?;
    let pair = EcdsaKeyPair::from_pkcs8(algorithm, private.as_ref(), &random).ok()?;
    let public = [&hex::decode(P256_DER_PREFIX).ok()?, pair.public_key().as_ref()].concat();
    let pem = |kind: &str, der: &[u8]| {
        format!(
            "-----BEGIN {kind} KEY-----\n{}\n-----END {kind} KEY-----\n",
            BASE64_STANDARD.encode(der)
        )
    };
    Some(pem("PRIVATE", private.as_ref()) + &pem("PUBLIC", &public))
}

#[cfg(test)]
mod tests {
    use semver::Version;

    use super::*;
    use crate::adapters::ENV;
    use crate::plan::tests::{Host, KCM, pod};

    #[test]
    fn a_side_file_that_is_missing_is_found_with_its_change() {
        let folder = tempfile::tempdir().unwrap();
        let [there, gone] = ["there", "gone"].map(|name| folder.path().join(name));
        std::fs::write(&there, "x").unwrap();
        let mut host = Host::new(&pod(KCM, "--v=1"));
        for (name, path) in [("a", &there), ("b", &gone)] {
            host.declare(name, &format!("files: [{{path: {}, content: x}}]", path.display()));
        }
        let (version, mut check) = (&Version::new(1, 20, 3), UpgradeCheck::default());
        let (facts, changes) = (&host.facts, &host.state.changes);
        let upgrade = Upgrade {
            env: ENV,
            facts,
            running: version,
            target: version,
            changes,
            configuration: None,
        };
        find_missing(&upgrade, &mut check);
        let found = Vec::from_iter(check.findings.iter().map(|it| (it.kind, it.change.as_deref())));
        assert_eq!(found, [(Kind::File, Some("b"))]);
    }
}
