//! Renewing this master's certificates, and proving that its components serve the new ones.

pub mod inventory;
mod issuer;
pub mod kubelet;
pub mod names;
mod readers;
pub mod revive;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use jiff::{SignedDuration, Timestamp};

use super::script::run_once;
use crate::change::Component;
use crate::checks::health::EXPIRY_WARNING;
use crate::cluster::certificates::{expiry, expiry_in, is_served};
use crate::engine::steps::{Executor, Operation, planned};
use crate::host::manifests::Manifests;
use crate::host::{files, side};
use crate::journal::run::Run;
use crate::list;
use crate::observe::control_plane::{Certificate, certificates};
use crate::observe::local::{self, Node};
use crate::observe::master::Master;
use crate::observe::proposal::{Proposal, refused};
use crate::plan::{self, Facts, FileEntry, Plan, SideEdit};
use crate::ports::fs::Kind;
use crate::ports::{Clock, Env};
use crate::profile::Profile;
use crate::protocol::rollout::OutcomeReport;
use crate::protocol::run::event::{Cause, Direction, Fault, Observed, Planned, Step};
use crate::protocol::run::goal::Script;
use crate::protocol::run::state::CommandPhase;
use crate::targets;
use issuer::Issuer;

/// As `days`, it is more than any certificate has left.
pub const EVERY_CERTIFICATE: u32 = 1_000_000;

/// Renews the certificates if any of them expires within `days`.
pub struct Renew {
    pub days: u32,
}

#[async_trait(?Send)]
impl Operation for Renew {
    async fn plan(&self, master: &Master, _: bool) -> Result<Proposal, Fault> {
        let facts = targets::facts(master).await?;
        Ok(Proposal::new(master, plan(master, self.days, &facts).await?, facts.version.ok()))
    }

    fn label(&self, step: Step, run: &Run, usual: Option<String>) -> Option<String> {
        match (step, run.state.direction) {
            (Step::Write, Direction::Forward) => {
                (run.state.stage == 0).then(|| "renew the certificates".into())
            }
            (Step::Write, Direction::Undo) => Some("undo: restore the certificates".into()),
            _ => usual,
        }
    }

    async fn record_baseline(
        &self,
        executor: &Executor<'_>,
        _: &Run,
        _: &Node,
        planned: &mut Planned,
    ) -> Result<(), Fault> {
        planned.other_containers = readers::other_containers(executor).await;
        Ok(())
    }

    async fn write(&self, executor: &mut Executor<'_>, run: &mut Run) -> Result<(), Fault> {
        let has_to_run = match run.state.command_phase {
            CommandPhase::NotBegun => run.state.direction == Direction::Forward,
            CommandPhase::Begun => true,
            CommandPhase::Ended { .. } => false,
        };
        // A rollback needs no command, so it proceeds even if the profile no longer has one.
        let argv = executor.profile().renew_command.clone().or((!has_to_run).then(Vec::new));
        let argv = argv.ok_or_else(|| Fault::refusal("the profile has no renewCommand"))?;
        let script = Script { argv, environment: [].into(), timeout: executor.timeouts().agents };
        let env = run.env;
        run_once(executor, run, &script, |files| check_renewed_files(env, files, self.days))
            .await?;
        executor.write(run).await?;
        // A kubelet that cannot start would not start the components again.
        if run.state.direction == Direction::Forward {
            renew_kubelet(executor).await;
        }
        Ok(())
    }

    async fn verify(&self, executor: &mut Executor<'_>, run: &mut Run) -> Result<(), Fault> {
        executor.verify(run).await?;
        match run.state.is_at_last_stage() {
            true => readers::restart_other_readers(executor, run).await,
            false => Ok(()),
        }
    }

    async fn pending_checks(
        &self,
        executor: &Executor<'_>,
        run: &Run,
        node: &Node,
        _: Duration,
    ) -> Result<Vec<String>, Fault> {
        let mut reasons = Vec::new();
        if run.state.direction == Direction::Forward {
            // This run's own clients still hold the old credentials.
            let fresh = Master::new(run.env, executor.master.settings.clone()).node().await;
            for component in planned(run)?.restarts {
                reasons.extend(verify_served_certificate(node, component).await?.err());
                let refused = fresh.component_status(component).await.health.err();
                reasons.extend(
                    refused.map(|why| format!("{component}, with the new credentials: {why}")),
                );
            }
        }
        Ok(reasons)
    }
}

/// What fails here is still due afterwards, and is reported then.
async fn renew_kubelet(executor: &Executor<'_>) {
    let mut has_changed = false;
    for path in kubelet::due(executor.master.env).keys() {
        match kubelet::renew(executor.master, path) {
            Ok(()) => has_changed = true,
            Err(reason) => executor.log.note(&format!("the kubelet was not renewed: {reason}")),
        }
    }
    if has_changed {
        restart_kubelet(executor).await;
    }
}

