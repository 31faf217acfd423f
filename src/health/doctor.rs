//! Known faults, each with its evidence and the commands that cure it. Nothing here does I/O.

use jiff::Timestamp;
use serde::Serialize;

use super::exam::{EXPIRY_WARNING, NEAR_QUOTA, shadows, size};
use super::observe::{EtcdView, Observations};
use super::schedule::StuckJob;
use crate::change::Component;
use crate::cluster::lock;
use crate::cluster::records::Lock;
use crate::manifest::shell_word;
use crate::profile::{EtcdAccess, Profile};

const HERE: &str = "this master";
const EACH: &str = "each master, one at a time";

#[derive(Debug, Clone, Serialize)]
pub struct Fault {
    pub name: &'static str,
    pub summary: String,
    pub evidence: Vec<String>,
    /// In order.
    pub cure: Vec<Step>,
    pub advice: Option<String>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Step {
    pub on: String,
    pub command: String,
}

pub struct Patient<'a> {
    pub seen: &'a Observations,
    pub profile: &'a Profile,
    pub etcd: &'a EtcdAccess,
    pub version: Option<semver::Version>,
    pub stuck: &'a [StuckJob],
}

impl Fault {
    fn new(
        name: &'static str,
        summary: String,
        evidence: impl IntoIterator<Item = String>,
    ) -> Self {
        Self {
            name,
            summary,
            evidence: evidence.into_iter().collect(),
            cure: Vec::new(),
            advice: None,
        }
    }

    fn run(mut self, on: &str, command: String) -> Self {
        self.cure.push(Step { on: on.into(), command });
        self
    }

    fn advise(self, advice: impl Into<String>) -> Self {
        Self { advice: Some(advice.into()), ..self }
    }
}

