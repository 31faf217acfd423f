//! Checks the OIDC provider. An apiserver starts even if it cannot reach the provider, and then
//! rejects every token from it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::change::{Component, Field, Flags, Guard, Setting};
use crate::checks::{Check, Verdict};
use crate::cluster::api::items;
use crate::cluster::certificates::CA_BUNDLES;
use crate::host::process::Process;
use crate::host::side;
use crate::manifest::has_placeholder;
use crate::plan::{Intended, SideEdit};
use crate::ports::{Env, OidcClient};
use crate::yaml;

const APISERVER: Component = Component::Apiserver;
const ISSUER: &str = "oidc-issuer-url";
const CA_FILE: &str = "oidc-ca-file";
const CONFIG: &str = "authentication-config";
/// Without a CA file, Go trusts the first of `CA_BUNDLES` that exists, and every certificate in these.
const CA_DIRECTORIES: &str = "/etc/ssl/certs:/etc/pki/tls/certs";

/// The apiserver as it will be after the change.
pub struct Apiserver<'a> {
    pub env: Env,
    pub intended: &'a Intended,
    pub side: &'a [SideEdit],
    pub process: Option<&'a Process>,
}

impl Apiserver<'_> {
    pub async fn check_flags(&self, repairing: bool) -> Option<Check> {
        let (issuer, changed) = (self.flag(ISSUER)?, &self.intended.changed);
        let ca = self.flag(CA_FILE);
        let other_provider = changed.contains(ISSUER)
            || changed.contains(CA_FILE)
            || ca.as_ref().is_some_and(|path| self.is_replaced(path));
        // A repair of some other flag need not wait for the provider.
        if !other_provider && (repairing || !changed.iter().any(|name| name.starts_with("oidc-"))) {
            return None;
        }
        let authority = ca.map(|path| (self.read(&path).unwrap_or_default(), path));
        Some(self.check_provider(&issuer, &discovery_url(&issuer), authority).await)
    }

    /// Asks each provider in `--authentication-config` that is new, or is reached in a new way.
    pub async fn check_file(&self) -> Vec<Check> {
        let was = &self.intended.old_pod;
        let old = was.flags(APISERVER).last(CONFIG).and_then(|path| {
            self.env.fs.read(&was.host_path(was.container(APISERVER)?, path)?).ok()
        });
        let (old, mut checks) = (issuers(old), Vec::new());
        let new = issuers(self.flag(CONFIG).and_then(|path| self.read(&path)));
        for issuer in new.iter().filter(|issuer| !old.contains(issuer)) {
            let field = |name: &str| issuer[name].as_str().filter(|value| !value.is_empty());
            let Some(name) = field("url") else { continue };
            let url = field("discoveryURL").map_or_else(|| discovery_url(name), Into::into);
            let pem = field("certificateAuthority");
            let authority = pem.map(|pem| (pem.into(), "its certificateAuthority".into()));
            checks.push(self.check_provider(name, &url, authority).await);
        }
        checks
    }

    /// `authority` is the CA bundle that the apiserver is told to trust, and where it is
    /// configured.
    async fn check_provider(
        &self,
        issuer: &str,
        url: &str,
        authority: Option<(Vec<u8>, String)>,
    ) -> Check {
        let environment = self.environment();
        let (roots, trusting) = authority.unwrap_or_else(|| {
            (self.system_roots(&environment), "the CAs in its container".into())
        });
        let hosts = String::from_utf8_lossy(&self.read("/etc/hosts").unwrap_or_default()).into();
        let named =
            self.env.clients.oidc_issuer(&OidcClient { roots, environment, hosts }, url).await;
        compare_issuer(
            issuer,
            named.map_err(|reason| format!("{url}, trusting {trusting}: {reason}")),
        )
    }

    /// A placeholder takes the value that the running process has.
    fn flag(&self, name: &str) -> Option<String> {
        let written = self.intended.flags.last(name)?;
        let running = self.process.filter(|_| has_placeholder(written));
        let running = running.and_then(|p| Flags::parse(&p.args).last(name).map(String::from));
        Some(running.unwrap_or(written.into())).filter(|value| !value.is_empty())
    }

    fn environment(&self) -> BTreeMap<String, String> {
        let mut environment = self.process.map(Process::environment).unwrap_or_default();
        let used =
            ["HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy", "SSL_CERT_FILE", "SSL_CERT_DIR"];
        for name in used {
            let variable = Setting::Field(Field::Env(name.into()));
            let [old, new] = [&self.intended.old_pod, &self.intended.pod]
                .map(|pod| pod.read(APISERVER, &variable).pop());
            match new {
                Some(new) if !has_placeholder(&new) => environment.insert(name.into(), new),
                None if old.is_some() => environment.remove(name),
                _ => None,
            };
        }
        environment
    }

    fn system_roots(&self, environment: &BTreeMap<String, String>) -> Vec<u8> {
        let variable = |name| environment.get(name).map(String::as_str).filter(|v| !v.is_empty());
        let bundles = variable("SSL_CERT_FILE").map_or(CA_BUNDLES.to_vec(), |file| vec![file]);
        let bundle = bundles.into_iter().find_map(|path| self.read(path));
        let in_folders =
            variable("SSL_CERT_DIR").unwrap_or(CA_DIRECTORIES).split(':').flat_map(|folder| {
                let entries = self.env.fs.read_dir(&self.locate(folder)).into_iter().flatten();
                entries.filter_map(|entry| self.env.fs.read(&entry).ok())
            });
        bundle.into_iter().chain(in_folders).collect::<Vec<_>>().join(&b'\n')
    }

    fn is_replaced(&self, path: &str) -> bool {
        let was = &self.intended.old_pod;
        let old = was.container(APISERVER).and_then(|container| was.host_path(container, path));
        old != self.mounted_host_path(path) || self.planned_edit(path).is_some()
    }

    fn mounted_host_path(&self, path: &str) -> Option<PathBuf> {
        self.intended.pod.host_path(self.intended.pod.container(APISERVER)?, path)
    }

    fn planned_edit(&self, path: &str) -> Option<&SideEdit> {
        let real = side::resolve(self.env.fs, &self.mounted_host_path(path)?).ok()?;
        self.side.iter().find(|edit| edit.path == real)
    }

    /// The host path of a path in the container. A path outside every mount is in the image. If no
    /// container is running, the same path on the host is used.
    fn locate(&self, path: &str) -> PathBuf {
        let in_image = self.process.map(|process| process.host_path(path));
        let mounted =
            self.mounted_host_path(path).filter(|host| !has_placeholder(&host.to_string_lossy()));
        mounted.or(in_image).unwrap_or(Path::new(path).into())
    }

    fn read(&self, path: &str) -> Option<Vec<u8>> {
        match self.planned_edit(path) {
            Some(edit) => edit.after.as_ref()?.content.clone(),
            None => self.env.fs.read(&self.locate(path)).ok(),
        }
    }
}

