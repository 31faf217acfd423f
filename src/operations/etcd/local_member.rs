//! This host's member of etcd, as its manifest or its unit defines it.

use std::path::{Path, PathBuf};

use http::Uri;

use super::explain;
use crate::change::{Component, Edit, Flags, Setting};
use crate::cluster::certificates;
use crate::cluster::etcd::Peer;
use crate::host::manifests::Manifests;
use crate::host::{aside, files, parked, process};
use crate::journal::etcd::recovery::Recovery;
use crate::journal::id::new_id;
use crate::manifest::{self, is_expanded};
use crate::observe::master::Master;
use crate::plan::service::{Definition, Launch, Writes};
use crate::ports::Env;
use crate::ports::etcd::wire;
use crate::protocol::run::event::Fault;
use crate::targets::UnitSource;

const ETCD: Component = Component::Etcd;
/// With any of these, the flags do not say where all of the member's data is.
const UNSUPPORTED_FLAGS: [&str; 2] = ["config-file", "wal-dir"];

pub struct LocalMember {
    env: Env,
    /// With the id 0.
    pub peer: Peer,
    pub flags: Flags,
    /// On the host.
    pub data_dir: PathBuf,
    pub runs_as: RunsAs,
    /// Its own, on the host.
    certificates: Vec<PathBuf>,
}

pub enum RunsAs {
    Pod { manifest: PathBuf, image: String },
    Service { unit: Box<UnitSource>, launch: Box<Launch> },
}

impl LocalMember {
    /// The member need not be running.
    pub async fn find(master: &Master) -> Result<Self, Fault> {
        let (env, profile) = (master.env, master.profile());
        if let Some(reason) = profile.unmanaged.get(&ETCD) {
            return Err(Fault::refusal(format!(
                "quorate cannot stop and start etcd on this host: {reason}"
            )));
        } else if profile.template.is_some() {
            return Err(Fault::refusal(
                "quorate cannot stop and start etcd where manifests come from a template",
            ));
        }
        let live = Manifests::live(env.fs, profile);
        let in_pod = live.sources.iter().find_map(|it| Some((it, it.pod.container(ETCD)?)));
        let (flags, data_dir, runs_as) = match in_pod {
            Some((source, _))
                if source.pod.containers.iter().flat_map(|it| it.component).count() > 1 =>
            {
                return Err(Fault::refusal(format!(
                    "{} runs other components too",
                    source.path.display()
                )));
            }
            Some((source, container)) => {
                let runs_as =
                    RunsAs::Pod { manifest: source.path.clone(), image: container.image.clone() };
                (live.flags(ETCD), live.host_file(ETCD, "data-dir"), runs_as)
            }
            None => {
                let none =
                    ["this host has no manifest or unit for a member of this cluster's etcd"
                        .into()];
                let none = || Fault::refusal([&none[..], &live.unreadable].concat().join("\n"));
                let (unit, launch) = find_service(master).await?.ok_or_else(none)?;
                let flags = launch.pod.flags(ETCD);
                let data_dir = flags.last("data-dir").map(PathBuf::from);
                (flags, data_dir, RunsAs::Service { unit: unit.into(), launch: launch.into() })
            }
        };
        if let Some(name) = UNSUPPORTED_FLAGS.into_iter().find(|name| flags.last(name).is_some()) {
            return Err(Fault::refusal(format!(
                "quorate cannot replace the data of an etcd that has --{name}"
            )));
        }
        let data_dir = data_dir.filter(|path| path.is_absolute());
        let data_dir = data_dir
            .ok_or_else(|| Fault::refusal("etcd's --data-dir must be a full path on the host"))?;
        let on_host = |flag| {
            if in_pod.is_some() {
                live.host_file(ETCD, flag)
            } else {
                flags.last(flag).map(Into::into)
            }
        };
        let certificates =
            ["cert-file", "peer-cert-file"].into_iter().filter_map(on_host).collect();
        Ok(Self { env, peer: own_peer(env, &flags).await?, flags, data_dir, runs_as, certificates })
    }

