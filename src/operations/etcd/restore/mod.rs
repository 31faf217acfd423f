//! Starting a new cluster of one member, from a backup or from this member's own data. The other
//! masters then rejoin it.

mod data;
mod install;
mod plan;
mod records;
mod source;

use std::path::PathBuf;

use data::{Origin, Prepared};

use super::Context;
use super::backup::archive::Contents;
use super::local_member::LocalMember;
use super::scratch::Scratch;
use super::survey::{self, Answer, Survey};
use super::tools::Tools;
use crate::cluster::etcd::Peer;
use crate::host::tree;
use crate::journal::etcd::recovery::{Procedure, Recovery, Stopped};
use crate::list;
use crate::protocol::run::event::Fault;

#[derive(Default)]
pub struct Options {
    /// An id, a path or a URL. With none, the data is this member's own.
    pub backup: Option<String>,
    pub identity: Option<PathBuf>,
    pub fenced: Vec<String>,
    /// Hosts with a member that this master may not know of.
    pub peers: Vec<String>,
    pub accepts_old_revision: bool,
    pub accepts_unknown_cluster: bool,
    /// Whether to restore a backup that the cluster was already restored from.
    pub again: bool,
}

pub enum Begun<'a> {
    /// etcd serves, and was restored here from the same data.
    Done,
    Open(Box<Restore<'a>>, Stage),
}

/// Where `run` starts from.
pub enum Stage {
    Planned(Box<Scratch>, Tools),
    /// An earlier command got past the point at which every old member had stopped.
    Installing {
        cluster_id: u64,
    },
}

pub struct Restore<'a> {
    context: &'a Context<'a>,
    member: LocalMember,
    survey: Survey,
    source: Option<String>,
    recovery: Recovery,
    backup: Option<Contents>,
    prepared: Option<Prepared>,
    bumps_revision: bool,
    waits_for: Vec<Peer>,
    fenced: Vec<Peer>,
    /// It failed after it had stopped the control plane, and has started that again.
    pub was_undone: bool,
}

