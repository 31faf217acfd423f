//! The registry logins that the kubelet has for a static pod's image, from its Docker configuration
//! and from its credential providers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::json;

use super::TIMEOUT;
use crate::host::{files, kubelet_config, process};
use crate::ports::{Env, Exec, Fs};
use crate::yaml;

const DOCKER_HUB: &str = "docker.io";

pub struct Login {
    pub username: String,
    pub password: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    /// `USERNAME:PASSWORD` in base64.
    auth: String,
    username: String,
    password: String,
}

/// Credentials by image pattern.
type Keyring = BTreeMap<String, Entry>;

/// Docker's `config.json`, or a provider's reply.
#[derive(Deserialize)]
struct Logins {
    #[serde(default, alias = "auth")]
    auths: Keyring,
}

#[derive(Deserialize)]
struct Providers {
    providers: Vec<Provider>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Provider {
    name: String,
    api_version: String,
    match_images: Vec<String>,
    #[serde(default, deserialize_with = "yaml::or_default")]
    args: Vec<String>,
    #[serde(default, deserialize_with = "yaml::or_default")]
    env: Vec<Variable>,
}

#[derive(Deserialize)]
struct Variable {
    name: String,
    value: String,
}

/// Returns the logins for an image, and the reason for each provider that failed.
pub async fn for_image(env: Env, image: &str) -> (Vec<Login>, Vec<String>) {
    let environment = process::kubelet_environment(env.processes);
    let home = environment.get("HOME").map_or(Path::new("/"), Path::new);
    let mut logins = matching_logins(
        from_files(env.fs, &kubelet_config::root_directory(env.processes), home),
        image,
    );

    let flag = |name| process::kubelet_flag(env.processes, name).map(PathBuf::from);
    let folder = flag("image-credential-provider-bin-dir").unwrap_or_default();
    let configs = flag("image-credential-provider-config")
        .map_or_else(Vec::new, |path| files::list(env.fs, &path).unwrap_or_else(|_| vec![path]));
    let configs =
        configs.iter().filter_map(|path| yaml::read(&files::read(env.fs, path).ok()?).ok());
    let mut reasons = Vec::new();
    for provider in configs.flat_map(|config: Providers| config.providers) {
        match provider.get_credentials(env.exec, &folder, &environment, image).await {
            Ok(keyring) => logins.extend(matching_logins(keyring, image)),
            Err(reason) => reasons.push(format!("the provider {}: {reason}", provider.name)),
        }
    }
    (logins, reasons)
}

/// The kubelet reads the first of these that it can, and no other.
fn from_files(fs: &dyn Fs, root: &Path, home: &Path) -> Keyring {
    let read = |folder: &Path, name| fs.read(&folder.join(name)).unwrap_or_default();
    let folders = [root, Path::new("/"), &home.join(".docker"), Path::new("/.docker")];
    let current = folders.into_iter().find_map(|folder| {
        Some(serde_json::from_slice::<Logins>(&read(folder, "config.json")).ok()?.auths)
    });
    let older = |folder| serde_json::from_slice(&read(folder, ".dockercfg")).ok();
    current.or_else(|| [root, Path::new("/"), home].into_iter().find_map(older)).unwrap_or_default()
}

impl Provider {
    async fn get_credentials(
        &self,
        exec: &dyn Exec,
        folder: &Path,
        environment: &BTreeMap<String, String>,
        image: &str,
    ) -> Result<Keyring, String> {
        if !self.match_images.iter().any(|pattern| matches_image(pattern, image)) {
            return Ok(Keyring::new());
        }
        let request = json!({
            "apiVersion": self.api_version, "kind": "CredentialProviderRequest", "image": image,
        });
        let mut command = std::process::Command::new(folder.join(&self.name));
        command.args(&self.args).envs(environment);
        command.envs(self.env.iter().map(|variable| (&variable.name, &variable.value)));
        let request = request.to_string();
        let ask = exec.run(command, request.as_bytes());
        let ended = tokio::time::timeout(TIMEOUT * 6, ask).await.map_err(|_| "it timed out")?;
        let ended = ended.map_err(|error| error.to_string())?;
        // Its output is never quoted, since it may hold a password.
        let reply = serde_json::from_slice::<Logins>(&ended.stdout);
        Ok(reply.map_err(|_| format!("it gave no login ({})", ended.status))?.auths)
    }
}

/// The logins that match the image, with the longest path first.
fn matching_logins(keyring: Keyring, image: &str) -> Vec<Login> {
    let login = |Entry { auth, username, password }| {
        let pair = String::from_utf8(BASE64_STANDARD.decode(auth).ok()?).ok()?;
        let (username, password) = pair.split_once(':').unwrap_or((&username, &password));
        Some(Login { username: username.into(), password: password.into() })
    };
    let entries = keyring.into_iter().rev().filter(|(pattern, _)| matches_image(pattern, image));
    entries.filter_map(|(_, entry)| login(entry)).collect()
}

/// A `*` matches within one label of the host name. The port must be the same, and the pattern's
/// path must be a prefix of the image's.
fn matches_image(pattern: &str, image: &str) -> bool {
    let pattern = pattern.rsplit("://").next().unwrap_or_default();
    let (host, path) = pattern.split_once('/').unwrap_or((pattern, ""));
    let path = path.strip_prefix("v1/").or(path.strip_prefix("v2/")).unwrap_or(path);
    let host = host.replace("index.docker.io", DOCKER_HUB);
    let (registry, repository) = match image.split_once('/') {
        Some((first, rest)) if first.contains(['.', ':']) || first == "localhost" => (first, rest),
        _ => (DOCKER_HUB, image),
    };
    let hosts = format!("^{}$", regex_lite::escape(&host).replace(r"\*", "[^.:]*"));
    crate::pattern(&hosts).is_match(registry) && repository.starts_with(path)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::ENV;

    fn shown(keyring: Keyring, image: &str) -> Vec<String> {
        let logins = matching_logins(keyring, image).into_iter();
        logins.map(|login| format!("{} {}", login.username, login.password)).collect()
    }

    #[test]
    fn a_login_goes_only_to_the_registry_that_it_is_for() {
        for (pattern, image, expected) in [
            ("r.example", "r.example/a:1", true),
            ("https://r.example:5000/v2/", "r.example:5000/a", true),
            ("*.dkr.ecr.*.amazonaws.com", "1.dkr.ecr.eu-1.amazonaws.com/a", true),
            ("https://index.docker.io/v1/", "library/etcd", true),
            ("r.example/team", "r.example/other/a", false),
            ("r.example", "r.example:5000/a", false),
            ("r.example", "r.example.org/a", false),
            ("*.example", "a.b.example/a", false),
        ] {
            assert_eq!(matches_image(pattern, image), expected, "{pattern} for {image}");
        }
    }

    #[test]
    fn the_kubelets_own_folder_comes_before_its_home_and_the_narrower_login_first() {
        let [root, home] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let found = || shown(from_files(ENV.fs, root.path(), home.path()), "r.example/team/a");
        let older = json!({"r.example": {"username": "old", "password": "1"}});
        std::fs::write(home.path().join(".dockercfg"), older.to_string()).unwrap();
        assert_eq!(found(), ["old 1"]);
        let auth = |pair| json!({"auth": BASE64_STANDARD.encode(pair)});
        let config =
            json!({"auths": {"r.example": auth("all:2"), "r.example/team": auth("team:3:4")}});
        std::fs::write(root.path().join("config.json"), config.to_string()).unwrap();
        assert_eq!(found(), ["team 3:4", "all 2"]);
    }

    #[tokio::test]
    async fn a_provider_is_asked_about_the_images_that_it_matches() {
        let script =
            r#"grep -q r.example/a && echo '{"auth": {"r.example": {"username": "'$WHO'"}}}'"#;
        let provider: Provider = serde_json::from_value(json!({
            "name": "sh", "apiVersion": "v1", "matchImages": ["*.example"], "args": ["-c", script],
            "env": [{"name": "WHO", "value": "cloud"}],
        }))
        .unwrap();
        let ask = async |image| {
            provider.get_credentials(ENV.exec, Path::new("/bin"), &BTreeMap::new(), image).await
        };
        assert_eq!(shown(ask("r.example/a").await.unwrap(), "r.example/a"), ["cloud "]);
        assert!(ask("r.example/b").await.is_err());
        assert!(ask("r.other/a").await.unwrap().is_empty());
    }
}