    /// An expired certificate looks like a lost member, and would keep the new one out as well.
    pub fn require_unexpired_certificates(&self) -> Result<(), Fault> {
        let has_expired = |path: &&PathBuf| {
            certificates::expiry(self.env.fs, path).is_some_and(|(at, _)| at <= self.env.now())
        };
        self.certificates.iter().find(has_expired).map_or(Ok(()), |path| {
            Err(Fault::refusal(format!(
                "{} has expired\nRenew it first; see `quorate doctor`. etcd's data may be intact.",
                path.display()
            )))
        })
    }

    pub fn unit(&self) -> Option<&str> {
        if let RunsAs::Service { unit, .. } = &self.runs_as { Some(&unit.name) } else { None }
    }

    /// Where etcd keeps all that it has.
    pub fn data(&self) -> PathBuf {
        self.data_dir.join("member")
    }

    /// Where a restore makes the new data, so that it can be moved into place.
    pub fn scratch(&self) -> PathBuf {
        self.data_dir.join("quorate-restore")
    }

    /// Another member of which only the peer URL is known. It is taken to use this one's client port.
    pub async fn peer_at(&self, name: &str, peer_url: &str) -> Peer {
        let own = self.peer.member.endpoint.parse::<Uri>().unwrap_or_default();
        let client_urls = Vec::from_iter(
            peer_url.parse::<Uri>().ok().and_then(|it| Some(on_host(&own, it.host()?))),
        );
        let member = wire::Member {
            name: name.into(),
            peer_urls: vec![peer_url.into()],
            client_urls,
            ..Default::default()
        };
        Peer::locate(self.env.net, &member).await
    }

    /// As `peer_at`, with this one's peer port too.
    pub async fn peer_on(&self, name: &str, host: &str) -> Peer {
        let host = if host.parse::<std::net::Ipv6Addr>().is_ok() {
            format!("[{host}]")
        } else {
            host.into()
        };
        self.peer_at(name, &on_host(&self.peer.peer_urls[0].parse().unwrap_or_default(), &host))
            .await
    }

    /// The files that make the member join these members, when it starts with no data.
    pub fn files_to_join(&self, master: &Master, members: &[Peer]) -> Result<Writes, Fault> {
        let entries = members.iter().flat_map(|peer| {
            let name = if peer.is_same_as(&self.peer) {
                &self.peer.member.name
            } else {
                &peer.member.name
            };
            peer.peer_urls.iter().map(move |url| format!("{name}={url}"))
        });
        let flags = [
            ("initial-cluster", Vec::from_iter(entries).join(",")),
            ("initial-cluster-state", "existing".into()),
        ];
        let edit = Edit::new(
            ETCD,
            flags
                .into_iter()
                .map(|(name, value)| (Setting::Flag(name.into()), vec![value]))
                .collect(),
        );
        match &self.runs_as {
            RunsAs::Pod { manifest, .. } => {
                let text =
                    manifest::edit(&aside::read(self.env.fs, manifest)?, &[edit]).map_err(explain);
                let text = text.map_err(|reason| {
                    Fault::refusal(format!("{}: {reason}", manifest.display()))
                })?;
                Ok([(parked::path(manifest), Some(text))].into())
            }
            RunsAs::Service { unit, .. } => {
                unit.edit(&master.side_file_folders(), &edit).map_err(Fault::refusal)
            }
        }
    }

    /// Only while the member is stopped.
    pub fn write(&self, writes: &Writes) -> Result<(), Fault> {
        let fs = self.env.fs;
        for (path, text) in writes {
            match text {
                Some(text) if fs.exists(path) => files::replace(fs, path, text)?,
                Some(text) => {
                    path.parent()
                        .map_or(Ok(()), |parent| files::create_directory(fs, parent, 0o755))?;
                    files::create(fs, path, text, 0o644)?;
                }
                None => files::remove(fs, path)?,
            }
        }
        Ok(())
    }

    /// For a disk that was replaced. Who owns the directory decides who owns the data.
    pub fn create_data_dir(&self) -> Result<(), Fault> {
        let has_user = |launch: &Launch| {
            let pattern = crate::pattern(r"(?m)^\s*User\s*=\s*(\S+)");
            launch
                .unit_files
                .iter()
                .filter_map(|(_, text)| pattern.captures(text))
                .any(|it| &it[1] != "root")
        };
        match &self.runs_as {
            RunsAs::Service { launch, .. }
                if has_user(launch) && !self.env.fs.is_dir(&self.data_dir) =>
            {
                Err(Fault::refusal(format!(
                    "{} is missing; create it, and give it to etcd's user",
                    self.data_dir.display()
                )))
            }
            _ => Ok(files::create_directory(self.env.fs, &self.data_dir, 0o700)?),
        }
    }

