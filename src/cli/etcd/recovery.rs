//! `etcd rejoin`, `etcd remove` and `etcd restore`. They run in this process, which outlives its SSH
//! connection.

use std::path::PathBuf;

use serde_json::json;

use crate::cli::args::{RejoinArgs, RestoreArgs, RestoreGuard, WaitArgs};
use crate::cli::failure::Failure;
use crate::cli::operator::Operator;
use crate::cli::output::{Exit, Report};
use crate::cli::progress::Progress;
use crate::cluster::etcd::Peer;
use crate::journal::etcd::recovery::{Procedure, Recovery};
use crate::journal::store::LocalLock;
use crate::list;
use crate::observe::master::Master;
use crate::operations::etcd::Context;
use crate::operations::etcd::rejoin::{self, Rejoin};
use crate::operations::etcd::remove::Removal;
use crate::operations::etcd::restore::{self, Begun, Restore};
use crate::operations::request::await_local_lock;
use crate::protocol::run::event::Fault;

struct Session<'a> {
    master: &'a Master,
    operator: Operator,
    progress: Progress,
    waiting: &'a WaitArgs,
    _local_lock: LocalLock,
}

impl<'a> Session<'a> {
    async fn open(master: &'a Master, waiting: &'a WaitArgs) -> Result<Self, Failure> {
        let (operator, progress) =
            (Operator::for_procedure(master.env, waiting.yes)?, Progress::new(master.env));
        let _local_lock =
            await_local_lock(master, waiting.wait, &progress, &operator.cancelled).await?;
        Ok(Self { master, operator, progress, waiting, _local_lock })
    }

    fn context(&self) -> Context<'_> {
        Context::new(
            self.master,
            &self.progress,
            self.operator.cancelled.clone(),
            self.waiting.wait,
        )
    }

    async fn confirm(
        &self,
        heading: &str,
        lines: &[String],
        question: &str,
    ) -> Result<(), Failure> {
        self.master.env.terminal.tell(&paragraph(heading, lines));
        self.operator.confirm(question).await
    }

    /// A failure that leaves the procedure open needs a person.
    fn failure(&self, fault: Fault) -> Failure {
        match Recovery::unfinished(self.master.env.fs, &self.master.settings.state_dir) {
            Some(open) => Failure::new(
                Exit::NeedsPerson,
                format!("{}\nTo go on, run `{}` here.", fault.message, open.command),
            ),
            None => fault.into(),
        }
    }
}

fn paragraph(heading: &str, lines: &[String]) -> String {
    format!("{heading}\n{}", String::from_iter(lines.iter().map(|line| format!("  {line}\n"))))
}

fn old_data_lines(paths: &[PathBuf]) -> String {
    paths
        .iter()
        .map(|path| {
            format!("old data is in {}; delete it when you no longer need it\n", path.display())
        })
        .collect()
}

pub async fn rejoin(master: &Master, args: RejoinArgs) -> Result<Report, Failure> {
    let (session, node) = (Session::open(master, &args.waiting).await?, &master.settings.node);
    let (context, options) = (
        session.context(),
        rejoin::Options { peers: args.peer, awaits_restore: args.wait_for_restore },
    );
    let report = |changed: bool, old_data: &[PathBuf], text| {
        Report::new("Rejoin", json!({"node": node, "changed": changed, "oldData": old_data}), text)
    };
    let unchanged = || {
        let text = "nothing to do: the member serves, and no member that it knows has other data\n\
            If it should know more members, name one with --peer. To wait for a restore, pass --wait-for-restore.\n";
        Ok(report(false, &[], text.into()))
    };
    let Some(mut rejoin) = Box::pin(Rejoin::plan(&context, options)).await? else {
        return unchanged();
    };
    session
        .confirm(&format!("the rejoin of etcd on {node}"), &rejoin.describe(), "Rejoin?")
        .await?;
    if !Box::pin(rejoin.run()).await.map_err(|fault| session.failure(fault))? {
        return unchanged();
    }
    let old_data = rejoin.old_data();
    Ok(report(
        true,
        &old_data,
        format!("etcd on {node} is a voter again\n{}", old_data_lines(&old_data)),
    ))
}

