//! The names of etcd's backups, and which of them are kept.

use std::fmt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use crate::host::{Error, files};
use crate::ports::{Env, Fs};

const TIME: &str = "%Y%m%d-%H%M%S";
pub const PROVEN: &str = ".tar";
pub const UNPROVEN: &str = ".unproven";
pub const ENCRYPTED: &str = ".tar.age";

/// It is written as `20270101-064416-1f0c9a2e-m1`, and sorts by time.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct BackupId {
    pub at: Timestamp,
    /// Keeps apart the backups of clusters that share a bucket and their masters' names.
    pub cluster: String,
    pub node: String,
}

#[derive(Debug, Clone)]
pub struct LocalBackup {
    pub id: BackupId,
    pub path: PathBuf,
    pub is_proven: bool,
}

impl BackupId {
    pub fn parse(text: &str) -> Option<Self> {
        let parts = crate::pattern(r"^(\d{8}-\d{6})-([0-9a-f]{8})-([^/]+)$").captures(text)?;
        let at = TimeZone::UTC.to_timestamp(DateTime::strptime(TIME, &parts[1]).ok()?).ok()?;
        Some(Self { at, cluster: parts[2].into(), node: parts[3].into() })
    }

    /// Of the backups that this master took of this cluster, those beyond the newest `keep`. This one
    /// counts as the newest, whatever the clock said for the others.
    pub fn surplus<'a>(&self, all: impl Iterator<Item = &'a Self>, keep: usize) -> Vec<&'a Self> {
        let is_own = |it: &&Self| (&it.cluster, &it.node) == (&self.cluster, &self.node);
        let mut own = Vec::from_iter(all.filter(is_own));
        own.sort_by_key(|it| (*it == self, it.at));
        own.truncate(own.len().saturating_sub(keep.max(1)));
        own
    }
}

impl fmt::Display for BackupId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}-{}", self.at.strftime(TIME), self.cluster, self.node)
    }
}

/// Oldest first.
pub fn list(fs: &dyn Fs, directory: &Path) -> Result<Vec<LocalBackup>, Error> {
    let read = |path: PathBuf| {
        let name = path.file_name()?.to_str()?;
        let proven = name.strip_suffix(PROVEN);
        let id = BackupId::parse(proven.or(name.strip_suffix(UNPROVEN))?)?;
        Some(LocalBackup { id, is_proven: proven.is_some(), path })
    };
    Ok(files::list(fs, directory)?.into_iter().filter_map(read).collect())
}

/// When the newest proven backup was taken. One that is dated in the future has no known age.
pub fn last_proven(env: Env, directory: &Path) -> Option<Timestamp> {
    let proven = list(env.fs, directory).ok()?.into_iter().filter(|it| it.is_proven);
    proven.map(|it| it.id.at).filter(|at| *at <= env.now()).max()
}

/// Keeps `keep` proven backups. An unproven one stays until `newest` has been saved.
pub fn prune(fs: &dyn Fs, directory: &Path, newest: &BackupId, keep: usize) -> Result<(), Error> {
    let all = list(fs, directory)?;
    let is_saved = all.iter().any(|it| it.id == *newest);
    let (proven, unproven): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| it.is_proven);
    let surplus = newest.surplus(proven.iter().map(|it| &it.id), keep);
    let old = proven.iter().filter(|it| surplus.contains(&&it.id));
    old.chain(unproven.iter().filter(|it| is_saved && it.id != *newest))
        .try_for_each(|it| files::remove(fs, &it.path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retention_keeps_the_new_backup_whatever_the_clock_said_and_those_of_other_masters_and_clusters()
     {
        let names = [
            "20270101-000000-aaaaaaaa-m-1.example",
            "20260101-000000-aaaaaaaa-m-1.example",
            "20990101-000000-aaaaaaaa-m-1.example",
            "20200101-000000-aaaaaaaa-m2",
            "20200101-000000-bbbbbbbb-m-1.example",
        ];
        let all = names.map(|name| BackupId::parse(name).unwrap());
        let surplus =
            |keep| Vec::from_iter(all[0].surplus(all.iter(), keep).iter().map(ToString::to_string));
        assert_eq!(surplus(3), [""; 0]);
        assert_eq!(surplus(2), [names[1]]);
        assert_eq!(surplus(1), [names[1], names[2]]);
    }
}
