//! The folder of etcd's snapshots: whether there is room for another, and which to delete.

use std::path::{Path, PathBuf};

use super::health::format_size;
use super::{Check, Verdict};
use crate::change::{Component, Guard};
use crate::cluster::etcd::{Etcd, Member};
use crate::host::{Error, eviction, files};
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::plan::Plan;
use crate::ports::{Env, Fs};
use crate::protocol::run::policy::Policy;

/// For logs, and for the 64 MiB WAL files that etcd preallocates.
pub const HEADROOM: u64 = 256 << 20;

/// The space on the disk that holds the snapshots, in bytes.
#[derive(Debug, Clone)]
pub struct SnapshotSpace {
    folder: PathBuf,
    /// Includes the space of the old snapshots that are deleted first.
    free: u64,
    database: u64,
    /// How many copies of the database are written.
    copies: u64,
    /// Below this the kubelet evicts pods.
    eviction_threshold: u64,
    shares_disk_with_etcd: bool,
}

impl SnapshotSpace {
    pub async fn measure(master: &Master, node: &Node) -> Result<Self, String> {
        let (etcd, folder) = (node.etcd.clone()?, master.store.snapshots());
        let database = etcd.status(&source_member(&etcd).await?).await?.size.unsigned_abs();
        let old = prunable_before_saving(master.env.fs, &folder, master.settings.snapshots)
            .unwrap_or_default();
        let freed: u64 =
            old.iter().flat_map(|path| master.env.fs.metadata(path)).map(|file| file.len).sum();
        let data = node.live_manifests.host_file(Component::Etcd, "data-dir");
        let space = Self::of(master.env, folder, database, 1, data.as_deref())?;
        Ok(Self { free: space.free + freed, ..space })
    }

    /// `data` is etcd's own directory, if that is known.
    pub fn of(
        env: Env,
        folder: PathBuf,
        database: u64,
        copies: u64,
        data: Option<&Path>,
    ) -> Result<Self, String> {
        let [free, total] = eviction::space(env.fs, &folder)
            .ok_or(format!("the disk of {} cannot be measured", folder.display()))?;
        Ok(Self {
            free,
            database,
            copies,
            eviction_threshold: eviction::threshold(env, &folder, total),
            shares_disk_with_etcd: data
                .is_none_or(|data| eviction::is_same_disk(env.fs, data, &folder)),
            folder,
        })
    }

    pub fn check(&self) -> Check {
        let show = |bytes: u64| format_size(bytes.cast_signed());
        let (folder, database) = (self.folder.display(), show(self.database));
        // etcd needs room to double in size, which a defragmentation also takes.
        let growth = HEADROOM + if self.shares_disk_with_etcd { self.database } else { 0 };
        let left = self.free.saturating_sub(self.database * self.copies);
        let what = match self.copies {
            1 => "a snapshot".into(),
            copies => format!("{copies} copies"),
        };
        let summary =
            format!("{what} of etcd ({database}) would leave {} free in {folder}", show(left));
        let check = match left {
            ..HEADROOM => Check::new(Guard::Disk, Verdict::Fail, summary),
            _ if left < self.eviction_threshold + growth => Check::guard(Guard::Disk, summary),
            _ => return Check::new(Guard::Disk, Verdict::Pass, summary),
        };
        let evicts = format!("the kubelet evicts pods below {}", show(self.eviction_threshold));
        let grows = format!("{} must stay free above that, for growth", show(growth));
        let evidence = match self.eviction_threshold {
            0 => vec![format!("{} must stay free, for growth", show(growth))],
            _ => vec![evicts, grows],
        };
        check.evidence(evidence).next(
            "Make room, or save one elsewhere and set `snapshots: 0` in /etc/quorate/config.yaml.",
        )
    }
}

/// For preflight. What cannot be measured now is left to the step that saves the snapshot.
pub async fn check(master: &Master, node: &Node, plan: &Plan, policy: Policy) -> Option<Check> {
    if !master.wants_snapshot(plan) {
        return None;
    }
    let check = SnapshotSpace::measure(master, node).await.ok()?.check();
    let is_healthy =
        node.component_status(Component::Etcd).await.check_running_as_intended().is_ok();
    if check.blocks() && policy.may_skip_snapshot(is_healthy) {
        let summary = format!("{}, so this repair skips the snapshot", check.summary);
        return Some(Check::new(Guard::Disk, Verdict::Warn, summary));
    }
    Some(check)
}

