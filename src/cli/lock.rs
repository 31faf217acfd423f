//! `lock`: shows the cluster lock, force-releases it, and fences a former holder.

use serde_json::{Value, json};

use super::failure::Failure;
use super::operator::Operator;
use super::output::{Exit, Report, WARNING, paint};
use crate::cluster::Error;
use crate::observe::master::Master;
use crate::ports::Clock;
use crate::protocol::lock;
use crate::protocol::records::{
    Claimant, ClusterState, Holder, Lock, Override, RecordError, Write,
};

pub async fn status(master: &Master) -> Result<Report, Failure> {
    let cluster_state = master.cluster_state().await?;
    let mut text = text(master.env.clock, &cluster_state);
    for Override { action, subject, by, reason, at } in &cluster_state.overrides {
        let subject = subject.as_ref().map(|who| format!(" of {}", who.node)).unwrap_or_default();
        text += &format!("{at:.0}: {action}{subject} by {by}: {reason}\n");
    }
    Ok(Report::new("Lock", json(&cluster_state), text))
}

/// Built field by field, so that the stored records and this output can change independently.
pub fn json(cluster_state: &ClusterState) -> Value {
    let about = |who: &Claimant, mut more: Value| {
        (more["node"], more["address"]) = (json!(who.node), json!(who.address));
        (more["run"], more["change"]) = (json!(who.run), json!(who.change));
        more
    };
    let who = |who: &Claimant| about(who, json!({}));
    let (state, holder) = match &cluster_state.lock {
        Lock::Free => ("free", None),
        Lock::Unreadable(_) => ("unreadable", None),
        Lock::Held(Holder { who, step, since, needs_person }) => {
            let alive = cluster_state.is_run_alive(&who.run);
            let more =
                json!({"step": step, "since": since, "alive": alive, "needsPerson": needs_person});
            ("held", Some(about(who, more)))
        }
    };
    let failures = cluster_state
        .failures
        .values()
        .map(|f| about(&f.who, json!({"reason": f.reason, "at": f.at})));
    let overrides =
        cluster_state.overrides.iter().map(|Override { action, subject, by, reason, at }| {
            json!({
                "action": action,
                "subject": subject.as_ref().map(who),
                "by": by,
                "reason": reason,
                "at": at,
            })
        });
    json!({
        "state": state,
        "holder": holder,
        "waiters": cluster_state.waiters().map(who).collect::<Vec<_>>(),
        "countedDown": cluster_state.down.iter().map(who).collect::<Vec<_>>(),
        "failures": failures.collect::<Vec<_>>(),
        "overrides": overrides.collect::<Vec<_>>(),
        "rejected": cluster_state.unreadable,
        "etcdRestored": cluster_state.restored,
        "trustsReplacedKey": cluster_state.trusts_replaced_key,
    })
}

pub fn text(clock: &dyn Clock, cluster_state: &ClusterState) -> String {
    let mut lines = vec![lock::describe(cluster_state, clock.now())];
    lines.extend(lock::advice(cluster_state).map(|advice| format!("  {advice}")));
    lines.extend(
        cluster_state
            .waiters()
            .map(|who| format!("  {} is waiting for the lock, for {}", who.node, who.change)),
    );
    let forced_out = cluster_state
        .down
        .iter()
        .filter(|who| cluster_state.unreadable_down_marker(&who.node).is_none());
    lines.extend(forced_out.map(|Claimant { node, .. }| {
        let how = format!("`quorate recover` there, or `quorate lock fence {node} --reason TEXT`");
        paint(
            WARNING,
            format_args!(
                "{node} counts as down since its lock was released by force; clear that with {how}"
            ),
        )
    }));
    lines.extend(cluster_state.failures.values().map(|failure| {
        let reason = failure.reason.lines().next().unwrap_or_default();
        format!("{} failed on {} and needs --retry: {reason}", failure.who.change, failure.who.node)
    }));
    lines.into_iter().map(|line| line + "\n").collect::<String>() + &warnings(cluster_state)
}

