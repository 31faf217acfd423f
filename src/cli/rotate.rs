//! `rotate`: replaces the encryption key or the service-account signing key on every master.

use clap::Subcommand;
use serde_json::json;

use super::failure::Failure;
use super::output::{Exit, Report};
use super::rollout::ProcedureArgs;
use super::rollout::start::{self, Request};
use crate::change::Guard;
use crate::list;
use crate::observe::master::Master;
use crate::operations::encryption::{retired, rotation};
use crate::operations::signing_key::{self, users::OldKeyUsers};
use crate::protocol::rollout::Procedure;
use crate::protocol::run::event::{Cause, Fault};

const MAX_LISTED: usize = 10;

#[derive(Debug, Subcommand)]
pub enum RotateCommand {
    /// Encrypt Secrets with a new key, rewrite them all, and retire the old key
    EncryptionKey(ProcedureArgs),
    /// Sign service-account tokens with a new key, and go on accepting the old one
    ServiceAccountKey {
        /// Stop accepting the old key; with --dry-run, show what still uses it
        #[arg(long)]
        drop_old: bool,
        #[command(flatten)]
        args: ProcedureArgs,
    },
}

fn refusal(message: String) -> Failure {
    Fault::new(Cause::Refused, message).into()
}

pub async fn rotate(master: &Master, command: RotateCommand) -> Result<Report, Failure> {
    match command {
        RotateCommand::EncryptionKey(args) => encryption_key(master, &args).await,
        RotateCommand::ServiceAccountKey { drop_old: false, args } => sign(master, &args).await,
        RotateCommand::ServiceAccountKey { drop_old: true, args } => drop_old(master, &args).await,
    }
}

async fn encryption_key(master: &Master, args: &ProcedureArgs) -> Result<Report, Failure> {
    let report = match start::resume(master, |it| it.change == rotation::CHANGE, args).await? {
        Some(report) => report,
        None => {
            let set = rotation::change(master).await.map_err(refusal)?.into();
            start::start(master, &Request::Set { set, prune: false }, &args.options, args.progress)
                .await?
        }
    };
    Ok(match report.is_done() {
        true => report.with_appended_text(&format!(
            "Every master has the new key, and all retired ones, in {}.\n\
             Run `quorate etcd backup` now. A snapshot is of no use without those keys.\n",
            retired::FOLDER
        )),
        false => report,
    })
}

async fn sign(master: &Master, args: &ProcedureArgs) -> Result<Report, Failure> {
    let report = start::procedure(master, Procedure::RotateSigningKey, args).await?;
    if !report.is_done() {
        return Ok(report);
    }
    let users = OldKeyUsers::find(master).await;
    let text = match &users {
        Ok(users) if users.is_empty() => "Nothing in the cluster still uses the old key.".into(),
        Ok(users) => describe(users),
        Err(reason) => format!("What still uses the old key could not be listed: {reason}"),
    };
    Ok(report.with_field("oldKeyUsers", json!(users.ok())).with_appended_text(&format!(
        "{text}\nTokens that were copied out of the cluster cannot be listed. Once those are \
         replaced too, run `quorate rotate service-account-key --drop-old`.\n"
    )))
}

async fn drop_old(master: &Master, args: &ProcedureArgs) -> Result<Report, Failure> {
    let (procedure, state) = (Procedure::DropOldSigningKeys, master.cluster_state().await?);
    if let Some(report) =
        start::resume(master, |it| it.procedure.as_ref() == Some(&procedure), args).await?
    {
        return Ok(report);
    }
    let behind =
        state.agents.iter().filter(|it| it.etcd_only && it.key_id != Some(state.key_id.clone()));
    if let hosts @ [_, ..] = &Vec::from_iter(behind.map(|agent| &agent.node))[..] {
        return Err(refusal(format!(
            "{} could no longer read quorate's records, which the old key seals\n\
             Run `quorate etcd share-key | ssh HOST sudo quorate etcd install-key` for each first.",
            list(hosts)
        )));
    }
    let is_accepted = args.options.accept.contains(&Guard::Tokens);
    if !is_accepted && !signing_key::old_key_ids(master).map_err(refusal)?.is_empty() {
        let users = OldKeyUsers::find(master).await.map_err(refusal)?;
        if !users.is_empty() {
            let message = format!(
                "the old key is still in use\n{}\nTo drop it anyway, pass --accept tokens.\n\
                 Nothing was changed.",
                describe(&users)
            );
            let report = Report::new("Error", json!({"oldKeyUsers": users}), String::new());
            return Ok(report.with_error(Exit::Refused, message));
        }
    }
    start::procedure(master, procedure, args).await
}

fn describe(users: &OldKeyUsers) -> String {
    let names = |all: &[String]| match all.len().saturating_sub(MAX_LISTED) {
        0 => list(all),
        more => format!("{} and {more} more", list(&all[..MAX_LISTED])),
    };
    let secrets = (!users.secrets.is_empty()).then(|| {
        format!(
            "These Secrets hold a token of the old key: {}.\n\
             To have one filled again, run `kubectl patch secret NAME -p '{{\"data\":{{\"token\":null}}}}'`.",
            names(&users.secrets)
        )
    });
    let pods = users.pods_renewed_by.map(|at| {
        format!("These pods may hold a token of the old key until {at:.0}: {}.", names(&users.pods))
    });
    let stale = (users.stale_token_requests > 0).then(|| {
        format!(
            "{} requests came from pods that never reread their token. The audit log marks them \
             with `stale-token`; restart those pods.",
            users.stale_token_requests
        )
    });
    Vec::from_iter([secrets, pods, stale].into_iter().flatten()).join("\n")
}
