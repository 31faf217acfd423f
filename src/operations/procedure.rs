//! What a master plans, shows and proves for each procedure of a rollout.

use std::path::PathBuf;

use super::certificates::{self, kubelet, names};
use super::signing_key;
use crate::change::{SecretOrigin, SharedSecret};
use crate::list;
use crate::observe::master::Master;
use crate::plan::{Facts, Plan};
use crate::protocol::rollout::Procedure;
use crate::protocol::run::event::Fault;
use crate::protocol::run::goal::{JobAction, SigningKeyStep};

pub fn shared_secrets(master: &Master, procedure: &Procedure) -> Result<Vec<SharedSecret>, Fault> {
    if *procedure != Procedure::RotateSigningKey {
        return Ok(Vec::new());
    }
    let path = signing_key::next_key_path(master).map_err(Fault::refusal)?;
    Ok(vec![SharedSecret { path, origin: SecretOrigin::SigningKey }])
}

/// The file that must be the same on every master.
pub fn common_file(master: &Master, procedure: &Procedure) -> Result<Option<PathBuf>, Fault> {
    let path = match procedure {
        Procedure::RotateSigningKey => signing_key::next_key_path(master),
        Procedure::DropOldSigningKeys => signing_key::present_key_path(master),
        Procedure::RenewCertificates | Procedure::AddNames(_) => return Ok(None),
    };
    path.map(Some).map_err(Fault::refusal)
}

/// Plans a pass for its review. If there is nothing to do, the running process must agree.
pub async fn plan(master: &Master, action: &JobAction, facts: &Facts) -> Result<Plan, Fault> {
    let plan = match action {
        JobAction::SigningKey { step } => {
            if *step == SigningKeyStep::DropOld {
                signing_key::require_signing_with_file(master, facts)
                    .await
                    .map_err(Fault::refusal)?;
            }
            signing_key::plan(master, *step, facts).map_err(Fault::refusal)?
        }
        JobAction::AddNames { names } => {
            names::plan(master, names, facts).map_err(Fault::refusal)?
        }
        JobAction::RenewCertificates => certificates::plan_renewal_now(master, facts).await?,
        other => unreachable!("no procedure has the action {other:?}"),
    };
    if plan.is_empty() {
        prove(master, action).await.map_err(Fault::refusal)?;
    }
    Ok(plan)
}

/// Whether this master's processes show the result of a pass.
pub async fn prove(master: &Master, action: &JobAction) -> Result<(), String> {
    let node = master.node().await;
    match action {
        JobAction::SigningKey { .. } => signing_key::prove(master, &node).await,
        JobAction::AddNames { names } => names::prove(&node, names).await,
        JobAction::RenewCertificates => certificates::prove_all_served(&node).await,
        other => unreachable!("no procedure has the action {other:?}"),
    }
}

/// What each pass does, for the operator. `first` is the plan of the first.
pub fn describe(master: &Master, procedure: &Procedure, first: &Plan) -> Vec<String> {
    let (summary, later) = match procedure {
        Procedure::RotateSigningKey => (
            "The apiserver trusts a new service-account key beside the old one.".into(),
            Some(
                "The apiserver and the controller-manager restart, and sign with the new key.\n\
                 The old private key is replaced. Its tokens stay valid.\n",
            ),
        ),
        Procedure::DropOldSigningKeys => (
            format!(
                "The apiserver stops trusting {}, and every token that it signed becomes invalid.",
                list(
                    signing_key::old_key_ids(master)
                        .into_iter()
                        .flatten()
                        .map(|id| format!("the key {id}"))
                )
            ),
            Some("quorate's records in etcd are resealed, if an old key still seals them.\n"),
        ),
        Procedure::RenewCertificates => {
            let command = master.profile().renew_command.iter().flatten();
            let command = Vec::from_iter(command.map(String::as_str)).join(" ");
            let kubelet = match list(kubelet::due(master.env).keys().map(|it| it.display())) {
                none if none.is_empty() => none,
                paths => format!("The kubelet restarts with a new {paths}.\n"),
            };
            (format!("{kubelet}These files are backed up, and `{command}` renews them."), None)
        }
        Procedure::AddNames(names) => (
            format!(
                "The apiserver's certificate is reissued for {} too. Its other names, its key and \
                 its expiry stay the same.",
                list(names)
            ),
            None,
        ),
    };
    let files = first.side_files.iter().map(|file| format!("change {}\n", file.path.display()));
    let disruption = match list(&first.restarts) {
        none if none.is_empty() => "Nothing restarts.".into(),
        restarts => format!("It takes a restart of {restarts}."),
    };
    let text = format!("{summary}\n{}{disruption}\n", String::from_iter(files));
    let first = if first.is_empty() { String::new() } else { text };
    [first].into_iter().chain(later.map(Into::into)).collect()
}
