//! Replacing the key that signs service-account tokens: trust the new key, sign with it, and later
//! drop the old one.

mod files;
pub mod pem;
pub mod users;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;

use crate::change::Component::{Apiserver, ControllerManager};
use crate::engine::steps::{Executor, Operation};
use crate::host::manifests::Manifests;
use crate::journal::run::Run;
use crate::observe::clients;
use crate::observe::local::Node;
use crate::observe::master::Master;
use crate::observe::proposal::Proposal;
use crate::plan::{self, Facts, Plan, SideEdit};
use crate::protocol::records::ClusterState;
use crate::protocol::rollout::{Procedure, Rollout, State};
use crate::protocol::run::event::{Direction, Fault};
use crate::protocol::run::goal::SigningKeyStep;
use crate::{cause, list, targets};
use files::KeyFiles;
use pem::SigningKey;

pub struct ReplaceSigningKey(pub SigningKeyStep);

#[async_trait(?Send)]
impl Operation for ReplaceSigningKey {
    async fn plan(&self, master: &Master, _: bool) -> Result<Proposal, Fault> {
        let facts = targets::facts(master).await?;
        let plan = plan(master, self.0, &facts).map_err(Fault::refusal)?;
        Ok(Proposal::new(master, plan, facts.version.ok()))
    }

    async fn pending_checks(
        &self,
        executor: &Executor<'_>,
        run: &Run,
        node: &Node,
        _: Duration,
    ) -> Result<Vec<String>, Fault> {
        Ok(match run.state.direction == Direction::Forward && run.state.is_at_last_stage() {
            true => Vec::from_iter(prove(executor.master, node).await.err()),
            false => Vec::new(),
        })
    }
}

fn key_files(master: &Master) -> Result<KeyFiles, String> {
    if master.profile().template.is_some() {
        return Err(format!(
            "{} writes the service-account key at each restart, and would put the old one back",
            master.profile().name
        ));
    }
    KeyFiles::read(&Manifests::live(master.env.fs, master.profile()), &master.side_file_folders())
}

pub fn present_key(master: &Master) -> Result<SigningKey, String> {
    key_files(master)?.signing_key()
}

pub fn present_key_path(master: &Master) -> Result<PathBuf, String> {
    let found = key_files(master)?.0.into_iter().find(|(_, file)| !file.signers.is_empty());
    found.map(|(path, _)| path).ok_or("no manifest names a service-account signing key".into())
}

/// The new key waits here until this master signs with it.
pub fn next_key_path(master: &Master) -> Result<PathBuf, String> {
    Ok(present_key_path(master)?.with_added_extension("next"))
}

/// The ids of the keys that are trusted now, and would not be once the old ones are dropped.
pub fn old_key_ids(master: &Master) -> Result<BTreeSet<String>, String> {
    let files = key_files(master)?;
    Ok(&files.trusted_ids() - &files.kept_ids()?)
}

pub fn plan(master: &Master, step: SigningKeyStep, facts: &Facts) -> Result<Plan, String> {
    let (files, path) = (key_files(master)?, next_key_path(master)?);
    let waiting = facts.disk.read_entry(&path)?;
    let next = waiting.as_ref().and_then(|it| it.content.as_deref());
    let next = match (step, next.map(SigningKey::first_private_in)) {
        (SigningKeyStep::DropOld, Some(Ok(next))) if files.trusted_ids().contains(&next.id()) => {
            return Err(
                "a rotation is unfinished\nRun `quorate rotate service-account-key`.".into()
            );
        }
        (SigningKeyStep::DropOld, _) => files.signing_key()?,
        (_, None) => return Err(format!("the new key, {}, is gone", path.display())),
        (_, Some(next)) => next.map_err(|why| format!("cannot use {}: {why}", path.display()))?,
    };
    let mut edits = files.edits(step, &next)?;
    let mut restarts = BTreeSet::new();
    for edit in &edits {
        let is_due = |reader: &&_| {
            edit.changes_content() || facts.is_newer_than_process(&edit.path, **reader)
        };
        restarts.extend(edit.readers.iter().filter(is_due));
    }
    edits.retain(SideEdit::changes_content);
    if step == SigningKeyStep::Sign {
        let readers = BTreeSet::new();
        edits.push(SideEdit { path, before: waiting, after: None, secret: true, readers });
    }
    plan::rewrite_files(edits, restarts, master.profile(), facts).map_err(|it| cause::chain(&it))
}

