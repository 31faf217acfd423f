//! Letting a host that runs only etcd take part. It gets the key that seals quorate's records, from
//! which the service-account signing key cannot be worked out.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::change::{Component, Flags};
use crate::cluster::last_seen::LastSeenFile;
use crate::cluster::state_store::StateStore;
use crate::cluster::tenant;
use crate::host::{detect, files, process};
use crate::observe::master::Master;
use crate::observe::proposal::refused;
use crate::ports::Env;
use crate::profile::EtcdAccess;
use crate::protocol::run::event::Fault;
use crate::protocol::seal::Key;
use crate::targets::effective_arguments;

const ACCESS_FILE: &str = "config.d/10-etcd-host.yaml";

/// Writes nothing unless the key is the one that the masters use in this host's etcd. Returns the
/// paths that it wrote.
pub async fn install_key(env: Env, config_dir: &Path, key: &Key) -> Result<Vec<PathBuf>, Fault> {
    if detect::settings(env, config_dir).is_ok_and(|it| !it.profile.etcd_only) {
        return Err(Fault::refusal("this host is a master, and has the key already"));
    }
    let mut settings =
        detect::settings_with_profile(env, config_dir, Some("etcd")).map_err(|it| refused(&it))?;
    let is_configured = !settings.profile.etcd.endpoints.is_empty();
    if !is_configured {
        settings.profile.etcd = settings.profile.etcd.merge_over(access_of_running_etcd(env)?);
    }
    let master = Master::new(env, settings);
    require_masters_key(&master, key).await?;

    let EtcdAccess { endpoints, ca, cert, key: private } = &master.profile().etcd;
    let access = json!({"etcd": {"endpoints": endpoints, "ca": ca, "cert": cert, "key": private}});
    let access = (!is_configured).then(|| (config_dir.join(ACCESS_FILE), format!("{access:#}\n")));
    // The key comes last, because the agent starts to work as soon as it is there.
    let all = Vec::from_iter(
        access.into_iter().chain(master.key_path().map(|path| (path, key.export()))),
    );
    for (path, text) in &all {
        path.parent().map_or(Ok(()), |parent| files::create_directory(env.fs, parent, 0o755))?;
        files::create(env.fs, path, text, 0o600)?;
    }
    Ok(all.into_iter().map(|(path, _)| path).collect())
}

/// The client certificate that kubespray gives `etcdctl`, or else the member's own.
fn access_of_running_etcd(env: Env) -> Result<EtcdAccess, Fault> {
    let mut running = process::candidates(env);
    running.retain(|process| process.component == Component::Etcd && process.pod_uid().is_none());
    let advice = "Set `etcd` in /etc/quorate/config.yaml, with its endpoints, ca, cert and key.";
    let [process] = &running[..] else {
        return Err(Fault::refusal(match running.len() {
            0 => "systemd runs no etcd on this host; start it first".into(),
            count => format!("{count} processes of etcd run on this host\n{advice}"),
        }));
    };
    let environment = process.environment();
    let flags = Flags::parse(&effective_arguments(Component::Etcd, &process.args, &environment));
    let urls = flags.last("advertise-client-urls");
    let urls = urls.ok_or_else(|| {
        Fault::refusal(format!("etcd's flags do not say how to reach it\n{advice}"))
    })?;
    let file = |variable: &str, flag| {
        environment.get(variable).map(String::as_str).or(flags.last(flag)).map(PathBuf::from)
    };
    Ok(EtcdAccess {
        endpoints: urls.split(',').map(Into::into).collect(),
        ca: file("ETCDCTL_CACERT", "trusted-ca-file"),
        cert: file("ETCDCTL_CERT", "cert-file"),
        key: file("ETCDCTL_KEY", "key-file"),
    })
}

async fn require_masters_key(master: &Master, key: &Key) -> Result<(), Fault> {
    let (env, etcd) = (master.env, master.etcd().await?);
    if !etcd.members().iter().any(|member| member.is_local(env.net)) {
        return Err(Fault::refusal("no member of that etcd advertises an address of this host"));
    }
    let prefix = tenant::recorded_prefix(&etcd).await?;
    let last_seen = LastSeenFile { env, state_dir: master.settings.state_dir.clone() };
    let store = StateStore::open(etcd, None, key.clone(), last_seen, prefix.as_deref()).await?;
    match store.read().await?.agents.iter().any(|it| !it.etcd_only && it.key_id == Some(key.id())) {
        true => Ok(()),
        false => Err(Fault::refusal(
            "no master's agent uses this key in this etcd\n\
             Take the key from a master of this cluster, and see that quorate.service runs there.",
        )),
    }
}
