//! A new image must be on the node before the old pod stops, and a new etcd image must be
//! compatible with the data.

use semver::Version;

use crate::change::{Component, Guard, parse_version};
use crate::checks::{Check, CheckId, Verdict};
use crate::host::runtime;
use crate::manifest::has_placeholder;
use crate::manifest::image::version_in_tag;
use crate::plan::Intended;
use crate::ports::Env;
use crate::targets::rehearsal::Binary;

pub async fn check_presence(env: Env, component: Component, intended: &Intended) -> Option<Check> {
    let (_, new) = intended.images(component)?;
    let check = |verdict, summary: String| Check::new(CheckId::Image, verdict, summary);
    Some(match is_present(env, new).await {
        Ok(true) => check(Verdict::Pass, format!("{new} is on this master")),
        Ok(false) if intended.pod.pull_policy(component) == Some("Never") => check(
            Verdict::Fail,
            format!("{new} is not on this master, and imagePullPolicy is Never"),
        ),
        Ok(false) => check(Verdict::Warn, format!("{new} is not on this master yet")).next(
            "It is pulled before anything is touched, and the change is refused if that fails.",
        ),
        Err(reason) => {
            check(Verdict::Warn, format!("cannot check whether {new} is on this master: {reason}"))
        }
    })
}

/// The version that the binary in the new image reports, once the image is on this master.
pub async fn binary_version(
    env: Env,
    component: Component,
    intended: &Intended,
) -> Option<Version> {
    let answer =
        Binary::in_new_image(component, intended)?.run(env, &["--version".into()]).await.ok()?;
    let said = crate::pattern(r"(?:Kubernetes|etcd Version:) (\S+)").captures(&answer.output)?;
    parse_version(&said[1])
}

/// Refuses an etcd image of another minor version. `running` and `pulled` are the versions that the
/// two binaries report, which take precedence over the tags.
pub fn check_etcd_version(
    old: &str,
    new: &str,
    running: Option<Version>,
    pulled: Option<Version>,
) -> Option<Check> {
    let [old_digest, new_digest] = [old, new].map(|image| image.split('@').nth(1));
    if old_digest.is_some() && old_digest == new_digest {
        return None;
    }
    let minor = |version: Version| format!("{}.{}", version.major, version.minor);
    let risk = "Another minor version changes the data, so no rollback could undo it.";
    let unknown =
        |image| Check::guard(Guard::Image, format!("{image} does not show etcd's version"));
    match (running.or_else(|| version_in_tag(old)).map(minor), pulled.or_else(|| version_in_tag(new)).map(minor)) {
        (Some(from), Some(to)) => (from != to).then(|| {
            Check::new(CheckId::Image, Verdict::Fail, format!("etcd would go from {from} to {to}"))
                .next(format!("{risk} Upgrade etcd with the cluster's own tool."))
        }),
        (_, None) => Some(unknown(new).next(format!(
            "{risk} Give a tag with the version, optionally followed by a digest: etcd:3.5.9@sha256:..."
        ))),
        (None, _) => Some(unknown(old).next(format!("{risk} Start an etcd member, so that its version can be read."))),
    }
}

pub async fn is_present(env: Env, image: &str) -> Result<bool, String> {
    if has_placeholder(image) {
        return Err("its name holds a placeholder".into());
    }
    runtime::has_image(env, image).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_etcd_image_must_be_known_to_have_the_same_minor_version() {
        let judge = |old, new, running: &str| {
            check_etcd_version(old, new, parse_version(running), None)
                .map(|check| (check.verdict, check.guard))
        };
        let (unknown, other) = ((Verdict::Fail, Some(Guard::Image)), (Verdict::Fail, None));
        assert_eq!(judge("etcd:3.5.1", "mirror/etcd:3.5.9-0", ""), None);
        assert_eq!(judge("etcd:3.5.1", "etcd:3.6.0", ""), Some(other));
        assert_eq!(judge("etcd:3.5.1", "etcd:latest", "3.5.1"), Some(unknown));
        assert_eq!(judge("etcd@sha256:1", "etcd:3.5.9", ""), Some(unknown));
        assert_eq!(judge("etcd@sha256:1", "etcd:3.5.9", "3.5.1"), None);
        assert_eq!(judge("etcd@sha256:1", "etcd:3.6.0", "3.5.1"), Some(other));
        assert_eq!(judge("etcd@sha256:1", "mirror/etcd@sha256:1", ""), None);
    }

    #[test]
    fn a_mistyped_etcd_tag_can_be_put_back_to_what_the_cluster_runs() {
        assert_eq!(
            check_etcd_version("etcd:35.9", "etcd:3.5.9", parse_version("3.5.9"), None),
            None
        );
    }

    #[test]
    fn the_version_that_the_new_binary_reports_overrides_its_tag() {
        assert!(
            check_etcd_version("etcd:3.5.1", "etcd:3.5.9", None, parse_version("3.6.0")).is_some()
        );
    }

    #[test]
    fn a_version_comes_from_the_tag_and_never_from_a_port_or_a_digest() {
        let minor = |image| version_in_tag(image).map(|version| version.minor);
        assert_eq!(minor("registry.example:5000/etcd:3.5.9-0@sha256:ab"), Some(5));
        assert_eq!(minor("registry.example:5000/etcd"), None);
        assert_eq!(minor("etcd@sha256:12"), None);
    }
}
