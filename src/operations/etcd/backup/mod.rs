//! Taking a backup of etcd, proving it, and copying it off the machine.

pub(super) mod archive;
pub mod copies;
mod credentials;
mod host_files;

use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use archive::{Contents, Description};
use copies::Destination;

use super::keys::Keys;
use super::local_member::LocalMember;
use super::scratch::{RESTORED, Scratch, Served};
use super::survey::{self, Survey};
use super::tools::Tools;
use super::{Context, explain, failure};
use crate::change::Component;
use crate::checks::snapshot_space::SnapshotSpace;
use crate::cluster::etcd::{Etcd, Member};
use crate::host::manifests::Manifests;
use crate::host::{self, files};
use crate::journal::etcd::backups::{self, BackupId, PROVEN, UNPROVEN};
use crate::journal::store::LocalLock;
use crate::observe::encryption::files::Location;
use crate::observe::master::Master;
use crate::ports::fs::Open;
use crate::protocol::run::event::{Cause, Fault};

/// The archive, and for its proof the snapshot and what is restored from that.
const COPIES_ON_DISK: u64 = 3;

pub struct Taken {
    pub id: BackupId,
    pub path: PathBuf,
    pub revision: i64,
    pub keys: i64,
    /// The copy's URL, or why there is none. `None` if no copy is asked for.
    pub copy: Option<Result<String, String>>,
}

struct Backup<'a> {
    master: &'a Master,
    keys: Keys,
    member: Option<LocalMember>,
    etcd: Rc<Etcd>,
    source: Member,
    scratch: Scratch,
}

pub async fn take(context: &Context<'_>) -> Result<Taken, Fault> {
    let (master, directory) = (context.master, context.master.settings.backup_directory());
    let (fs, settings) = (master.env.fs, &master.settings.backup);
    let busy = || Fault::new(Cause::LockBusy, "another backup is being taken on this master");
    let _only_one = LocalLock::try_take(fs, &directory)?.ok_or_else(busy)?;
    let (backup, id, contents) = Box::pin(Backup::prepare(master, &directory)).await?;
    let [unproven, path] = [UNPROVEN, PROVEN].map(|suffix| directory.join(format!("{id}{suffix}")));

    context
        .step("save the snapshot and this master's files", backup.save(&contents, &unproven))
        .await?;
    backups::prune(fs, &directory, &id, settings.keep())?;
    let proof = context
        .step("prove it: restore it, start etcd on it, and read it", backup.prove(&unproven))
        .await;
    proof.map_err(|fault| {
        failure(format!("{} is not proven: {}", unproven.display(), fault.message))
    })?;
    drop(backup);
    files::rename(fs, &unproven, &path)?;
    backups::prune(fs, &directory, &id, settings.keep())?;

    let mut copy = None;
    if let Some(destination) = Destination::configured(master) {
        let upload = async {
            let destination = destination?;
            let url = destination.upload(&id, &path, &settings.recipients()?).await?;
            if let Some(keep) = settings.keep_copies()
                && let Err(reason) = destination.prune(&id, keep).await
            {
                context.log.note(&format!("old copies were not deleted: {reason}"));
            }
            Ok::<_, String>(url)
        };
        let uploaded =
            context.step("encrypt it, and copy it", async { upload.await.map_err(failure) });
        copy = Some(uploaded.await.map_err(|fault| fault.message));
    }
    Ok(Taken {
        id,
        path,
        revision: contents.description.revision,
        keys: contents.description.keys,
        copy,
    })
}