impl Patient<'_> {
    pub fn faults(&self) -> Vec<Fault> {
        let etcd = self.seen.etcd.as_ref().ok().and_then(|etcd| self.quota(etcd));
        let single = [self.cron_jobs(), etcd, self.certificates(), self.lock()];
        self.shadows().chain(self.crashes()).chain(single.into_iter().flatten()).collect()
    }

    fn cron_jobs(&self) -> Option<Fault> {
        let minor =
            self.version.as_ref().map(|version| version.minor).filter(|minor| *minor <= 20)?;
        let line = |job: &StuckJob| {
            format!("{}/{} has not started since {:.0}", job.namespace, job.name, job.since)
        };
        let summary =
            "CronJobs have missed more than 100 starts, and this controller then gives up".into();
        let fault = Fault::new(
            "stuck-cronjob",
            summary,
            self.stuck.first().and(Some(self.stuck))?.iter().map(line),
        );
        if minor == 20 {
            return Some(fault.run(EACH, "quorate apply --recipe cronjob-controller-v2".into()));
        }
        let patch = |fault: Fault, StuckJob { namespace, name, deadline, .. }: &StuckJob| {
            let spec = format!(r#"{{"spec":{{"startingDeadlineSeconds":{deadline}}}}}"#);
            fault.run(HERE, format!("kubectl -n {namespace} patch cronjob {name} -p '{spec}'"))
        };
        Some(
            self.stuck
                .iter()
                .fold(fault, patch)
                .advise("Only the starts missed within that deadline are then counted."),
        )
    }

    fn shadows(&self) -> impl Iterator<Item = Fault> {
        shadows(&self.seen.host.live).into_iter().map(|(stray, own)| {
            let (stray, own) = (stray.path.to_string_lossy(), own.path.to_string_lossy());
            let outside = self.profile.manifests.parent().unwrap_or(&self.profile.manifests);
            let summary = "a second file defines a pod, and the kubelet may run either".into();
            Fault::new("shadowing-file", summary, [format!("{stray} beside {own}")])
                .run(
                    HERE,
                    format!(
                        "mv --backup=numbered {} {}/",
                        shell_word(&stray),
                        shell_word(&outside.to_string_lossy())
                    ),
                )
                .advise("The pod restarts.")
        })
    }

    fn crashes(&self) -> impl Iterator<Item = Fault> {
        self.seen.host.last_words.iter().map(|(&component, words)| {
            let fault = Fault::new("crash-loop", format!("{component} is not running; it last said:"), [words.clone()]);
            match self.blamed_edit(component, words) {
                Some(edit) => fault
                    .run(HERE, format!("quorate apply --component {component} {edit}"))
                    .advise("If the component needs that flag, give it a right value with --set-flag instead."),
                None => fault.advise("The error names none of its flags. If a change caused it, see `quorate history` and `quorate revert`."),
            }
        })
    }

    /// The one flag or gate that an error names, by its name or by its value.
    fn blamed_edit(&self, component: Component, words: &str) -> Option<String> {
        let flags = self
            .seen
            .host
            .live
            .iter()
            .find(|s| s.pod.container(component).is_some())?
            .pod
            .flags(component);
        let tokens: Vec<_> =
            words.split(|c: char| c.is_whitespace() || "\"'\\:,=()[]".contains(c)).collect();
        let mut gates = flags
            .named("feature-gates")
            .flat_map(|flag| flag.entries())
            .filter_map(|e| e.split('=').next());
        if let Some(gate) = gates.find(|gate| tokens.contains(gate)) {
            return Some(format!("--feature-gate {gate}=null"));
        }
        // A path or an address in an error is a file or a peer that is missing, and no bad flag.
        let blamed = flags.all().iter().filter(|flag| {
            let by_value = flag.value.len() > 5
                && !flag.value.contains(['/', '.'])
                && tokens.contains(&&*flag.value);
            by_value
                || tokens
                    .iter()
                    .any(|word| word.starts_with('-') && word.trim_start_matches('-') == flag.name)
        });
        let [flag] = blamed.collect::<Vec<_>>()[..] else { return None };
        Some(format!("--remove-flag {}", flag.name))
    }

    fn quota(&self, etcd: &EtcdView) -> Option<Fault> {
        let full = etcd.alarms.iter().flatten().any(|alarm| alarm == "NOSPACE");
        let members: Vec<_> = etcd
            .members
            .iter()
            .filter_map(|v| Some((&v.member, v.status.as_ref().ok()?, v.quota?)))
            .collect();
        let near = |bytes: i64, quota: i64| bytes as f64 >= quota as f64 * NEAR_QUOTA;
        let tight = members.iter().any(|(_, status, quota)| near(status.size, *quota));
        let summary = match (full, tight) {
            (true, _) => "etcd has a NOSPACE alarm and takes no writes",
            (_, true) => "etcd is near its quota",
            _ => return None,
        };
        let evidence = members.iter().map(|(member, status, quota)| {
            format!(
                "{}: {} of {}, with {} in use",
                member.master(),
                size(status.size),
                size(*quota),
                size(status.in_use)
            )
        });
        let mut fault = Fault::new("etcd-quota", summary.into(), evidence);
        let (first, status, _) = members.first()?;
        let in_pod = self
            .seen
            .host
            .live
            .iter()
            .any(|source| source.pod.container(Component::Etcd).is_some());
        let crowded = members.iter().any(|(_, status, quota)| near(status.in_use, *quota));
        if tight && in_pod && crowded {
            let needed =
                members.iter().map(|(_, status, quota)| *quota.max(&(status.size * 2))).max()?;
            let glass = if full { " --break-glass --reason 'etcd is full'" } else { "" };
            let bytes = needed.max(2 << 30);
            let command = format!("quorate apply --recipe etcd-quota --param bytes={bytes}{glass}");
            // Only where it is needed: each restart is time for which the alarm stands.
            for (member, ..) in
                members.iter().filter(|(_, status, quota)| near(status.size, *quota))
            {
                fault = fault.run(&member.master(), command.clone());
            }
            if full {
                fault = fault.advise("Go one master at a time. The alarm can fail etcd's liveness probe; if a step is refused because a member is restarting, repeat it.");
            }
        } else if tight {
            // The apiserver compacts too, but not while etcd takes no writes.
            if crowded {
                fault = fault.run(
                    HERE,
                    self.etcdctl(
                        &first.endpoint,
                        &format!("compaction --physical {}", status.revision),
                    ),
                );
                fault = fault.advise(
                    "If that frees too little, raise --quota-backend-bytes where etcd is started.",
                );
            }
            for (member, ..) in &members {
                fault =
                    fault.run(HERE, self.etcdctl(&member.endpoint, "--command-timeout=10m defrag"));
            }
        }
        Some(if full {
            fault.run(HERE, self.etcdctl(&first.endpoint, "alarm disarm"))
        } else {
            fault
        })
    }

    fn etcdctl(&self, endpoint: &str, words: &str) -> String {
        let files = [("cacert", &self.etcd.ca), ("cert", &self.etcd.cert), ("key", &self.etcd.key)];
        let tls = files.into_iter().filter(|_| endpoint.starts_with("https:"));
        let tls = tls.filter_map(|(flag, path)| {
            Some(format!(" --{flag}={}", shell_word(path.as_ref()?.to_str()?)))
        });
        format!(
            "ETCDCTL_API=3 etcdctl --endpoints={}{} {words}",
            shell_word(endpoint),
            tls.collect::<String>()
        )
    }

    fn certificates(&self) -> Option<Fault> {
        let is_due = |expires: Timestamp| expires.duration_since(self.seen.at) < EXPIRY_WARNING;
        let due: Vec<_> =
            self.seen.host.certificates.iter().filter(|c| is_due(c.expires)).collect();
        let past = due.iter().map(|c| c.expires).min()? < self.seen.at;
        let summary =
            if past { "certificates have expired" } else { "certificates expire within 30 days" };
        let evidence = due.iter().map(|c| format!("{}: {:.0}", c.path.display(), c.expires));
        let fault = Fault::new("certificates", summary.into(), evidence);
        let renewal = &self.profile.renew_certificates;
        Some(match (due.iter().any(|certificate| certificate.authority), renewal.len()) {
            (true, _) => fault.advise("One is a certificate authority. Rotating that takes every node, and no one command."),
            (_, 0) => fault.advise("Renew them with the tool that built the cluster."),
            _ => renewal.iter().fold(fault, |fault, command| fault.run(HERE, command.clone())).advise("Then run `quorate doctor` on the next master."),
        })
    }

    fn lock(&self) -> Option<Fault> {
        let board = self.seen.board.as_ref().ok()?;
        let advice = lock::advice(board)?;
        let fault = Fault::new(
            "abandoned-lock",
            "the lock will not come free by itself".into(),
            [lock::describe(board, self.seen.at)],
        );
        Some(match &board.lock {
            Lock::Held(holder) => {
                fault.run(&holder.who.node, "quorate recover".into()).advise(advice)
            }
            _ => fault.advise(advice),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::health::exam::tests::{abandon_lock, etcd, healthy, source, status};
    use crate::profile::built_in;

    /// The commands for a cluster of one minor version, with one stuck CronJob or with another fault.
    fn cure(minor: u64, fault: impl FnOnce(&mut Observations)) -> Vec<String> {
        let mut seen = healthy();
        fault(&mut seen);
        let stuck =
            [StuckJob { namespace: "a".into(), name: "b".into(), since: seen.at, deadline: 200 }];
        let (profile, etcd) = (&built_in("kubeadm"), &EtcdAccess::default());
        let version = Some(semver::Version::new(1, minor, 0));
        let faults = Patient { seen: &seen, profile, etcd, version, stuck: &stuck }.faults();
        faults.into_iter().flat_map(|fault| fault.cure).map(|step| step.command).collect()
    }

    #[test]
    fn the_cure_for_a_stuck_cron_job_depends_on_the_version() {
        assert_eq!(cure(20, |_| {}), ["quorate apply --recipe cronjob-controller-v2"]);
        assert_eq!(
            cure(19, |_| {}),
            [r#"kubectl -n a patch cronjob b -p '{"spec":{"startingDeadlineSeconds":200}}'"#]
        );
        assert!(cure(21, |_| {}).is_empty());
    }

    #[test]
    fn the_copy_is_moved_and_never_the_manifest() {
        for name in ["/m/kube-scheduler.yaml.bak", "/m/a"] {
            let commands = cure(34, |seen| {
                seen.host.live.insert(0, source(name, Component::Scheduler, "--v=1"))
            });
            assert_eq!(commands, [format!("mv --backup=numbered {name} /etc/kubernetes/")]);
        }
    }

    #[test]
    fn a_crash_is_blamed_on_a_flag_only_if_the_error_names_it() {
        for (flag, words, edit) in [
            ("--profilin=false", "Error: unknown flag: --profilin", Some("--remove-flag profilin")),
            (
                "--tls-min-version=NoSuch",
                "unknown tls version \"NoSuch\"",
                Some("--remove-flag tls-min-version"),
            ),
            (
                "--feature-gates=A=true,Bad=true",
                "unrecognized feature gate: Bad",
                Some("--feature-gate Bad=null"),
            ),
            ("--kubeconfig=/etc/k.conf", "open /etc/k.conf: no such file", None),
        ] {
            let commands = cure(34, |seen| {
                seen.host.live[3] = source("/m/s.yaml", Component::Scheduler, flag);
                seen.host.last_words.insert(Component::Scheduler, words.into());
            });
            assert_eq!(
                commands,
                Vec::from_iter(
                    edit.map(|edit| format!("quorate apply --component kube-scheduler {edit}"))
                )
            );
        }
    }

    #[test]
    fn a_full_etcd_gets_a_larger_quota_unless_defragmenting_makes_room() {
        let full = |in_use| {
            cure(34, |seen| {
                etcd(seen).alarms = Ok(vec!["NOSPACE".into()]);
                (status(seen).size, status(seen).in_use) = (100, in_use);
            })
        };
        assert!(full(95)[0].contains("etcd-quota --param bytes=2147483648 --break-glass"));
        assert_eq!(full(10).iter().filter(|command| command.ends_with("defrag")).count(), 3);
        assert!(
            [95, 10].map(full).iter().all(|cure| cure.last().unwrap().ends_with("alarm disarm"))
        );
    }

    #[test]
    fn certificates_are_renewed_and_an_abandoned_run_is_recovered() {
        assert_eq!(
            cure(34, |seen| seen.host.certificates[0].expires = seen.at)[0],
            "kubeadm certs renew all"
        );
        assert_eq!(cure(34, abandon_lock), ["quorate recover"]);
    }
}
