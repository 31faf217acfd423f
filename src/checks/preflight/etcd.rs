//! Refuses changes to etcd that would not take effect, or would do harm that no rollback undoes.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::image;
use crate::change::{Component, Field, Guard, go_bool, parse_version};
use crate::checks::{Check, CheckId, Verdict};
use crate::cluster::etcd::DEFAULT_QUOTA;
use crate::host::process::Process;
use crate::manifest::{Pod, etcd_variable, has_placeholder};
use crate::observe::local::Node;
use crate::plan::Intended;
use crate::ports::Fs;

const ETCD: Component = Component::Etcd;

pub async fn checks(node: &Node, intended: &Intended, process: Option<&Process>) -> Vec<Check> {
    let environment = process.map(Process::environment).unwrap_or_default();
    let checks = [
        check_environment_conflict(intended, environment),
        check_new_config_file(intended),
        check_data_directory(node.env.fs, &intended.old_pod, &intended.pod, process.is_some()),
        check_quota(node, intended).await,
        check_minor_version(node, intended).await,
    ];
    checks.into_iter().flatten().collect()
}

/// etcd ignores its flags when it has a config file, and rejects a flag that is also set by an
/// environment variable. The manifest editor handles the pod's own variables; this checks those
/// that come from the image or a script.
fn check_environment_conflict(
    intended: &Intended,
    mut environment: BTreeMap<String, String>,
) -> Option<Check> {
    environment.retain(|name, value| {
        !value.is_empty() && intended.old_pod.field(ETCD, &Field::Env(name.clone())).is_none()
    });
    let summary = intended.changed.iter().find_map(|name| {
        let variable = etcd_variable(name);
        match environment.get(&etcd_variable("config-file")) {
            Some(file) => {
                Some(format!("etcd takes its settings from {file}, and would ignore --{name}"))
            }
            None => (intended.flags.last(name).is_some() && environment.contains_key(&variable))
                .then(|| {
                    format!(
                        "etcd has {variable} in its environment, and would not start \
                         with --{name} too"
                    )
                }),
        }
    })?;
    Some(Check::new(CheckId::EtcdSettings, Verdict::Fail, summary).next("Change it there."))
}

fn check_new_config_file(Intended { old_pod: was, pod, flags, .. }: &Intended) -> Option<Check> {
    let file =
        pod.etcd_setting("config-file").filter(|_| was.etcd_setting("config-file").is_none())?;
    let ignored = flags.names().find(|name| *name != "config-file")?;
    let summary = format!(
        "etcd would take its settings from {file}, and ignore --{ignored} and all other flags"
    );
    Some(
        Check::new(CheckId::EtcdSettings, Verdict::Fail, summary)
            .next("Switch etcd to a config file by hand."),
    )
}

/// A member without its data may start a new, empty cluster, which passes every health check.
fn check_data_directory(fs: &dyn Fs, was: &Pod, pod: &Pod, running: bool) -> Option<Check> {
    let check = |verdict, summary: String| Check::new(CheckId::EtcdData, verdict, summary);
    let forced = |pod: &Pod| {
        pod.etcd_setting("force-new-cluster").is_some_and(|on| go_bool(&on) != Some(false))
    };
    if forced(pod) {
        let summary = "with force-new-cluster, a restart drops every other member for good".into();
        return Some(
            check(Verdict::Fail, summary).next("Remove that flag. Recover a lost cluster by hand."),
        );
    }
    let place = |pod: &Pod, flag| {
        let path = pod.etcd_setting(flag)?;
        Some(pod.host_path(pod.container(ETCD)?, &path).ok_or(PathBuf::from(path)))
    };
    let flag =
        ["data-dir", "wal-dir"].into_iter().find(|flag| place(was, flag) != place(pod, flag))?;
    let summary = format!("etcd's {flag} would point to another place on the host");
    Some(match place(pod, flag) {
        Some(Ok(new)) if !running && flag == "data-dir" && fs.is_dir(&new.join("member")) => {
            check(Verdict::Warn, format!("etcd will start from the data in {}", new.display()))
        }
        _ => check(Verdict::Fail, summary)
            .next("Its data does not move with it. Move it by hand, with etcd stopped."),
    })
}

