//! What a restore would bring back, and what it would lose.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::Serialize;

use super::Restore;
use crate::checks::health::format_age;
use crate::cluster::etcd::Peer;
use crate::host::{aside, tree};
use crate::list;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RestorePlan {
    /// `None` for this member's own data.
    pub backup: Option<String>,
    /// When the backup was taken, or the snapshot or the member's database was last written.
    pub data_at: Option<Timestamp>,
    pub data_revision: Option<i64>,
    /// The newest that a member still shows.
    pub newest_revision: Option<i64>,
    pub bumps_revision: bool,
    pub waits_for: Vec<String>,
    pub fenced: Vec<String>,
    /// Files that are not as the backup has them. They stay as they are.
    pub changed_files: Vec<PathBuf>,
}

impl Restore<'_> {
    pub fn plan(&self) -> RestorePlan {
        let (fs, node) = (self.context.master.env.fs, &self.context.master.settings.node);
        let description = self.backup.as_ref().map(|it| &it.description);
        let file =
            self.source.as_ref().map_or_else(|| self.member.data().join("snap"), PathBuf::from);
        let written = || tree::walk(fs, &file).ok()?.into_iter().map(|it| it.1.modified).max();
        let own_files =
            self.backup.iter().filter(|it| it.description.node == *node).flat_map(|it| &it.files);
        let changed = own_files.filter(|(path, file)| {
            file.content
                != fs.read(path).ok().or_else(|| aside::read(fs, path).ok().map(Into::into))
        });
        let data_revision = self
            .prepared
            .as_ref()
            .map(|it| it.old_revision)
            .or(self.survey.local().map(|it| it.status.revision));
        let revisions = self.survey.answers.iter().map(|it| it.status.revision);
        RestorePlan {
            backup: description.map(|it| it.id.clone()).or(self.source.clone()),
            data_at: description.map(|it| it.at).or_else(written),
            data_revision,
            newest_revision: revisions.max().filter(|it| Some(*it) >= data_revision),
            bumps_revision: self.bumps_revision,
            waits_for: self.waits_for.iter().map(Peer::label).collect(),
            fenced: self.fenced.iter().map(Peer::label).collect(),
            changed_files: changed.map(|(path, _)| path.clone()).collect(),
        }
    }
}

impl RestorePlan {
    pub fn lines(&self, now: Timestamp) -> Vec<String> {
        let age =
            self.data_at.map(|at| format!("{at:.0}, {} ago", format_age(now.duration_since(at))));
        let age = age.unwrap_or("an unknown time".into());
        let revision =
            self.data_revision.map(|it| format!(", at revision {it}")).unwrap_or_default();
        let (data, lost) = match (&self.backup, self.newest_revision.zip(self.data_revision)) {
            (None, _) => (
                format!("this member's own, last written at {age}"),
                "any write that only other members had".into(),
            ),
            (Some(id), known) => {
                let count =
                    known.map(|(newest, own)| format!(", which is about {} writes", newest - own));
                (
                    format!("the backup {id}, from {age}"),
                    format!("all that was written since then{}", count.unwrap_or_default()),
                )
            }
        };
        let named =
            |label: &str, items: String| (!items.is_empty()).then(|| format!("{label}{items}"));
        let lines = [
            Some(format!("The data is {data}{revision}.")),
            Some(format!("This loses {lost}.")),
            Some("The control plane stops here. etcd's old data is set aside, and not deleted.".into()),
            named("It waits for `quorate etcd rejoin` to stop the member on: ", list(&self.waits_for)),
            named("You declare that no client can reach: ", list(&self.fenced)),
            named("These files have changed since the backup, and stay as they are: ", list(self.changed_files.iter().map(|it| it.display()))),
            (!self.bumps_revision).then(|| "The revision is not bumped, so restart every kubelet and controller afterwards.".into()),
        ];
        lines.into_iter().flatten().collect()
    }
}