impl<'a> Backup<'a> {
    async fn prepare(
        master: &'a Master,
        directory: &Path,
    ) -> Result<(Self, BackupId, Contents), Fault> {
        let (env, survey) = (master.env, Survey::take(master, &[]).await?);
        // A backup of an empty cluster would push the real ones out.
        let serving = survey.serving().filter(|it| !it.status.has_corrupt_alarm);
        let no_source = || {
            Fault::refusal(format!(
                "{}, so no backup is taken\nSee `quorate doctor`.",
                survey.trouble()
            ))
        };
        let source = serving.min_by_key(|it| !it.is_local).ok_or_else(no_source)?;
        survey.remember(master)?;

        let (at, node) = (env.now(), master.settings.node.clone());
        let second = jiff::Timestamp::from_second(at.as_second()).unwrap_or(at);
        let id = BackupId {
            at: second,
            cluster: survey.keys.first_id()[..8].into(),
            node: node.clone(),
        };
        let backup = Self {
            master,
            keys: survey.keys.clone(),
            member: LocalMember::find(master).await.ok(),
            etcd: survey::client_of(master, [source])?,
            source: Member::at(&source.endpoint),
            scratch: Scratch::create(env, directory.join(".scratch"))?,
        };
        backups::prune(env.fs, directory, &id, master.settings.backup.keep())?;
        backup.require_room(directory, source.status.size.unsigned_abs())?;

        let record = master.with_etcd(backup.etcd.clone()).record().await.ok();
        let changes = master.desired(record.as_ref())?.changes;
        let live = Manifests::live(env.fs, master.profile());
        let encryption_file = match Location::live(env.fs, &live) {
            Location::Host(_) => {
                live.host_file(Component::Apiserver, crate::plan::encryption::FLAG)
            }
            Location::None | Location::Container(_) => None,
        };
        let revision = source.status.revision;
        let description = Description {
            format: archive::FORMAT,
            id: id.to_string(),
            node,
            at,
            key_ids: survey.keys.with_first().ids(),
            cluster_id: source.status.cluster,
            etcd_version: source.status.version.clone(),
            revision,
            keys: backup.etcd.count(&backup.source, revision).await.map_err(failure)?,
            members: source.members.clone(),
            encryption_file,
        };
        let files = host_files::collect(master, backup.member.as_ref(), &changes)?;
        Ok((
            backup,
            id,
            Contents { description, files, changes: host_files::change_texts(&changes) },
        ))
    }

    fn require_room(&self, directory: &Path, database: u64) -> Result<(), Fault> {
        let (env, data) = (self.master.env, self.member.as_ref().map(|it| &*it.data_dir));
        let copy_to = self
            .master
            .settings
            .backup
            .copy_to
            .as_deref()
            .map(Path::new)
            .filter(|it| it.is_absolute());
        let shares_disk =
            |it: &&Path| data.is_none_or(|data| host::eviction::is_same_disk(env.fs, it, data));
        let copy = copy_to.filter(shares_disk).map(|folder| (folder, 1));
        for (folder, copies) in [(directory, COPIES_ON_DISK)].into_iter().chain(copy) {
            let check = SnapshotSpace::of(env, folder.into(), database, copies, data)
                .map_err(Fault::refusal)?
                .check();
            if check.blocks() {
                let advice =
                    "Make room, lower backup.keep, or set backup.directory to another disk.".into();
                return Err(Fault::refusal(
                    [vec![check.summary], check.evidence, vec![advice]].concat().join("\n"),
                ));
            }
        }
        Ok(())
    }

    async fn save(&self, contents: &Contents, path: &Path) -> Result<(), Fault> {
        let (env, draft) = (self.master.env, self.scratch.folder.join("draft"));
        let write = async {
            let snapshot = async |mut to: &mut dyn std::io::Write| {
                self.etcd.snapshot(&self.source, &mut to).await
            };
            let file = archive::write(
                files::create_fresh(env.fs, &draft)?,
                contents,
                &self.keys,
                snapshot,
            )
            .await?;
            env.exec.off_thread(move || file.sync()).await
        };
        write.await.map_err(host::Error::io("write", &draft))?;
        Ok(files::rename(env.fs, &draft, path)?)
    }

    /// It goes the way that a restore does, from the archive on the disk.
    async fn prove(&self, path: &Path) -> Result<(), Fault> {
        let (master, scratch) = (self.master, &self.scratch);
        let tools = Tools::find(master, self.member.as_ref(), false, &scratch.folder)
            .await
            .map_err(failure)?;
        let (fs, keys, path, to) =
            (master.env.fs, self.keys.clone(), path.to_owned(), scratch.snapshot());
        let unpack = move || {
            let (file, snapshot) = (fs.open(&path, Open::Read)?, files::create_fresh(fs, &to)?);
            archive::read(BufReader::new(file), &keys, snapshot)
        };
        let Description { revision, keys, .. } =
            master.env.exec.off_thread(unpack).await.map_err(explain).map_err(failure)?.description;
        scratch.restore(&tools, None, None).await.map_err(failure)?;
        let read = async |Served { etcd, member }: &Served| {
            // Hashing reads every value.
            etcd.hash(member, 0).await?;
            survey::identity(master, etcd).await?.ok_or("it has no namespace kube-system")?;
            match etcd.count(member, revision).await? {
                found if found == keys => Ok(()),
                found => {
                    Err(format!("it has {found} keys at revision {revision}, and etcd had {keys}"))
                }
            }
        };
        scratch.serve(&tools, RESTORED, &[], read).await.map_err(failure)
    }
}