/// Fails unless the running apiserver signs with the key in its file, and trusts exactly the keys in
/// its files.
pub async fn prove(master: &Master, node: &Node) -> Result<(), String> {
    let (files, api) = (key_files(master)?, node.api.clone()?);
    let server = clients::Apiserver { api: &api, address: node.apiserver() };
    if files.0.values().any(|file| file.signers.contains(&Apiserver)) {
        let (wanted, token) = (files.signing_key()?.id(), server.new_token().await?);
        let found = pem::key_id_of(&token).unwrap_or_default();
        if found != wanted {
            return Err(format!(
                "{Apiserver} signs with the key {found}, and its file has {wanted}"
            ));
        }
    }
    // Where it does not list them, a restart since the files were written has to do.
    match server.trusted_key_ids().await? {
        Some(found) if found != files.trusted_ids() => Err(format!(
            "{Apiserver} trusts the keys {}, and its files have {}",
            list(found),
            list(files.trusted_ids())
        )),
        _ => Ok(()),
    }
}

/// A command that is repeated after a lost connection must not make a third key. Nor may it
/// succeed, since whoever repeats it may want the present key gone.
pub fn require_old_key_dropped(master: &Master, state: &ClusterState) -> Result<(), String> {
    use Procedure::{DropOldSigningKeys, RotateSigningKey};
    let last = state.rollouts.recent.iter().rfind(|it| {
        it.has_touched() && matches!(it.procedure, Some(RotateSigningKey | DropOldSigningKeys))
    });
    match last.filter(|it| it.procedure == Some(RotateSigningKey) && it.state() == State::Done) {
        Some(Rollout { id, at, .. }) if !old_key_ids(master)?.is_empty() => Err(format!(
            "rollout {id} of {at:.0} has rotated the key, and the old one is still accepted\n\
             Run `quorate rotate service-account-key --drop-old` before the next rotation."
        )),
        _ => Ok(()),
    }
}

/// Refuses to reseal the records while a host that only runs etcd has only the old key.
pub fn require_key_shared(state: &ClusterState) -> Result<(), String> {
    let own = Some(&state.key_id);
    let behind = state.agents.iter().filter(|it| it.etcd_only && it.key_id.as_ref() != own);
    match list(behind.map(|agent| &agent.node)) {
        none if none.is_empty() => Ok(()),
        hosts => Err(format!(
            "{hosts} could no longer read quorate's records, which the old key seals\n\
             Run `quorate etcd share-key | ssh HOST sudo quorate etcd install-key` for each first."
        )),
    }
}

/// Refuses to drop a key that a process here may still sign with.
pub async fn require_signing_with_file(master: &Master, facts: &Facts) -> Result<(), String> {
    let (files, node) = (key_files(master)?, master.node().await);
    let (wanted, api) = (files.signing_key()?.id(), node.api.clone()?);
    for (path, file) in &files.0 {
        let stale = |component| {
            Err(format!("{component} may not sign with {} yet; restart it", path.display()))
        };
        if file.signers.contains(&Apiserver) {
            let token = clients::Apiserver { api: &api, address: node.apiserver() }.new_token();
            if pem::key_id_of(&token.await?).as_ref() != Some(&wanted) {
                return stale(Apiserver);
            }
        }
        // A file that is trusted too is rewritten when old keys are dropped.
        if file.signers.contains(&ControllerManager)
            && facts.is_newer_than_process(path, ControllerManager)
            && files.kept_ids()? != files.trusted_ids()
        {
            return stale(ControllerManager);
        }
    }
    Ok(())
}
