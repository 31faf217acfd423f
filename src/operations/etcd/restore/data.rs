//! Making the restored cluster's data, in a scratch folder beside the member's own.

use std::collections::BTreeSet;

use super::Restore;
use crate::change::Component;
use crate::cluster::etcd::Etcd;
use crate::cluster::tenant;
use crate::host::manifests::Manifests;
use crate::host::{files, tree};
use crate::journal::etcd::known_cluster::ClusterIdentity;
use crate::observe::encryption::files::before_and_after;
use crate::observe::encryption::stored::Storage;
use crate::operations::encryption::retired::Reinstated;
use crate::operations::etcd::backup::archive::Contents;
use crate::operations::etcd::marker::RestoreMarker;
use crate::operations::etcd::scratch::{RESTORED, Scratch, Served};
use crate::operations::etcd::tools::Tools;
use crate::operations::etcd::{explain, survey};
use crate::plan::encryption::{Config, resources};
use crate::protocol::records::{LOCK, PREFIX};

/// Above the newest revision that is known, so that no client has seen a later one.
const REVISION_MARGIN: i64 = 1_000_000_000;
/// The kinds of record that say what some process is doing now.
const LIVE_RECORDS: [&str; 6] = ["agent", "down", "present", "proof", "question", "report"];

/// Where the snapshot in the scratch folder has come from.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Member {
        revision: i64,
    },
    Backup(&'a Contents),
    /// A plain snapshot has no seal, so only its content can show whose it is.
    Snapshot {
        accepts_unknown_cluster: bool,
    },
}

#[derive(Clone)]
pub struct Prepared {
    pub identity: ClusterIdentity,
    pub cluster_id: u64,
    /// Before it was bumped.
    pub old_revision: i64,
    pub revision: i64,
    pub keys: i64,
}