impl<'a> Restore<'a> {
    /// It stops nothing. A backup is restored in a scratch folder here, so that a bad one is refused.
    pub async fn begin(context: &'a Context<'a>, options: &Options) -> Result<Begun<'a>, Fault> {
        let (master, open) = (context.master, context.load()?);
        let (member, source) =
            (LocalMember::find(master).await?, options.backup.as_deref().map(source::name));
        let mut hearsay = survey::hearsay(master, &member, &options.peers).await?;
        let procedure = match open.as_ref().map(|it| &it.procedure) {
            Some(same @ Procedure::Restore { source: open, .. })
                if *open == source && !options.again =>
            {
                same.clone()
            }
            Some(Procedure::Restore { cluster_id: Some(_), .. }) if !options.again => {
                return Err(Fault::refusal(
                    context.unfinished() + "\nTo give that up for other data, pass --again.",
                ));
            }
            _ => Procedure::Restore { source: source.clone(), cluster_id: None },
        };
        let is_open = open.is_some();
        // What another procedure has stopped is not this one's to start again.
        let stopped = open.map(|Recovery { procedure, stopped }| Stopped {
            for_restore: stopped.for_restore
                || stopped.member && !matches!(procedure, Procedure::Restore { .. }),
            ..stopped
        });
        let mut restore = Box::new(Self {
            context,
            survey: Survey::take(master, &hearsay).await?,
            member,
            source,
            recovery: Recovery { procedure, stopped: stopped.unwrap_or_default() },
            backup: None,
            prepared: None,
            bumps_revision: true,
            waits_for: Vec::new(),
            fenced: Vec::new(),
            was_undone: false,
        });
        restore.member.require_unexpired_certificates()?;
        if let Some(cluster_id) = restore.recovery.installs() {
            return match restore.survey.restored_other_than(cluster_id) {
                Some(node) => Err(Fault::refusal(format!(
                    "etcd has since been restored on {node}\nRun `quorate etcd rejoin` here."
                ))),
                None => Ok(Begun::Open(restore, Stage::Installing { cluster_id })),
            };
        } else if !is_open && !options.again && restore.is_done() {
            return Ok(Begun::Done);
        }
        let stage = Box::pin(restore.check_data(options, is_open)).await?;
        hearsay.extend(restore.backup.iter().flat_map(|it| it.description.members.clone()));
        // A guess must not hide what the backup knows of the same member.
        hearsay.sort_by_key(|peer| peer.id == 0);
        restore.choose_members(&hearsay, options)?;
        Ok(Begun::Open(restore, stage))
    }

    fn is_done(&self) -> bool {
        let marker = self.survey.serving().find(|it| it.is_local).and_then(Answer::marker);
        marker.is_some_and(|it| {
            it.source == self.source && it.node == self.context.master.settings.node
        })
    }

    async fn check_data(&mut self, options: &Options, is_open: bool) -> Result<Stage, Fault> {
        let (context, master) = (self.context, self.context.master);
        if options.backup.is_none() {
            self.require_best_survivor(is_open)?;
        }
        self.member.create_data_dir()?;
        // The scratch folder is about to lose the data that an earlier restore would install.
        if let Some(open) = context.load()?.filter(|it| it.installs().is_some()) {
            context.save(&Recovery { procedure: self.recovery.procedure.clone(), ..open })?;
        }
        let scratch = Scratch::create(master.env, self.member.scratch())?;
        let tools =
            Tools::find(master, Some(&self.member), options.backup.is_none(), &scratch.folder)
                .await;
        let tools = tools.map_err(Fault::refusal)?;
        self.bumps_revision = tools.can_bump_revision;
        if !tools.can_bump_revision && !options.accepts_old_revision {
            return Err(Fault::refusal(
                "this etcd's tools cannot bump the revision, so clients would keep what they have cached\n\
                 Put an etcdutl of 3.5.10 or later in /usr/local/bin. Or pass `--accept old-revision`, and \
                 restart every kubelet and controller afterwards.",
            ));
        }
        if let Some(given) = &options.backup {
            let bad = |reason| Fault::refusal(format!("cannot restore {given}: {reason}"));
            let unpack = source::unpack(
                master,
                &self.survey.keys,
                given,
                options.identity.as_deref(),
                &scratch,
            );
            let backup =
                context.step("read the backup", async { unpack.await.map_err(bad) }).await?;
            let plain =
                Origin::Snapshot { accepts_unknown_cluster: options.accepts_unknown_cluster };
            let origin = backup.as_ref().map_or(plain, Origin::Backup);
            let prepare = async { self.prepare(&scratch, &tools, origin).await.map_err(bad) };
            let prepared =
                context.step("restore it in a scratch directory, and read it", prepare).await?;
            (self.backup, self.prepared) = (backup, Some(prepared));
        }
        Ok(Stage::Planned(Box::new(scratch), tools))
    }

    /// With `is_open`, this member may serve alone, as an earlier restore has left it.
    fn require_best_survivor(&self, is_open: bool) -> Result<(), Fault> {
        let (fs, data) = (self.context.master.env.fs, self.member.data());
        if !fs.is_file(&data.join("snap/db")) {
            return Err(Fault::refusal(format!("{} has no data to restore from", data.display())));
        } else if self
            .survey
            .serving()
            .any(|it| !(it.status.has_corrupt_alarm || it.is_local && is_open))
        {
            return Err(Fault::refusal(
                "etcd has quorum, so --from-member could only lose writes\nRun `quorate etcd rejoin` on a \
                 master whose member is broken.",
            ));
        }
        self.survey
            .local()
            .map_or(Ok(()), |own| self.require_none_newer(own.status.revision))
            .map_err(Fault::refusal)?;
        source::require_room(fs, &data, tree::walk(fs, &data)?.iter().map(|it| it.1.len).sum())
            .map_err(Fault::refusal)
    }

    fn require_none_newer(&self, revision: i64) -> Result<(), String> {
        let newer =
            self.survey.answers.iter().find(|it| !it.is_local && it.status.revision > revision);
        newer.map_or(Ok(()), |newer| {
            let (name, theirs) = (newer.label(), newer.status.revision);
            Err(format!("{name} has newer data, at revision {theirs}\nRun this there. If its data is damaged, stop that member first."))
        })
    }

    fn choose_members(&mut self, hearsay: &[Peer], options: &Options) -> Result<(), Fault> {
        let Survey { answers, known, .. } = &self.survey;
        let is_listed = answers.iter().any(|it| !it.members.is_empty())
            || known.is_some()
            || self.backup.is_some();
        if !is_listed
            && options.peers.is_empty()
            && self.context.master.store.cached_members().is_empty()
        {
            return Err(Fault::refusal(
                "this master does not know who etcd's members were\nName the host of each with --peer.",
            ));
        }
        let identity =
            self.prepared.as_ref().map(|it| &it.identity).filter(|_| options.peers.is_empty());
        let others = self.survey.members_to_stop(&self.member.peer, hearsay, identity);
        if let Some(name) =
            options.fenced.iter().find(|name| !others.iter().any(|it| it.is_called(name)))
        {
            let known = list(others.iter().map(Peer::label));
            return Err(Fault::refusal(format!(
                "--fenced {name} names none of the other members, which are: {known}"
            )));
        }
        (self.fenced, self.waits_for) =
            others.into_iter().partition(|it| options.fenced.iter().any(|name| it.is_called(name)));
        // What this master can reach, a client can reach too.
        let answering =
            |peer: &&Peer| answers.iter().filter_map(Answer::peer).any(|it| it.is_same_as(peer));
        self.fenced.iter().find(answering).map_or(Ok(()), |peer| {
            Err(Fault::refusal(format!(
                "{} answers, so it is not fenced\nRun `quorate etcd rejoin` there instead.",
                peer.label()
            )))
        })
    }

    pub fn old_data(&self) -> Vec<PathBuf> {
        self.member.old_data()
    }

    /// The revision and the number of keys that the restored cluster began with, if this command
    /// made its data.
    pub fn restored(&self) -> Option<(i64, i64)> {
        self.prepared.as_ref().map(|it| (it.revision, it.keys))
    }
}