/// If the local member is down, the version of another member is used.
async fn check_minor_version(node: &Node, intended: &Intended) -> Option<Check> {
    let (old, new) = intended.images(ETCD)?;
    let running = async {
        let etcd = node.etcd.as_ref().ok()?;
        for member in node.member().into_iter().chain(etcd.members()) {
            if let Ok(status) = etcd.status(&member).await {
                return parse_version(&status.version);
            }
        }
        None
    };
    image::check_etcd_version(
        old,
        new,
        running.await,
        image::binary_version(node.env, ETCD, intended).await,
    )
}

async fn check_quota(node: &Node, intended: &Intended) -> Option<Check> {
    let [old, new] =
        [&intended.old_pod, &intended.pod].map(|pod| pod.etcd_setting("quota-backend-bytes"));
    if old == new {
        return None;
    }
    let status = async {
        node.etcd.clone()?.status(&node.member().ok_or("this master is not an etcd member")?).await
    };
    let size = status.await.map(|status| status.size);
    let size = size.or_else(|reason| size_on_disk(node.env.fs, &intended.pod).ok_or(reason));
    compare_quota(old.as_deref(), new.as_deref(), size)
}

fn size_on_disk(fs: &dyn Fs, pod: &Pod) -> Option<i64> {
    let data = pod.host_path(pod.container(ETCD)?, &pod.etcd_setting("data-dir")?)?;
    fs.metadata(&data.join("member/snap/db")).ok()?.len.try_into().ok()
}

