//! The APIs that clients still use, and that the new version no longer serves.

use std::collections::{BTreeMap, BTreeSet};

use semver::Version;

use super::{Kind, UpgradeCheck};
use crate::change::parse_version;
use crate::observe::master::Master;
use crate::observe::masters;

/// Each apiserver knows only of the requests that it has served since it started.
pub(super) async fn check_removed_apis(
    master: &Master,
    target: &Version,
    check: &mut UpgradeCheck,
) {
    let node = master.node().await;
    let found = masters::find(&node).await;
    check.unchecked.extend(found.as_ref().err().map(|why| format!("the other masters: {why}")));
    let peers = found.unwrap_or_default().peers;
    let others = peers.iter().map(|peer| (peer.name.clone(), node.apiserver_at(peer.address)));
    let mut used = BTreeMap::<_, Vec<_>>::new();
    for (name, server) in
        [(master.settings.node.clone(), node.apiserver())].into_iter().chain(others)
    {
        match async { node.api.clone()?.metrics(server).await }.await {
            Ok(metrics) => removed(&metrics, target)
                .into_iter()
                .for_each(|api| used.entry(api).or_default().push(name.clone())),
            Err(reason) => check.unchecked.push(format!("the APIs in use on {name}: {reason}")),
        }
    }
    for (api, nodes) in used {
        check.add_finding(
            Kind::Api,
            None,
            format!("{api}, and clients have requested it from {}", crate::list(nodes)),
            None,
        );
    }
    if !peers.is_empty() {
        let names = crate::list(peers.iter().map(|peer| &peer.name));
        check.unchecked.push(format!(
            "hand edits and changes from `apply` on {names}; run this command there too"
        ));
    }
}

fn removed(metrics: &str, target: &Version) -> BTreeSet<String> {
    let label = crate::pattern(r#"(\w+)="([^"]*)""#);
    let describe = |line: &str| {
        let pairs = label.captures_iter(line.strip_prefix("apiserver_requested_deprecated_apis{")?);
        let labels: BTreeMap<_, _> =
            pairs.map(|pair| pair.extract().1.into()).collect::<BTreeMap<&str, &str>>();
        let release = *labels.get("removed_release")?;
        parse_version(release).filter(|it| (it.major, it.minor) <= (target.major, target.minor))?;
        let api = format!("{}/{}", labels.get("group")?, labels.get("version")?);
        Some(format!(
            "{} {} is removed in {release}",
            api.trim_start_matches('/'),
            labels.get("resource")?
        ))
    };
    metrics.lines().filter_map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_api_that_the_new_version_lacks_counts() {
        let line = |group: &str, release: &str| {
            format!(
                "apiserver_requested_deprecated_apis{{group=\"{group}\",removed_release=\"{release}\",\
                 resource=\"things\",subresource=\"\",version=\"v1beta1\"}} 1\n"
            )
        };
        let metrics =
            [line("a", "1.22"), line("b", "1.25"), line("", ""), line("c", "1.9")].concat();
        assert_eq!(
            crate::list(removed(&metrics, &Version::new(1, 22, 3))),
            "a/v1beta1 things is removed in 1.22, c/v1beta1 things is removed in 1.9"
        );
    }
}