fn issuers(config: Option<Vec<u8>>) -> Vec<Value> {
    let document = config.and_then(|bytes| yaml::read(str::from_utf8(&bytes).ok()?).ok());
    let document: Value = document.unwrap_or_default();
    items(&document["jwt"]).map(|entry| entry["issuer"].clone()).collect()
}

/// The apiserver compares issuer URLs byte for byte, including a trailing slash.
fn compare_issuer(issuer: &str, named: Result<String, String>) -> Check {
    match named {
        Ok(named) if named == issuer => {
            Check::new(Guard::Oidc, Verdict::Pass, format!("{issuer} answers as that issuer"))
        }
        Ok(named) => {
            let named = String::from_iter(named.escape_debug().take(200));
            let summary = format!(
                "the provider at {issuer} calls itself {named}, so kube-apiserver would accept none \
                 of its tokens"
            );
            Check::guard(Guard::Oidc, summary).next("Give the issuer exactly as the provider does.")
        }
        Err(reason) => {
            let summary = format!("kube-apiserver could not use the provider at {issuer}");
            Check::guard(Guard::Oidc, summary)
                .evidence([reason])
                .next("Check the URL, that this master reaches it, and the provider's CA.")
        }
    }
}

fn discovery_url(issuer: &str) -> String {
    format!("{}/.well-known/openid-configuration", issuer.strip_suffix('/').unwrap_or(issuer))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::ENV;
    use crate::change::tests::change_of;
    use crate::manifest::{Pod, edit};
    use crate::plan::FileEntry;

    /// Its CA holds no certificate, so every fetch fails before it connects.
    const OLD: &str = "kind: Pod\nspec:\n  containers:\n  - command: [kube-apiserver, \
                       '--oidc-issuer-url=https://127.0.0.1:1', --oidc-ca-file=/pki/ca]\n    \
                       volumeMounts: [{name: pki, mountPath: /pki}]\n  \
                       volumes: [{name: pki, hostPath: {path: /no-such-folder}}]\n";

    fn planned(name: &str, content: &str) -> [SideEdit; 1] {
        [SideEdit {
            path: Path::new("/no-such-folder").join(name),
            before: None,
            after: Some(FileEntry { content: Some(content.into()), mode: 0, uid: 0, gid: 0 }),
            secret: false,
            readers: [APISERVER].into(),
        }]
    }

    async fn is_refused(body: &str, side: &[SideEdit], repairing: bool) -> bool {
        let edits = change_of(APISERVER, body).edits;
        let [was, pod] = [OLD, &edit(OLD, &edits).unwrap()].map(|text| Pod::parse(text).unwrap());
        let changed = edits[0].settings.keys().filter_map(|s| s.flag().map(Into::into)).collect();
        let intended =
            Intended { flags: pod.flags(APISERVER), old_pod: was, pod, changed, launches: None };
        let apiserver = Apiserver { env: ENV, intended: &intended, side, process: None };
        let mut checks = apiserver.check_file().await;
        checks.extend(apiserver.check_flags(repairing).await);
        checks.iter().any(|check| check.blocks() && check.guard == Some(Guard::Oidc))
    }

    #[tokio::test]
    async fn the_provider_is_asked_for_any_change_of_its_flags_or_its_ca_and_for_no_other() {
        assert!(is_refused("flags: {set: {oidc-client-id: a}}", &[], false).await);
        assert!(!is_refused("flags: {set: {v: 2}}", &[], false).await);
        assert!(!is_refused("flags: {remove: [oidc-issuer-url]}", &[], false).await);
        assert!(is_refused("restart: true", &planned("ca", ""), false).await);
    }

    #[tokio::test]
    async fn a_provider_in_the_authentication_file_is_asked_too() {
        let body = "flags: {set: {authentication-config: /pki/auth}}";
        let jwt = "jwt: [{issuer: {url: 'https://127.0.0.1:1', certificateAuthority: none}}]";
        assert!(is_refused(body, &planned("auth", jwt), false).await);
        assert!(!is_refused(body, &planned("auth", "anonymous: {enabled: false}"), false).await);
    }

    #[tokio::test]
    async fn a_repair_waits_for_the_provider_only_if_it_names_another() {
        assert!(!is_refused("flags: {set: {oidc-signing-algs: RS256}}", &[], true).await);
        assert!(is_refused("flags: {set: {oidc-ca-file: /pki/other}}", &[], true).await);
    }

    #[test]
    fn a_trailing_slash_makes_a_different_issuer() {
        let verdict = |named: &str| compare_issuer("https://a.test", Ok(named.into())).verdict;
        assert_eq!(
            ["https://a.test", "https://a.test/"].map(verdict),
            [Verdict::Pass, Verdict::Fail]
        );
    }
}