pub async fn remove(master: &Master, name: &str, waiting: &WaitArgs) -> Result<Report, Failure> {
    let session = Session::open(master, waiting).await?;
    let context = session.context();
    let removal = Box::pin(Removal::plan(&context, name)).await?;
    let report = |changed: bool, text| {
        Report::new("MemberRemoval", json!({"member": name, "changed": changed}), text)
    };
    match &removal.member {
        Some(member) => {
            session
                .operator
                .confirm(&format!("Remove the member {} from etcd?", member.label()))
                .await?
        }
        None if removal.is_resumed => {}
        None if removal.is_done().await? => {
            return Ok(report(false, format!("nothing to do: {name} has been removed\n")));
        }
        None => {
            let members = list(removal.members.iter().map(Peer::label));
            return Err(Failure::new(
                Exit::Usage,
                format!("etcd has no member {name}; it has {members}"),
            ));
        }
    }
    Box::pin(removal.run()).await.map_err(|fault| session.failure(fault))?;
    Ok(report(true, format!("{name} is no longer a member of etcd\n")))
}

pub async fn restore(master: &Master, args: RestoreArgs) -> Result<Report, Failure> {
    let waiting = WaitArgs { yes: args.waiting.yes || args.dry_run, ..args.waiting };
    let (session, node) = (Session::open(master, &waiting).await?, &master.settings.node);
    let options = restore::Options {
        backup: args.backup,
        identity: args.identity,
        fenced: args.fenced,
        peers: args.peer,
        accepts_old_revision: args.accept.contains(&RestoreGuard::OldRevision),
        accepts_unknown_cluster: args.accept.contains(&RestoreGuard::UnknownCluster),
        again: args.again,
    };
    let (context, heading) = (session.context(), format!("the restore of etcd on {node}"));
    if args.dry_run && context.load()?.is_some_and(|it| it.installs().is_some()) {
        return Err(Failure::new(Exit::Refused, context.unfinished()));
    }
    let (mut restore, stage) = match Box::pin(Restore::begin(&context, &options)).await? {
        Begun::Done => {
            let again = if options.backup.is_some() {
                "To restore it once more, pass --again.\n"
            } else {
                ""
            };
            let text = format!(
                "nothing to do: etcd serves, and was restored here from that data\n{again}"
            );
            return Ok(Report::new("Restore", json!({"node": node, "changed": false}), text));
        }
        Begun::Open(restore, stage) => (restore, stage),
    };
    let plan = match stage {
        restore::Stage::Installing { .. } => {
            session.operator.confirm("Finish the restore that was interrupted?").await?;
            None
        }
        restore::Stage::Planned(..) => {
            let plan = restore.plan();
            let lines = plan.lines(master.env.now());
            if args.dry_run {
                return Ok(Report::new(
                    "RestorePlan",
                    json!({"node": node, "plan": plan}),
                    paragraph(&heading, &lines),
                ));
            }
            session.confirm(&heading, &lines, "Restore?").await?;
            Some(plan)
        }
    };
    Box::pin(restore.run(stage)).await.map_err(|fault| match restore.was_undone {
        true => {
            let advice = "Nothing was restored. Any master on which `rejoin` has stopped the member still waits.";
            Failure::new(Exit::RolledBack, format!("{}\n{advice}", fault.message))
        }
        false => session.failure(fault),
    })?;
    let (old_data, (revision, keys)) = (restore.old_data(), restore.restored().unzip());
    let text = format!(
        "etcd is restored on {node}. Each other master joins it with `quorate etcd rejoin`.\n{}",
        old_data_lines(&old_data)
    );
    let json = json!({"node": node, "changed": true, "plan": plan, "revision": revision, "keys": keys, "oldData": old_data});
    Ok(Report::new("Restore", json, text))
}

/// For `recover`, which the lock's advice names. `None` if nothing is open.
pub async fn resume(master: &Master, waiting: WaitArgs) -> Option<Result<Report, Failure>> {
    let (fs, state_dir) = (master.env.fs, &master.settings.state_dir);
    let open = Recovery::unfinished(fs, state_dir)?;
    Some(match Recovery::load(fs, state_dir).ok().flatten().map(|it| it.procedure) {
        Some(Procedure::Remove { member }) => Box::pin(remove(master, &member, &waiting)).await,
        Some(Procedure::Rejoin { .. } | Procedure::Replaced { .. }) => {
            Box::pin(rejoin(
                master,
                RejoinArgs { peer: Vec::new(), wait_for_restore: false, waiting },
            ))
            .await
        }
        // It may need the operator's key, and a new word on who is fenced.
        Some(Procedure::Restore { .. }) | None => {
            Err(Failure::new(Exit::Refused, open.to_string()))
        }
    })
}
