//! Stopping the old cluster, and starting the restored one in its place.

use tokio::time::Instant;

use super::data::Origin;
use super::{Restore, Stage};
use crate::cluster::etcd::Peer;
use crate::host::{files, tree};
use crate::journal::etcd::recovery::Procedure;
use crate::list;
use crate::operations::etcd::handshake::Announcement;
use crate::operations::etcd::scratch::{RESTORED, Scratch};
use crate::operations::etcd::survey::{self, Survey};
use crate::operations::etcd::tools::Tools;
use crate::operations::etcd::{explain, failure};
use crate::protocol::lock::record_override;
use crate::protocol::records::ClusterState;
use crate::protocol::run::event::Fault;

const UNCHECKED_KEYS: &str = "this host has no apiserver; if the encryption key was rotated since, \
    run `quorate rotate encryption-key --reinstate` on each master that has no member of etcd";

impl Restore<'_> {
    pub async fn run(&mut self, stage: Stage) -> Result<(), Fault> {
        let context = self.context;
        let cluster_id = match stage {
            // The command that was killed may not have synced it.
            Stage::Installing { cluster_id } => {
                context.save(&self.recovery).map(|()| cluster_id)?
            }
            Stage::Planned(scratch, tools) => {
                context.check_interrupt()?;
                match Box::pin(self.stop_old_cluster(*scratch, &tools)).await {
                    Ok(cluster_id) => cluster_id,
                    Err(fault) => return self.undo().await.and(Err(fault)),
                }
            }
        };
        context
            .step(
                "set the old data aside, and start etcd on the restored data",
                self.start(cluster_id),
            )
            .await?;
        context
            .step("end the work that the restored records describe", self.confirm_records())
            .await?;
        context.reinstate_keys(&self.client()?).await?;
        if context.master.profile().etcd_only && self.source.is_some() {
            context.log.note(UNCHECKED_KEYS);
        }
        let works = context.start_api(&self.recovery.stopped).await?;
        self.remember().await?;
        context.end().and(works)
    }

    /// Returns the restored cluster's id.
    async fn stop_old_cluster(
        &mut self,
        mut scratch: Scratch,
        tools: &Tools,
    ) -> Result<u64, Fault> {
        let context = self.context;
        context
            .step(
                "stop the control plane here",
                context.stop(&self.member, &mut self.recovery, true),
            )
            .await?;
        let prepared = match self.prepared.clone() {
            Some(prepared) => prepared,
            None => {
                let prepare = async {
                    let revision = self.snapshot_own_data(&scratch, tools).await?;
                    self.prepare(&scratch, tools, Origin::Member { revision }).await
                };
                let bad = |reason| {
                    failure(format!(
                        "cannot restore from {}: {reason}",
                        self.member.data().display()
                    ))
                };
                context
                    .step("restore this member's data in a scratch directory", async {
                        prepare.await.map_err(bad)
                    })
                    .await?
            }
        };
        if !self.waits_for.is_empty() {
            context
                .step("wait until the other members have stopped", self.await_promises())
                .await?;
        }
        scratch.keep();
        let cluster_id = self.prepared.insert(prepared).cluster_id;
        self.recovery.procedure =
            Procedure::Restore { source: self.source.clone(), cluster_id: Some(cluster_id) };
        self.recovery.stopped.for_restore = true;
        context.save(&self.recovery).map(|()| cluster_id)
    }

    async fn await_promises(&self) -> Result<(), Fault> {
        let (context, announcement) = (self.context, Announcement::new(&self.survey.keys));
        let own =
            self.member.peer.socket.ok_or_else(|| failure("this member has no peer address"))?;
        let listen = async || Announcement::listen(context.master.env, own).await;
        let listener = context.retry(context.master.settings.timeouts.cluster, listen).await?;
        let (began, has_stopped) = (Instant::now(), |peer: &&Peer| {
            peer.socket.is_some_and(|it| announcement.has_stopped(it))
        });
        let wait = async {
            loop {
                let running =
                    Vec::from_iter(self.waits_for.iter().filter(|peer| !has_stopped(peer)));
                let Some(first) = running.first() else { return Ok(()) };
                let reason = format!(
                    "waiting for `quorate etcd rejoin` on {}\nFor a master that is off or gone, run this again with `--fenced {}`.",
                    list(running.iter().map(|peer| peer.label())),
                    first.member.name
                );
                context.keep_waiting(began, &reason).await?;
            }
        };
        tokio::select! {
            biased;
            never = announcement.serve(listener) => match never {},
            result = wait => result,
        }
    }

    /// Starts the old member again, unless a restore or a rejoin had already given up on it.
    async fn undo(&mut self) -> Result<(), Fault> {
        let (context, stopped) = (self.context, &self.recovery.stopped);
        if stopped.for_restore {
            return Ok(());
        }
        let start = async {
            context.start_member(&self.member).await?;
            context.start_the_rest(stopped).await
        };
        context.step("start the control plane again, on its old data", start).await?;
        self.was_undone = true;
        context.end()
    }

    async fn start(&self, cluster_id: u64) -> Result<(), Fault> {
        let (context, fs) = (self.context, self.context.master.env.fs);
        let scratch = self.member.scratch();
        let restored = scratch.join(RESTORED).join("member");
        if fs.exists(&restored) {
            self.member.set_data_aside()?;
            files::rename(fs, &restored, &self.member.data())?;
        } else if !fs.exists(&self.member.data()) {
            return Err(failure("the restored data is gone; run this again with --again"));
        }
        tree::remove(fs, &scratch)?;
        context.start_member(&self.member).await?;
        let (own, etcd) = (&self.member.peer.member, self.client()?);
        let serves = async || match etcd.status(own).await?.cluster == cluster_id {
            true => etcd.health(own).await,
            false => Err("etcd serves other data than was restored".into()),
        };
        context.retry(context.master.settings.timeouts.verify, serves).await
    }

    fn client(&self) -> Result<std::rc::Rc<crate::cluster::etcd::Etcd>, Fault> {
        survey::client(
            self.context.master,
            vec![self.member.peer.member.endpoint.clone()],
            Vec::new(),
        )
    }

    /// Records that this master cannot read cannot act either, so they do not hold the restore up.
    async fn confirm_records(&self) -> Result<(), Fault> {
        let (context, master) = (self.context, self.context.master.with_etcd(self.client()?));
        let record = context
            .record_of("etcd-restore", self.source.clone().unwrap_or("from its own member".into()));
        let confirm = async || {
            let confirmed = async {
                let store = master.state_store().await?;
                store.confirm_restore().await?;
                store.update(|state: &ClusterState| (record_override(state, &record), ())).await
            };
            match confirmed.await {
                Err(error) if error.is_refusal() => {
                    context.log.note(&explain(error));
                    Ok(())
                }
                other => other.map_err(explain),
            }
        };
        context.retry(master.settings.timeouts.cluster, confirm).await
    }

    /// The members that are about to rejoin stay on the list, so that the next restore waits for them
    /// even if no agent keeps the list current.
    async fn remember(&self) -> Result<(), Fault> {
        let master = self.context.master;
        let before = self.survey.known.iter().flat_map(|it| &it.members).chain(&self.waits_for);
        let expected = before.filter(|peer| !self.fenced.iter().any(|it| it.is_same_as(peer)));
        Survey::take(master, &[]).await?.remember_with(master, expected)
    }
}