/// A failure shows as components that do not come back.
async fn restart_kubelet(executor: &Executor<'_>) {
    let (units, kubelet) = (executor.master.env.units, &executor.profile().kubelet);
    units.reset(kubelet).await;
    if let Err(error) = units.restart(kubelet, executor.timeouts().agents).await {
        executor.log.note(&crate::cause::chain(&error));
    }
}

/// This master's certificates, earliest expiry first.
pub async fn list_by_expiry(master: &Master) -> Vec<Certificate> {
    let mut all = certificates(&master.settings, &master.node().await);
    all.sort_by_key(|certificate| certificate.expires);
    all
}

/// quorate renews neither a CA nor a kubeconfig that the operator has supplied for quorate itself.
pub fn is_ours_to_renew(master: &Master, certificate: &Certificate) -> bool {
    let (profile, path) = (master.profile(), &certificate.path);
    let is_usual =
        || Profile::built_in().is_ok_and(|all| all.iter().any(|usual| usual.kubeconfig == *path));
    !certificate.is_ca && (*path != profile.kubeconfig || is_usual())
}

pub fn expires_within(clock: &dyn Clock, expires: Timestamp, days: u32) -> bool {
    days > 0
        && expires.duration_since(clock.now()) < SignedDuration::from_hours(24 * i64::from(days))
}

/// Plans a restart of every component. Each file that the renewal command may rewrite is a side
/// file, whose new content is unknown until the command has run.
async fn plan(master: &Master, days: u32, facts: &Facts) -> Result<Plan, Fault> {
    let known = list_by_expiry(master).await;
    let leaves = || known.iter().filter(|certificate| is_ours_to_renew(master, certificate));
    if !leaves().any(|certificate| expires_within(master.env.clock, certificate.expires, days)) {
        return Ok(Plan::default());
    }
    let pods = Component::CONTROL_PLANE.into_iter().filter(|it| !facts.services.contains_key(it));
    let (pods, mut files) = (BTreeSet::from_iter(pods), Vec::new());
    let mut paths: BTreeSet<PathBuf> = leaves().map(|leaf| leaf.path.clone()).collect();
    for folder in leaves().filter_map(|leaf| leaf.path.parent()).collect::<BTreeSet<_>>() {
        paths.extend(
            files::list(master.env.fs, folder)?
                .into_iter()
                .filter(|path| is_renewable(master, path)),
        );
    }
    // It is renewed after the command, and never rolled back.
    paths.remove(&kubelet::KubeletFiles::find(master.env).kubeconfig);
    for path in paths
        .iter()
        .filter_map(|path| side::resolve(master.env.fs, path).ok())
        .collect::<BTreeSet<_>>()
    {
        let (before, readers) = (side::read_entry(master.env.fs, &path)?, pods.clone());
        files.push(SideEdit { path, before: before.clone(), after: before, secret: true, readers });
    }
    plan::rewrite_files(files, pods, master.profile(), facts).map_err(|error| refused(&error))
}

/// Plans a renewal that a person has asked for. It refuses where the renewal could do nothing.
pub async fn plan_renewal_now(master: &Master, facts: &Facts) -> Result<Plan, Fault> {
    let (env, profile) = (master.env, master.profile());
    let live = Manifests::live(env.fs, profile);
    if profile.renew_command.is_none() {
        return Err(Fault::refusal(format!(
            "the profile {} has no command that renews certificates; see `quorate doctor`",
            profile.name
        )));
    }
    if let Some(path) = live.host_file(Component::Apiserver, "tls-cert-file") {
        let pem = files::read(env.fs, &path)?;
        Issuer::of(env, &live, &path, pem.as_bytes()).map_err(Fault::refusal)?;
    }
    plan(master, EVERY_CERTIFICATE, facts).await
}

/// What a rollout's renewal has left as it was. It counts as missed if that expires soon.
pub async fn renewal_outcome(master: &Master, rollout: &str) -> OutcomeReport {
    let run = master.store.newest(|run| run.is_part_of(rollout)).ok().flatten();
    let left = match run {
        Some(run) => not_renewed(master, &run).await,
        None => Err("the journal of its run cannot be read".into()),
    };
    let left = left.map(|left| {
        Vec::from_iter(
            left.into_iter().map(|it| (it.path, it.expires)).chain(kubelet::due(master.env)),
        )
    });
    let is_urgent = |(_, at): &(_, Timestamp)| at.duration_since(master.env.now()) < EXPIRY_WARNING;
    let line = |(path, at): &(PathBuf, Timestamp)| {
        format!("{} until {}", path.display(), at.strftime("%F"))
    };
    let (is_seen, detail) = match left {
        Ok(left) if left.is_empty() => (true, "all of them".into()),
        Ok(left) => {
            (!left.iter().any(is_urgent), format!("except {}", list(left.iter().map(line))))
        }
        Err(reason) => (false, reason),
    };
    let result = crate::word(if is_seen { Observed::Seen } else { Observed::NotSeen });
    OutcomeReport { outcome: "the certificates are renewed".into(), result, detail }
}