/// A healthy voter to take the snapshot from, preferring this master's own.
pub async fn source_member(etcd: &Etcd) -> Result<Member, String> {
    let mut members = etcd.members();
    members.sort_by_key(|member| !member.is_local(etcd.env.net));
    for member in members.into_iter().filter(|member| member.voter) {
        if etcd.health(&member).await.is_ok() {
            return Ok(member);
        }
    }
    Err("no member is healthy".into())
}

/// Deletes in advance the snapshots that saving another would prune.
pub fn prune_before_saving(fs: &dyn Fs, folder: &Path, kept: usize) -> Result<(), Error> {
    files::create_directory(fs, folder, 0o700)?;
    prunable_before_saving(fs, folder, kept)?.iter().try_for_each(|path| files::remove(fs, path))
}

/// The newest stays until the next one is verified.
fn prunable_before_saving(fs: &dyn Fs, folder: &Path, kept: usize) -> Result<Vec<PathBuf>, Error> {
    Ok(newest_first(fs, folder, None)?.into_iter().skip(kept.saturating_sub(1).max(1)).collect())
}

/// `newest` is kept whatever the clock said when the others were written.
pub fn prune(fs: &dyn Fs, folder: &Path, newest: &Path, kept: usize) -> Result<(), Error> {
    newest_first(fs, folder, Some(newest))?
        .iter()
        .skip(kept)
        .try_for_each(|path| files::remove(fs, path))
}

pub fn newest_first(
    fs: &dyn Fs,
    folder: &Path,
    newest: Option<&Path>,
) -> Result<Vec<PathBuf>, Error> {
    let ours = crate::pattern(r"/\d{6,}-\d{8}-\d{6}-[0-9a-f]{8}\.db$");
    let mut all = files::list(fs, folder)?;
    all.retain(|path| ours.is_match(&path.to_string_lossy()));
    let written = |path: &Path| fs.metadata(path).map(|file| file.modified).ok();
    all.sort_by_key(|path| (Some(&**path) == newest, written(path)));
    all.reverse();
    Ok(all)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use super::*;
    use crate::adapters::ENV;

    const GIB: u64 = 1 << 30;

    #[test]
    fn a_snapshot_must_leave_the_eviction_threshold_and_room_for_etcd_to_double() {
        let verdict = |free, has_etcd| {
            let room = SnapshotSpace {
                folder: "/s".into(),
                free,
                database: GIB,
                copies: 1,
                eviction_threshold: 10 * GIB,
                shares_disk_with_etcd: has_etcd,
            };
            let check = room.check();
            (check.verdict, check.guard)
        };
        assert_eq!(verdict(13 * GIB, true), (Verdict::Pass, None));
        assert_eq!(verdict(12 * GIB, false), (Verdict::Pass, None));
        assert_eq!(verdict(12 * GIB, true), (Verdict::Fail, Some(Guard::Disk)));
        assert_eq!(verdict(11 * GIB, false), (Verdict::Fail, Some(Guard::Disk)));
        assert_eq!(verdict(GIB, false), (Verdict::Fail, None));
    }

    fn ours(folder: &Path, number: u32) -> PathBuf {
        folder.join(format!("00000{number}-20261225-120000-0123abcd.db"))
    }

    #[test]
    fn old_snapshots_are_deleted_before_the_next_is_saved_but_never_the_last() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        (1..=3).for_each(|number| fs::write(ours(folder, number), "").unwrap());
        prune_before_saving(ENV.fs, folder, 3).unwrap();
        assert_eq!(files::list(ENV.fs, folder).unwrap(), [ours(folder, 2), ours(folder, 3)]);
        prune_before_saving(ENV.fs, folder, 1).unwrap();
        assert_eq!(files::list(ENV.fs, folder).unwrap(), [ours(folder, 3)]);
    }

    #[test]
    fn the_newest_snapshots_and_other_peoples_files_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let ours = |number| ours(folder.path(), number);
        let theirs = folder.path().join("before-upgrade.db");
        for path in [theirs.clone(), ours(1), ours(2), ours(3)] {
            fs::write(path, "").unwrap();
        }
        File::open(ours(3)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        prune(ENV.fs, folder.path(), &ours(3), 2).unwrap();
        assert_eq!(files::list(ENV.fs, folder.path()).unwrap(), [ours(2), ours(3), theirs]);
    }
}
