//! A folder in which a snapshot is restored, and an etcd is started that nobody else can reach.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::explain;
use super::tools::{Tools, complaint};
use crate::cluster::etcd::{Etcd, Member, Peer};
use crate::engine::steps::POLL_INTERVAL;
use crate::host::{self, files, tree};
use crate::ports::Env;
use crate::profile::EtcdAccess;

const SNAPSHOT: &str = "snapshot.db";
/// The data directory that a restore makes.
pub const RESTORED: &str = "restored";
/// etcd 3.4 wants a port even in the name of a Unix socket.
const SOCKET: &str = "client:0";
const PEER_SOCKET: &str = "peer:0";
/// Far above any database, so that no NOSPACE alarm ends up in the data.
const QUOTA: u64 = 64 << 30;
/// For etcd to read a large database.
const START_TIMEOUT: Duration = Duration::from_secs(600);

/// It holds every Secret, so it is deleted when it is dropped.
pub struct Scratch {
    env: Env,
    pub folder: PathBuf,
    is_kept: bool,
}

/// The scratch etcd, while it runs.
pub struct Served {
    pub etcd: Rc<Etcd>,
    pub member: Member,
}

impl Scratch {
    /// Deletes what a kill has left there.
    pub fn create(env: Env, folder: PathBuf) -> Result<Self, host::Error> {
        tree::remove(env.fs, &folder)?;
        files::create_directory(env.fs, &folder, 0o700)?;
        Ok(Self { env, folder, is_kept: false })
    }

    pub fn keep(&mut self) {
        self.is_kept = true;
    }

    pub fn snapshot(&self) -> PathBuf {
        self.folder.join(SNAPSHOT)
    }

    /// Turns the snapshot into the data of a new cluster that has only this member. etcd's tool
    /// checks the snapshot's checksum.
    pub async fn restore(
        &self,
        tools: &Tools,
        member: Option<&Peer>,
        bump: Option<i64>,
    ) -> Result<(), String> {
        let token = crate::journal::id::new_id(self.env.clock, self.env.now());
        let mut args = Vec::from(["snapshot", "restore", SNAPSHOT].map(String::from));
        args.extend([
            format!("--data-dir={RESTORED}"),
            format!("--initial-cluster-token=quorate-{token}"),
        ]);
        if let Some(Peer { member: Member { name, .. }, peer_urls, .. }) = member {
            let cluster =
                Vec::from_iter(peer_urls.iter().map(|url| format!("{name}={url}"))).join(",");
            args.extend([format!("--name={name}"), format!("--initial-cluster={cluster}")]);
            args.push(format!("--initial-advertise-peer-urls={}", peer_urls.join(",")));
        }
        args.extend(
            bump.iter().flat_map(|it| [format!("--bump-revision={it}"), "--mark-compacted".into()]),
        );
        let output = tools.restorer.run(self.env, &args, &self.folder).await?;
        if !output.succeeded {
            return Err(format!("etcd's own tool cannot restore it: {}", complaint(&output)));
        }
        files::remove(self.env.fs, &self.snapshot()).map_err(explain)
    }

    /// Starts an etcd on the data directory `data`, clears its alarms, and does `work` on it.
    pub async fn serve<T>(
        &self,
        tools: &Tools,
        data: &str,
        flags: &[&str],
        work: impl AsyncFnOnce(&Served) -> Result<T, String>,
    ) -> Result<T, String> {
        let socket = self.folder.join(SOCKET);
        // etcd 3.4 does not replace the sockets that an earlier one has left.
        for name in [SOCKET, PEER_SOCKET] {
            files::remove(self.env.fs, &self.folder.join(name)).map_err(explain)?;
        }
        let mut args = vec![
            format!("--data-dir={data}"),
            format!("--listen-client-urls=unix://{SOCKET}"),
            format!("--advertise-client-urls=unix://{SOCKET}"),
            format!("--listen-peer-urls=unix://{PEER_SOCKET}"),
            format!("--quota-backend-bytes={QUOTA}"),
        ];
        args.extend(flags.iter().map(|it| it.to_string()));
        let use_it = async {
            let served = timeout(START_TIMEOUT, self.connect(&socket)).await;
            work(&served.map_err(|_| "etcd did not start on it in time")??).await
        };
        let result = tokio::select! {
            biased;
            ended = Box::pin(tools.etcd.run(self.env, &args, &self.folder)) => {
                ended.and_then(|output| Err(format!("etcd does not start on it: {}", complaint(&output))))
            }
            result = Box::pin(use_it) => result,
        };
        tools.etcd.clean_up(self.env, &self.folder).await;
        let gone = async {
            while self.env.net.connect_unix(&socket).await.is_ok() {
                sleep(POLL_INTERVAL / 5).await;
            }
        };
        timeout(Duration::from_secs(30), gone)
            .await
            .map_err(|_| "the scratch etcd does not stop")?;
        result
    }

    async fn connect(&self, socket: &Path) -> Result<Served, String> {
        let member = Member::at(&format!("unix://{}", socket.display()));
        let access =
            EtcdAccess { endpoints: vec![member.endpoint.clone()], ..EtcdAccess::default() };
        let etcd = Rc::new(Etcd::new(self.env, &access, Vec::new()).map_err(explain)?);
        while etcd.status(&member).await.map_or(0, |status| status.leader) == 0 {
            sleep(POLL_INTERVAL / 2).await;
        }
        etcd.disarm_corrupt().await.and(etcd.disarm_nospace().await).map_err(explain)?;
        etcd.health(&member).await?;
        Ok(Served { etcd, member })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if !self.is_kept
            && let Err(error) = tree::remove(self.env.fs, &self.folder)
        {
            tracing::warn!("{}", explain(error));
        }
    }
}