/// Whether a renewal may rewrite this file: a certificate, a kubeconfig or a key. No renewal
/// touches a CA's key or the service-account signing key, so those are not backed up.
fn is_renewable(master: &Master, path: &Path) -> bool {
    if !master.env.fs.metadata(path).is_ok_and(|file| file.kind == Kind::File && file.len < 1 << 20)
    {
        return false;
    }
    if let Some((_, authority)) = expiry(master.env.fs, path) {
        return !authority;
    }
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let certificate =
        |ending| path.with_file_name(format!("{}.{ending}", stem.trim_end_matches("-key")));
    files::read(master.env.fs, path).is_ok_and(|text| text.contains("PRIVATE KEY"))
        && !["crt", "pem"].iter().any(|ending| {
            expiry(master.env.fs, &certificate(ending)).is_some_and(|(_, authority)| authority)
        })
        && master.signing_key_path().is_none_or(|key| key != path)
}

fn expiry_of(env: Env, path: &Path, entry: &Option<FileEntry>) -> Option<Timestamp> {
    expiry_in(env.fs, path, entry.as_ref()?.content.as_deref()?).map(|(end, _)| end)
}

/// Fails if the command renewed no expiring certificate, or left one missing or expiring sooner.
fn check_renewed_files(env: Env, files: &[SideEdit], days: u32) -> Result<(), String> {
    let (mut not_renewed, mut renewed) = (Vec::new(), false);
    for file in files {
        let end = |entry| expiry_of(env, &file.path, entry);
        match (end(&file.before), end(&file.after)) {
            (Some(old), new)
                if new.is_none_or(|new| new < old && expires_within(env.clock, new, days)) =>
            {
                return Err(format!(
                    "after the renewal, the certificate in {} is unreadable or expires sooner than before",
                    file.path.display()
                ));
            }
            (Some(old), new) if expires_within(env.clock, old, days) && new == Some(old) => {
                not_renewed.push(file.path.display())
            }
            (Some(old), _) => renewed |= expires_within(env.clock, old, days),
            (None, _) => {}
        }
    }
    if renewed { Ok(()) } else { Err(format!("the renewal did not renew {}", list(not_renewed))) }
}

async fn not_renewed(master: &Master, run: &Run) -> Result<Vec<Certificate>, String> {
    let files = run.load_edits().map_err(|error| crate::cause::chain(&error))?.side_files;
    let is_renewed = |path: &Path| {
        let path = side::resolve(master.env.fs, path).unwrap_or(path.into());
        let end = |entry| expiry_of(master.env, &path, entry);
        files.iter().any(|file| file.path == path && end(&file.before) != end(&file.after))
    };
    let mut left = list_by_expiry(master).await;
    left.retain(|it| is_ours_to_renew(master, it) && !is_renewed(&it.path));
    Ok(left)
}

/// Fails if an expiring certificate was not renewed. The renewed ones stay in use, since restoring
/// the old files would only let them expire too.
pub async fn require_all_renewed(master: &Master, run: &Run, days: u32) -> Result<(), String> {
    let mut left = not_renewed(master, run).await?;
    left.retain(|it| expires_within(master.env.clock, it.expires, days));
    match list(left.iter().map(|certificate| certificate.path.display())) {
        none if none.is_empty() => Ok(()),
        paths => {
            Err(format!("the renewal did not renew {paths}\nThe others are renewed, and in use."))
        }
    }
}

/// Fails unless each static pod serves the certificate in its file.
pub async fn prove_all_served(node: &Node) -> Result<(), String> {
    for component in node.components() {
        verify_served_certificate(node, component).await.map_err(|fault| fault.message)??;
    }
    Ok(())
}

/// Checks that the component serves the certificate in its file. The inner error means that it
/// could not be reached. A controller-manager or scheduler with no file serves a self-signed one.
async fn verify_served_certificate(
    node: &Node,
    component: Component,
) -> Result<Result<(), String>, Fault> {
    let flags = node.live_manifests.flags(component);
    let (flag, url) = match (component, node.member()) {
        (Component::Etcd, Some(member)) => ("cert-file", member.endpoint),
        (Component::Etcd, None) => return Ok(Ok(())),
        _ => {
            let server =
                SocketAddr::new(local::bind_address(&flags), local::secure_port(component, &flags));
            ("tls-cert-file", format!("https://{server}"))
        }
    };
    let Some(file) =
        node.live_manifests.host_file(component, flag).filter(|_| url.starts_with("https:"))
    else {
        return Ok(Ok(()));
    };
    match is_served(node.env, &file, &url).await {
        Ok(true) => Ok(Ok(())),
        Ok(false) => Err(Fault::new(
            Cause::Unhealthy,
            format!("{component} does not serve {} at {url}", file.display()),
        )),
        Err(reason) => Ok(Err(format!("{component}: {reason}"))),
    }
}
