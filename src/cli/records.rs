//! `records`: manual repairs to quorate's records in etcd. Each use is recorded.

use std::path::Path;

use super::args::{ReasonArgs, RecordsCommand};
use super::failure::Failure;
use super::output::{Exit, Report};
use super::{lock, operator};
use crate::cluster::state_store::{StateStore, read_key};
use crate::list;
use crate::observe::master::Master;
use crate::protocol::lock::record_override;
use crate::protocol::records::{ClusterState, SET_ASIDE_PREFIX};
use crate::protocol::seal::UnsealError;

pub async fn records(master: &Master, command: RecordsCommand) -> Result<Report, Failure> {
    let (RecordsCommand::SetAside { why, .. }
    | RecordsCommand::Rekey { why, .. }
    | RecordsCommand::ConfirmRestore { why }) = &command;
    operator::require_terminal_or_yes(master.env.terminal, why.yes)?;
    let session =
        RecordsSession { master, state_store: &*master.state_store().await?, reason_args: why };
    match &command {
        RecordsCommand::SetAside { keys, .. } => session.set_aside(keys).await?,
        RecordsCommand::Rekey { old_key, .. } => session.rekey(old_key.as_deref()).await?,
        RecordsCommand::ConfirmRestore { .. } => session.confirm_restore().await?,
    }
    lock::status(master).await
}

struct RecordsSession<'a> {
    master: &'a Master,
    state_store: &'a StateStore,
    reason_args: &'a ReasonArgs,
}

impl RecordsSession<'_> {
    /// If `keys` is empty, sets aside every unreadable record.
    async fn set_aside(&self, keys: &[String]) -> Result<(), Failure> {
        let mut chosen = self.state_store.unreadable().await?;
        if let Some(key) = keys.iter().find(|key| chosen.iter().all(|record| record.key != **key)) {
            let message = format!(
                "{key} is not among the records that cannot be read\nNothing was changed. \
                 `quorate lock status` lists them, and `quorate lock release` frees the lock."
            );
            return Err(Failure::new(Exit::Usage, message));
        }
        chosen.retain(|record| keys.is_empty() || keys.contains(&record.key));
        if chosen.is_empty() {
            self.master.env.terminal.tell("nothing to do: every record can be read\n");
            return Ok(());
        }
        if chosen.iter().any(|record| record.error == UnsealError::Seal) {
            // A seal may fail only because this master has a different key from the others.
            require_same_key(self.state_store.read().await?.unreadable_agents())?;
        }
        let lines: String = chosen.iter().map(|record| format!("{record}\n")).collect();
        let question = format!(
            "{lines}quorate will ignore these records. They may describe a rollout in progress, or \
             a change that must never be reverted. Set them aside?"
        );
        let more = Some(chosen.len() - 1).filter(|more| *more > 0);
        let more = more.map(|more| format!(" and {more} more")).unwrap_or_default();
        self.confirm_and_record("set-aside", &question, &format!(" ({}{more})", chosen[0].key))
            .await?;
        for record in &chosen {
            self.state_store.set_aside(&record.key).await?;
        }
        self.master
            .env
            .terminal
            .tell(&format!("the copies are under {SET_ASIDE_PREFIX} in etcd\n"));
        Ok(())
    }

    async fn rekey(&self, old_key: Option<&Path>) -> Result<(), Failure> {
        if let Some(path) = old_key {
            let read_state = async || {
                Ok::<_, Failure>((
                    self.state_store.unreadable().await?,
                    self.state_store.read().await?.lock,
                ))
            };
            let before = read_state().await?;
            self.state_store
                .trust_old_key(read_key(self.master.env.fs, path).map_err(Failure::input)?);
            if read_state().await? == before {
                let message = format!(
                    "the key in {} does not match any unreadable record\nNothing was changed.",
                    path.display()
                );
                return Err(Failure::new(Exit::Refused, message));
            }
        }
        let cluster_state = self.state_store.read().await?;
        if old_key.is_none() && !cluster_state.trusts_replaced_key {
            self.master
                .env
                .terminal
                .tell("nothing to do: the records are sealed with the current key, and no other is trusted\n");
            return Ok(());
        }
        // The payloads are found through this record, and would stay sealed with the old key.
        cluster_state.readable_rollouts()?;
        require_same_key(agents_with_another_key(&cluster_state))?;
        let question = "A master that still has the old key file will no longer read the records. \
            Does every master have the new one?";
        self.confirm_and_record("rekey", question, "").await?;
        Ok(self.state_store.rekey().await?)
    }

    async fn confirm_restore(&self) -> Result<(), Failure> {
        if !self.state_store.read().await?.restored {
            self.master.env.terminal.tell("nothing to do: there is no etcd restore to confirm\n");
            return Ok(());
        }
        let question = "A rollout that was in progress in the snapshot will not resume. Jobs and \
            drift repair will resume. Confirm the restore?";
        self.confirm_and_record("confirm-restore", question, "").await?;
        Ok(self.state_store.confirm_restore().await?)
    }

    async fn confirm_and_record(
        &self,
        action: &str,
        question: &str,
        detail: &str,
    ) -> Result<(), Failure> {
        operator::ask(self.master.env.terminal, self.reason_args.yes, question).await?;
        let record =
            lock::new_override(self.master, action, None, self.reason_args.reason.clone() + detail);
        Ok(self
            .state_store
            .update(|cluster_state| (record_override(cluster_state, &record), ()))
            .await?)
    }
}

fn agents_with_another_key(cluster_state: &ClusterState) -> Vec<&str> {
    let others = cluster_state
        .agents
        .iter()
        .filter(|agent| agent.key_id.as_ref() != Some(&cluster_state.key_id));
    others.map(|agent| agent.node.as_str()).chain(cluster_state.unreadable_agents()).collect()
}

fn require_same_key(mut others: Vec<&str>) -> Result<(), Failure> {
    if others.is_empty() {
        return Ok(());
    }
    others.sort_unstable();
    let message = format!(
        "the agent on {} has another key than this master, or an older release\n\
         Nothing was changed. Give every master the same key file and release. An agent notices a \
         new key within 10 s.",
        list(others)
    );
    Err(Failure::new(Exit::Refused, message))
}