impl Restore<'_> {
    /// Takes a snapshot of the stopped member's data, and returns its revision. etcd replays the log
    /// of a copy first, since the database file alone may lack the last writes.
    pub(super) async fn snapshot_own_data(
        &self,
        scratch: &Scratch,
        tools: &Tools,
    ) -> Result<i64, String> {
        const COPY: &str = "copy";
        let (env, from, copy) =
            (self.context.master.env, self.member.data(), scratch.folder.join(COPY));
        files::create_directory(env.fs, &copy, 0o700).map_err(explain)?;
        let to = copy.join("member");
        env.exec.off_thread(move || tree::copy(env.fs, &from, &to)).await.map_err(explain)?;
        let save = async |Served { etcd, member }: &Served| {
            let found = survey::identity(self.context.master, etcd).await?;
            let known = self.survey.known.as_ref();
            if !found.is_some_and(|found| known.is_none_or(|it| it.identity.matches(&found))) {
                return Err(
                    "it does not have this cluster's data; use another master's, or a backup"
                        .into(),
                );
            }
            let mut file = files::create_fresh(env.fs, &scratch.snapshot()).map_err(explain)?;
            etcd.snapshot(member, &mut file).await?;
            Ok(etcd.status(member).await?.revision)
        };
        let revision = scratch.serve(tools, COPY, &["--force-new-cluster"], save).await?;
        self.require_none_newer(revision)?;
        tree::remove(env.fs, &copy).map_err(explain).map(|()| revision)
    }

    pub(super) async fn prepare(
        &self,
        scratch: &Scratch,
        tools: &Tools,
        origin: Origin<'_>,
    ) -> Result<Prepared, String> {
        // The snapshot has at least this revision.
        let (revision, backup) = match origin {
            Origin::Member { revision } => (revision, None),
            Origin::Backup(backup) => (backup.description.revision, Some(backup)),
            Origin::Snapshot { .. } => (0, None),
        };
        let master = self.context.master;
        let answers = self.survey.answers.iter().map(|it| it.status.revision);
        let newest = answers
            .chain(self.survey.known.as_ref().map(|it| it.revision))
            .fold(revision, i64::max);
        let bump = tools.can_bump_revision.then_some(newest - revision + REVISION_MARGIN);
        scratch.restore(tools, Some(&self.member.peer), bump).await?;
        let edit = async |Served { etcd, member }: &Served| {
            let status = etcd.status(member).await?;
            if bump.is_some() && status.revision <= newest {
                return Err("this etcd does not keep a revision that was bumped".into());
            }
            let identity =
                survey::identity(master, etcd).await?.ok_or("it has no namespace kube-system")?;
            if let Origin::Snapshot { accepts_unknown_cluster } = origin {
                self.require_own_snapshot(etcd, &identity, accepts_unknown_cluster).await?;
            }
            if !matches!(origin, Origin::Member { .. }) {
                self.require_decryptable(etcd, backup).await?;
            }
            let keys = etcd.count(member, 0).await?;
            let also = backup.map(|it| it.description.cluster_id);
            self.mark_restored(etcd, status.cluster, BTreeSet::from_iter(also))
                .await
                .map_err(explain)?;
            // Only now, since a record on a lease could expire meanwhile.
            if !matches!(origin, Origin::Member { .. }) {
                Box::pin(self.reseal_records(etcd, backup)).await?;
            }
            let old_revision = status.revision - bump.unwrap_or(0);
            Ok(Prepared {
                identity,
                cluster_id: status.cluster,
                old_revision,
                revision: status.revision,
                keys,
            })
        };
        let name = format!("--name={}", self.member.peer.member.name);
        let prepared = scratch.serve(tools, RESTORED, &[&name], edit).await?;
        let (env, folder, model) =
            (master.env, scratch.folder.join(RESTORED), self.member.data_dir.clone());
        let finish = move || {
            tree::hand_over(env.fs, &folder, &model).and(
                files::sync_parent(env.fs, &folder)
                    .map_err(crate::host::Error::io("write", &folder)),
            )
        };
        env.exec.off_thread(finish).await.map_err(explain).map(|()| prepared)
    }

    /// Rollouts and jobs are held by `restore_detection`. The records that are deleted here would
    /// block or mislead the masters that rejoin.
    async fn mark_restored(
        &self,
        etcd: &Etcd,
        cluster_id: u64,
        mut replaces: BTreeSet<u64>,
    ) -> Result<(), crate::cluster::Error> {
        etcd.delete(LOCK).await?;
        for kind in LIVE_RECORDS {
            etcd.delete_prefix(&format!("{PREFIX}{kind}/")).await?;
        }
        let (keys, node) = (&self.survey.keys, self.context.master.settings.node.clone());
        let earlier = RestoreMarker::read(etcd, keys).await?;
        replaces.extend(
            earlier.into_iter().flat_map(|it| it.replaces.into_iter().chain([it.cluster_id])),
        );
        replaces.extend(self.survey.cluster_ids());
        RestoreMarker {
            cluster_id,
            replaces,
            node,
            at: etcd.env.now(),
            source: self.source.clone(),
        }
        .write(etcd, keys)
        .await
    }

    async fn require_own_snapshot(
        &self,
        etcd: &Etcd,
        identity: &ClusterIdentity,
        accepts_unknown: bool,
    ) -> Result<(), String> {
        let key_id = tenant::recorded_key_id(etcd).await.map_err(explain)?;
        match &self.survey.known {
            _ if key_id.is_some_and(|id| self.survey.keys.with_first().ids().contains(&id)) => Ok(()),
            Some(known) if known.identity.matches(identity) => Ok(()),
            Some(_) => Err("it is a snapshot of another cluster".into()),
            None if accepts_unknown => Ok(()),
            None => Err("nothing shows that it is a snapshot of this cluster\nIf it is, pass `--accept unknown-cluster`.".into()),
        }
    }

    /// The keys may have been rotated since the backup.
    async fn require_decryptable(
        &self,
        etcd: &std::rc::Rc<Etcd>,
        backup: Option<&Contents>,
    ) -> Result<(), String> {
        let (fs, profile) = (self.context.master.env.fs, self.context.master.profile());
        let (live, path) = (
            Manifests::live(fs, profile),
            backup.and_then(|it| it.description.encryption_file.as_ref()),
        );
        if live.find(Component::Apiserver).is_none() {
            return Ok(());
        }
        let text = path.and_then(|path| backup?.files.get(path)?.content.as_deref());
        let (then, [now, _]) = (
            text.and_then(Config::parse).unwrap_or_default(),
            before_and_after(fs, &live, None, &[]),
        );
        let advice = match path {
            Some(path) => format!(
                "The backup has its keys in files{}. Add what is missing to the file on every master.",
                path.display()
            ),
            None => "Add what reads it to the encryption file on every master.".into(),
        };
        let now = now.map_err(|reason| format!("{reason}\n{advice}"))?;
        if backup.is_some() && now == then {
            return Ok(());
        }
        let reinstated = Reinstated::find(self.context.master, etcd).await?;
        let now = reinstated.and_then(|it| Config::parse(it.text.as_bytes())).unwrap_or(now);
        let (storage, configs) =
            (Storage::new(etcd.clone(), &live.flags(Component::Apiserver)), [&then, &now]);
        let wanted = &resources(configs) | &["secrets".into()].into();
        for ((resource, prefix), count) in storage.count(&wanted, &configs, 0).await? {
            let old_key = then.readers(&resource).iter().find(|key| key.prefix == prefix);
            if !old_key
                .map_or(now.reads_prefix(&resource, &prefix), |key| now.reads(&resource, key))
            {
                return Err(format!(
                    "the apiserver could not read it: {}\n{advice}",
                    count.describe(&resource, &prefix)
                ));
            }
        }
        Ok(())
    }
}
