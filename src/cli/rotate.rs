//! `rotate`: replaces the encryption key or the service-account signing key on every master.

use clap::Subcommand;
use serde_json::json;

use super::failure::Failure;
use super::output::{Exit, Report};
use super::rollout::ProcedureArgs;
use super::rollout::start::{self, Request};
use super::session::CliSession;
use crate::change::Guard;
use crate::list;
use crate::observe::master::Master;
use crate::operations::encryption::retired::{self, Reinstated};
use crate::operations::encryption::rotation;
use crate::operations::signing_key::{self, users::OldKeyUsers};
use crate::protocol::rollout::Procedure;
use crate::protocol::run::event::Fault;

const MAX_LISTED: usize = 10;
const NOT_LISTED: &str = "What still uses the old key could not be listed";

#[derive(Debug, Subcommand)]
pub enum RotateCommand {
    /// Encrypt Secrets with a new key, rewrite them all, and retire the old key
    EncryptionKey {
        /// Only put back, on this master, the retired keys that restored data needs
        #[arg(long)]
        reinstate: bool,
        #[command(flatten)]
        args: ProcedureArgs,
    },
    /// Sign service-account tokens with a new key, and go on accepting the old one
    ServiceAccountKey {
        /// Stop accepting the old key; with --dry-run, show what still uses it
        #[arg(long)]
        drop_old: bool,
        #[command(flatten)]
        args: ProcedureArgs,
    },
}

pub async fn rotate(master: &Master, command: RotateCommand) -> Result<Report, Failure> {
    match command {
        RotateCommand::EncryptionKey { reinstate: false, args } => {
            encryption_key(master, &args).await
        }
        RotateCommand::EncryptionKey { reinstate: true, args } => reinstate(master, &args).await,
        RotateCommand::ServiceAccountKey { drop_old: false, args } => sign(master, &args).await,
        RotateCommand::ServiceAccountKey { drop_old: true, args } => drop_old(master, &args).await,
    }
}

async fn encryption_key(master: &Master, args: &ProcedureArgs) -> Result<Report, Failure> {
    let report = match start::resume(master, |it| it.change == rotation::CHANGE, args).await? {
        Some(report) => report,
        None => {
            let set = rotation::change(master).await.map_err(Fault::refusal)?.into();
            let profile = master.profile();
            if !profile.installer.kubeadm_config && profile.template.is_none() {
                master.env.terminal.tell(
                    "note: your installer must keep --encryption-provider-config and its volume, \
                     or no Secret can be read after its next run; see `quorate export --help`\n",
                );
            }
            start::start(master, &Request::Set { set, prune: false }, &args.options, args.progress)
                .await?
        }
    };
    Ok(match report.is_done() {
        true => report.with_appended_text(&format!(
            "Every master has the new key in {}, and keeps the retired ones there.\n\
             Run `quorate etcd backup` now. A snapshot is of no use without those keys.\n",
            retired::FOLDER
        )),
        false => report,
    })
}

async fn reinstate(master: &Master, args: &ProcedureArgs) -> Result<Report, Failure> {
    let (is_dry, mut waiting) = (args.options.dry_run, args.options.waiting.clone());
    waiting.yes |= is_dry;
    let session = CliSession::new(master, &waiting)?;
    let _local_lock = session.await_local_lock().await?;
    let found = Reinstated::find(master, &master.etcd().await?).await.map_err(Fault::refusal)?;
    let found = found
        .ok_or_else(|| Fault::refusal("this host has no apiserver with a valid encryption file"))?;
    found.describe_missing().map_or(Ok(()), |message| Err(Fault::refusal(message)))?;
    let (keys, path) =
        (Vec::from_iter(found.keys.iter().map(ToString::to_string)), found.path.display());
    let text = if keys.is_empty() {
        "nothing to do: the encryption file reads all that etcd has\n".into()
    } else if is_dry {
        format!("{path} needs the retired {}\n", list(&keys))
    } else {
        session.operator.confirm(&format!("Add the retired {} to {path}?", list(&keys))).await?;
        found.write(master.env.fs).map_err(Fault::from)?;
        format!(
            "{path} has the retired {} again\nRestart an apiserver that does not reload it. Once \
             every master has the key, run `quorate rotate encryption-key`.\n",
            list(&keys)
        )
    };
    let json =
        json!({"node": master.settings.node, "keys": keys, "changed": !is_dry && !keys.is_empty()});
    Ok(Report::new("ReinstatedKeys", json, text))
}

async fn sign(master: &Master, args: &ProcedureArgs) -> Result<Report, Failure> {
    let state = master.cluster_state().await?;
    signing_key::require_old_key_dropped(master, &state).map_err(Fault::refusal)?;
    let report = start::procedure(master, Procedure::RotateSigningKey, args).await?;
    if !report.is_done() {
        return Ok(report);
    }
    let users = OldKeyUsers::find(master).await;
    let text = match &users {
        Ok(users) if users.is_empty() => "Nothing in the cluster still uses the old key.".into(),
        Ok(users) => describe(users),
        Err(reason) => format!("{NOT_LISTED}: {reason}"),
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
    signing_key::require_key_shared(&state).map_err(Fault::refusal)?;
    let has_old_keys = !signing_key::old_key_ids(master).map_err(Fault::refusal)?.is_empty();
    let must_be_unused = has_old_keys && !args.options.accept.contains(&Guard::Tokens);
    let users = OldKeyUsers::find(master).await;
    match &users {
        Ok(users) if users.is_empty() => {}
        Ok(users) if must_be_unused => {
            let message = format!(
                "the old key is still in use\n{}\nTo drop it anyway, pass --accept tokens.\n\
                 Nothing was changed.",
                describe(users)
            );
            let report = Report::new("Error", json!({"oldKeyUsers": users}), String::new());
            return Ok(report.with_error(Exit::Refused, message));
        }
        Ok(users) => master.env.terminal.tell(&(describe(users) + "\n")),
        Err(reason) if must_be_unused => return Err(Fault::refusal(reason).into()),
        Err(reason) => master.env.terminal.tell(&format!("{NOT_LISTED}: {reason}\n")),
    }
    let report = start::procedure(master, procedure, args).await?;
    Ok(report.with_field("oldKeyUsers", json!(users.ok())))
}

fn describe(users: &OldKeyUsers) -> String {
    let names = |all: &[String]| match all.len().saturating_sub(MAX_LISTED) {
        0 => list(all),
        more => format!("{} and {more} more, which --output json lists", list(&all[..MAX_LISTED])),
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
             with `stale-token`; restart those pods. The count goes on until the apiservers restart.",
            users.stale_token_requests
        )
    });
    Vec::from_iter([secrets, pods, stale].into_iter().flatten()).join("\n")
}