/// Warnings about records in etcd that need the operator's action.
pub fn warnings(cluster_state: &ClusterState) -> String {
    let warning = |text: String| paint(WARNING, text.replace('\n', "\n  ")) + "\n";
    let unreadable =
        cluster_state.unreadable.iter().map(|rejected| format!("cannot read {rejected}"));
    let mut lines: Vec<_> = unreadable.collect();
    if let Some((line, rejected)) = lines.last_mut().zip(cluster_state.unreadable.last()) {
        *line += &format!("\n{}", rejected.advice());
    }
    lines.extend(cluster_state.restored.then(|| RecordError::Restored.to_string()));
    lines.extend(cluster_state.trusts_replaced_key.then(|| {
        "quorate still trusts a key that has been replaced on this master\nOnce every master has \
         the new key, run `quorate rotate service-account-key --drop-old`, or for quorate's records alone \
         `quorate records rekey --reason TEXT`."
            .into()
    }));
    lines.into_iter().map(warning).collect()
}

pub fn new_override(
    master: &Master,
    action: &str,
    subject: Option<Claimant>,
    reason: String,
) -> Override {
    let by = format!("{}@{}", master.env.terminal.user(), master.settings.node);
    tracing::warn!(
        run = subject.as_ref().map(|who| who.run.as_str()),
        "{action} asked for by {by}: {reason}"
    );
    Override { action: action.into(), subject, by, reason, at: master.env.now() }
}

fn holder(cluster_state: &ClusterState) -> Option<Claimant> {
    if let Lock::Held(holder) = &cluster_state.lock { Some(holder.who.clone()) } else { None }
}

pub async fn release(
    master: &Master,
    reason: String,
    fenced: bool,
    yes: bool,
) -> Result<Report, Failure> {
    let (operator, state_store) = (Operator::new(master.env, yes)?, master.state_store().await?);
    let shown = state_store.read().await?;
    if shown.lock != Lock::Free {
        master.env.terminal.tell(&format!("{}\n", lock::describe(&shown, master.env.now())));
        operator.confirm("Release it by force? This does not stop or repair that master.").await?;
        let action = if fenced { "forced-release-fenced" } else { "forced-release" };
        let record = new_override(master, action, holder(&shown), reason);
        let decide = |cluster_state: &ClusterState| match &cluster_state.lock {
            _ if cluster_state.overrides.contains(&record) => (Vec::new(), true),
            Lock::Free => (Vec::new(), true),
            _ if holder(cluster_state) != record.subject => (Vec::new(), false),
            _ => (lock::force_release(cluster_state, &record, fenced), true),
        };
        let released = match state_store.update(decide).await {
            // A full etcd rejects the override record and the marker, but accepts a deletion.
            Err(Error::NoSpace) if fenced => {
                let unlock = |cluster_state: &ClusterState| {
                    let (mut writes, unchanged) = decide(cluster_state);
                    writes.retain(|write| *write == Write::Unlock);
                    (writes, unchanged)
                };
                state_store.update(unlock).await?
            }
            Err(Error::NoSpace) => {
                let message = "etcd is full, so the holder cannot be marked as down\n\
                    Make sure that its run cannot act, then add --fenced.";
                return Err(Failure::new(Exit::Refused, message));
            }
            other => other?,
        };
        if !released {
            return Err(Failure::new(
                Exit::Refused,
                "the lock changed hands meanwhile\nNothing was changed. See `quorate lock status`.",
            ));
        }
    }
    status(master).await
}

pub async fn fence(
    master: &Master,
    node: &str,
    reason: String,
    yes: bool,
) -> Result<Report, Failure> {
    let (operator, state_store) = (Operator::new(master.env, yes)?, master.state_store().await?);
    let marked = state_store.read().await?.down.into_iter().find(|who| who.node == node);
    let marked = marked.ok_or_else(|| {
        Failure::new(
            Exit::Usage,
            format!("{node} does not count as down; see `quorate lock status`"),
        )
    })?;
    operator
        .confirm(&format!("Are you sure that run {} on {node} cannot act again?", marked.run))
        .await?;
    let record = new_override(master, "fenced", Some(marked), reason);
    state_store.update(|cluster_state| (lock::fence(cluster_state, &record), ())).await?;
    status(master).await
}
