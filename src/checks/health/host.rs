//! This master's files, processor, certificates and disks.

use jiff::{SignedDuration, Timestamp};

use super::{Finding, format_size};
use crate::checks::{Check, CheckId, Verdict};
use crate::observe::control_plane::{Certificate, Disk, HostView, Observations};
use crate::plan::Source;

pub const EXPIRY_WARNING: SignedDuration = SignedDuration::from_hours(30 * 24);
const HIGH_CPU_SHARE: f64 = 0.8;
/// etcd preallocates 64 MiB for each WAL file.
const MIN_FREE_BYTES: u64 = 256 << 20;
const DOCTOR: &str = "Run `quorate doctor` to see how to fix it.";

pub fn evaluate(observed: &Observations) -> Vec<Finding> {
    let host = &observed.host;
    let checks = [
        Some(shadow(host)),
        host.cpu.map(cpu),
        Some(certificates(&host.certificates, observed.at)),
        Some(disks(&host.disks)),
    ];
    checks.into_iter().flatten().map(|check| check.on(&observed.masters[0])).collect()
}

/// Each stray file, with the manifest whose pod or component it also defines.
pub fn duplicate_manifests(sources: &[Source]) -> Vec<(&Source, &Source)> {
    let clash = |a: &Source, b: &Source| {
        (&a.pod.name, &a.pod.namespace) == (&b.pod.name, &b.pod.namespace)
            || a.pod
                .containers
                .iter()
                .filter_map(|c| c.component)
                .any(|c| b.pod.container(c).is_some())
    };
    // A copy is named after its original, with something added or with another extension.
    let rank = |source: &Source| {
        let extension = source.path.extension().unwrap_or_default();
        (
            ["yaml", "yml", "json"]
                .iter()
                .position(|usual| extension == *usual)
                .unwrap_or(usize::MAX),
            source.path.file_stem() != Some(source.pod.name.as_ref()),
            source.path.as_os_str().len(),
            source.path.clone(),
        )
    };
    let original =
        |stray| sources.iter().filter(|other| clash(stray, other)).min_by_key(|other| rank(other));
    sources
        .iter()
        .filter_map(|stray| Some((stray, original(stray).filter(|o| o.path != stray.path)?)))
        .collect()
}

fn shadow(host: &HostView) -> Check {
    let lines = duplicate_manifests(&host.live_manifests)
        .into_iter()
        .map(|(stray, own)| format!("{} beside {}", stray.path.display(), own.path.display()));
    match (lines.len(), host.unreadable.len()) {
        (0, 0) => Check::pass(CheckId::Shadow, "each pod has one file"),
        (0, _) => Check::new(
            CheckId::Shadow,
            Verdict::Warn,
            "the kubelet reads files that are not valid pods",
        )
        .evidence(host.unreadable.clone())
        .next("Correct them, or move them out."),
        _ => Check::new(
            CheckId::Shadow,
            Verdict::Fail,
            "two files define one pod, and the kubelet may run either",
        )
        .evidence(lines)
        .next(DOCTOR),
    }
}

fn cpu(share: f64) -> Check {
    let summary = format!("the apiserver uses {:.0}% of the processors", share * 100.0);
    match share {
        HIGH_CPU_SHARE.. => Check::new(CheckId::Cpu, Verdict::Warn, summary)
            .next("If this lasts, find the busy client before another master's load moves here."),
        _ => Check::pass(CheckId::Cpu, summary),
    }
}

fn certificates(all: &[Certificate], now: Timestamp) -> Check {
    let Some(first) = all.iter().min_by_key(|certificate| certificate.expires) else {
        return Check::new(CheckId::Certificates, Verdict::Unknown, "none was found")
            .next("See that the manifests and the kubeconfig can be read.");
    };
    let due =
        all.iter().filter(|certificate| certificate.expires.duration_since(now) < EXPIRY_WARNING);
    let evidence = due
        .map(|certificate| format!("{}: {:.0}", certificate.path.display(), certificate.expires));
    let left = first.expires.duration_since(now);
    let summary = format!("the first of {} expires in {} days", all.len(), left.as_hours() / 24);
    match left {
        _ if left.is_negative() => {
            Check::new(CheckId::Certificates, Verdict::Fail, "a certificate has expired")
                .evidence(evidence)
                .next(DOCTOR)
        }
        _ if left < EXPIRY_WARNING => Check::new(CheckId::Certificates, Verdict::Warn, summary)
            .evidence(evidence)
            .next(DOCTOR),
        _ => Check::pass(CheckId::Certificates, summary),
    }
}

pub fn disks(disks: &[Disk]) -> Check {
    let line = |disk: &Disk| {
        format!(
            "{} has {} free of {}",
            disk.path.display(),
            format_size(disk.free as i64),
            format_size(disk.size as i64)
        )
    };
    // The kubelet starts to evict pods below 10% free.
    let short = disks.iter().filter(|disk| disk.free < MIN_FREE_BYTES.max(disk.size / 10));
    let verdict = match (
        short.clone().map(|disk| disk.free).min(),
        disks.iter().min_by_key(|disk| disk.free),
    ) {
        (Some(..MIN_FREE_BYTES), _) => Verdict::Fail,
        (Some(_), _) => Verdict::Warn,
        (None, Some(least)) => return Check::pass(CheckId::Disk, line(least)),
        (None, None) => {
            return Check::new(CheckId::Disk, Verdict::Unknown, "no file system could be measured")
                .next("See `df`.");
        }
    };
    Check::new(CheckId::Disk, verdict, "disk space is low")
        .evidence(short.map(line))
        .next("Make room.")
}