    /// It stays in the data directory, which may be a disk of its own.
    pub fn set_data_aside(&self) -> Result<(), Fault> {
        if self.env.fs.exists(&self.data()) {
            let name = format!("{OLD_DATA}{}", new_id(self.env.clock, self.env.now()));
            files::rename(self.env.fs, &self.data(), &self.data_dir.join(name))?;
        }
        Ok(())
    }

    /// All that has ever been set aside and is still there, oldest first.
    pub fn old_data(&self) -> Vec<PathBuf> {
        let is_old = |path: &Path| {
            path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(OLD_DATA))
        };
        files::list(self.env.fs, &self.data_dir)
            .into_iter()
            .flatten()
            .filter(|it| is_old(it))
            .collect()
    }
}

const OLD_DATA: &str = "member.old-";

fn on_host(url: &Uri, host: &str) -> String {
    format!(
        "{}://{host}:{}",
        url.scheme_str().unwrap_or("https"),
        url.port_u16().unwrap_or_default()
    )
}

async fn own_peer(env: Env, flags: &Flags) -> Result<Peer, Fault> {
    let flag = |name: &str| match flags.last(name) {
        Some(value) if !is_expanded(value) => Ok(value),
        _ => Err(Fault::refusal(format!("etcd's --{name} must be set, with no placeholder in it"))),
    };
    let urls = |name| flag(name).map(|list| list.split(',').map(|url| url.trim().into()).collect());
    let member = wire::Member {
        name: flag("name")?.into(),
        peer_urls: urls("initial-advertise-peer-urls")?,
        client_urls: urls("advertise-client-urls")?,
        ..Default::default()
    };
    let peer = Peer::locate(env.net, &member).await;
    // With another host's files, this one would remove that host's member.
    match peer.is_local(env.net) {
        true => Ok(peer),
        false => Err(Fault::refusal(format!(
            "etcd's peer URL, {}, does not lead to this host",
            peer.peer_urls[0]
        ))),
    }
}

/// The host may run another etcd too, so the unit must serve a port that this master's clients use.
async fn find_service(master: &Master) -> Result<Option<(UnitSource, Launch)>, Fault> {
    let env = master.env;
    let stopped =
        Recovery::load(env.fs, &master.settings.state_dir)?.and_then(|it| it.stopped.unit);
    let mut names = Vec::from_iter(stopped);
    for process in
        process::candidates(env).iter().filter(|it| it.component == ETCD && it.pod_uid().is_none())
    {
        names.extend(env.units.of_process(process.identity.pid).await?);
    }
    let port = |url: &str| url.trim().parse::<Uri>().ok()?.port_u16();
    let used = Vec::from_iter(master.etcd_access().endpoints.iter().filter_map(|url| port(url)));
    let mut unreadable = None;
    for name in names.into_iter().chain([master.profile().etcd_unit.clone()]) {
        let Some(files) = env.units.files(&name).await? else { continue };
        let unit = UnitSource {
            component: ETCD,
            name,
            files,
            hostname: env.processes.hostname(),
            running: None,
        };
        match unit.read(&master.side_file_folders()) {
            Ok(launch) => {
                let flags = launch.pod.flags(ETCD);
                let urls = ["listen-client-urls", "advertise-client-urls"].map(|it| flags.last(it));
                let mut ports =
                    urls.into_iter().flatten().flat_map(|it| it.split(',')).filter_map(port);
                if ports.any(|it| used.contains(&it))
                    || urls == [None, None] && used.contains(&2379)
                {
                    return Ok(Some((unit, launch)));
                }
            }
            Err(reason) => {
                unreadable = Some(Fault::refusal(format!(
                    "quorate cannot tell how {} starts etcd: {reason}",
                    unit.name
                )))
            }
        }
    }
    unreadable.map_or(Ok(None), Err)
}