/// A quota below the database's size raises NOSPACE for the whole cluster at the next write.
fn compare_quota(old: Option<&str>, new: Option<&str>, size: Result<i64, String>) -> Option<Check> {
    const NO_LIMIT: i64 = i64::MAX;
    let bytes = |value: Option<&str>| match value.map_or(Ok(0), str::parse).ok()? {
        0 => Some(DEFAULT_QUOTA),
        ..0 => Some(NO_LIMIT),
        bytes => Some(bytes),
    };
    if let Some(placeholder) = new.filter(|value| has_placeholder(value)) {
        let summary = format!("a quota of {placeholder} may be below the database's size");
        return Some(Check::guard(Guard::Quota, summary).next("Give the quota as a number."));
    }
    // etcd itself rejects a value that is not a number.
    let quota = bytes(new).filter(|quota| *quota != NO_LIMIT)?;
    let check = |verdict, summary: String| Check::new(CheckId::Quota, verdict, summary);
    Some(match size {
        Ok(size) if size < quota => {
            check(Verdict::Pass, format!("the database uses {size} bytes of a quota of {quota}"))
        }
        Ok(size) => {
            check(Verdict::Fail, format!("a quota of {quota} bytes is below the database's {size}"))
                .next("Choose a larger quota, or compact and defragment first.")
        }
        Err(_) if bytes(old).is_some_and(|old| old <= quota) => {
            check(Verdict::Pass, format!("a quota of {quota} bytes is no lower than the old one"))
        }
        Err(reason) => {
            let summary = format!("a quota of {quota} bytes may be below the database's size");
            Check::guard(Guard::Quota, summary)
                .evidence([format!("the size is unknown: {reason}")])
                .next("Bring this member up first, or keep the quota at least as large as it is.")
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::ENV;
    use crate::change::tests::change_of;

    const OLD: &str = "kind: Pod\nspec:\n  containers:\n  - command: [etcd, --data-dir=/data]\n    \
                       volumeMounts: [{name: data, mountPath: /data}]\n  \
                       volumes: [{name: data, hostPath: {path: /var/lib/etcd}}]\n";

    fn verdict(body: &str, running: bool) -> Option<Verdict> {
        let new = crate::manifest::edit(OLD, &change_of(ETCD, body).edits).unwrap();
        check_data_directory(ENV.fs, &Pod::parse(OLD).unwrap(), &Pod::parse(&new).unwrap(), running)
            .map(|check| check.verdict)
    }

    fn moved_to(path: &str) -> String {
        format!(
            "volumes: [{{name: data, absent: true}}, {{name: b, hostPath: '{path}', mountPath: /data}}]"
        )
    }

    #[test]
    fn moving_the_data_directory_or_forcing_a_new_cluster_is_refused() {
        for body in [
            "flags: {set: {data-dir: /elsewhere}}",
            "flags: {set: {data-dir: /data/new}}",
            "flags: {set: {wal-dir: /data/wal}}",
            "flags: {remove: [data-dir]}",
            "flags: {set: {force-new-cluster: true}}",
            "env: {ETCD_FORCE_NEW_CLUSTER: 1}",
            &moved_to("/mnt/ssd"),
        ] {
            assert_eq!(verdict(body, true), Some(Verdict::Fail), "{body}");
        }
        assert_eq!(
            verdict("flags: {remove: [data-dir]}, env: {ETCD_DATA_DIR: /data/}", true),
            None
        );
    }

    #[test]
    fn a_new_config_file_would_overrule_the_flags_in_force() {
        let new = OLD.replace("[etcd,", "[etcd, --config-file=/data/etcd.yaml,");
        let [was, pod] = [OLD, &new].map(|text| Pod::parse(text).unwrap());
        let intended = Intended {
            flags: pod.flags(ETCD),
            old_pod: was,
            pod,
            changed: [].into(),
            launches: None,
        };
        assert!(check_new_config_file(&intended).unwrap().summary.contains("ignore --data-dir"));
    }

    #[test]
    fn only_a_quota_that_may_be_lower_needs_the_size() {
        let unknown =
            |old, new| compare_quota(old, new, Err("down".into())).map(|check| check.guard);
        let (refused, passed) = (Some(Some(Guard::Quota)), Some(None));
        assert_eq!(unknown(None, Some("4294967296")), passed);
        assert_eq!(unknown(Some("1000"), None), passed);
        assert_eq!(unknown(Some("1000"), Some("-1")), None);
        assert_eq!(unknown(None, Some("1000")), refused);
        assert_eq!(unknown(Some("4294967296"), Some("0")), refused);
        assert_eq!(unknown(Some("-1"), Some("4294967296")), refused);
        assert_eq!(unknown(None, Some("$(QUOTA)")), refused);
        let known = |size| compare_quota(None, Some("1000"), Ok(size)).unwrap().verdict;
        assert_eq!([999, 1000].map(known), [Verdict::Pass, Verdict::Fail]);
    }

    #[test]
    fn the_size_of_a_stopped_etcd_is_read_from_its_file() {
        let data = tempfile::tempdir().unwrap();
        let pod = Pod::parse(&OLD.replace("/var/lib/etcd", data.path().to_str().unwrap())).unwrap();
        assert_eq!(size_on_disk(ENV.fs, &pod), None);
        std::fs::create_dir_all(data.path().join("member/snap")).unwrap();
        std::fs::write(data.path().join("member/snap/db"), [0; 7]).unwrap();
        assert_eq!(size_on_disk(ENV.fs, &pod), Some(7));
    }

    #[test]
    fn a_stopped_etcd_may_be_pointed_at_restored_data() {
        let restored = tempfile::tempdir().unwrap();
        let body = moved_to(restored.path().to_str().unwrap());
        assert_eq!(verdict(&body, false), Some(Verdict::Fail));
        std::fs::create_dir(restored.path().join("member")).unwrap();
        assert_eq!(
            [false, true].map(|running| verdict(&body, running)),
            [Verdict::Warn, Verdict::Fail].map(Some)
        );
    }
}
