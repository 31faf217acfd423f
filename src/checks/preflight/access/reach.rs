//! Checks that everything that reaches the apiserver now still could. Otherwise a load balancer
//! would drop each master in turn, although all of them are healthy.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::config::Config;
use crate::change::{Component, Guard};
use crate::checks::Check;
use crate::cluster::api::items;
use crate::list;
use crate::observe::clients::HEALTH_PATHS;
use crate::observe::local::secure_port;

pub fn checks(before: &Config, after: &Config) -> Vec<Check> {
    check_addresses(before, after)
        .into_iter()
        .chain(check_anonymous_health(before, after))
        .collect()
}

fn check_addresses(before: &Config, after: &Config) -> Option<Check> {
    let (old, new) = (socket(before)?, socket(after)?);
    let gone = match old.ip() {
        _ if old.port() != new.port() => format!("on port {}", old.port()),
        ip if ip == new.ip() || new.ip().is_unspecified() => return None,
        ip if !ip.is_unspecified() => format!("at {ip}"),
        _ if new.ip().is_loopback() => "at any address but loopback".into(),
        _ => "at 127.0.0.1, or at a virtual address".into(),
    };
    let summary = format!("the apiserver would listen only at {new}, and no longer {gone}");
    Some(Check::guard(Guard::Addresses, summary).next(
        "kube-vip, balancers and kubeconfigs may dial it there. Move them first, or use a firewall.",
    ))
}

/// `None` for an address that the kubelet fills in. Verification after the restart covers that
/// case.
fn socket(config: &Config) -> Option<SocketAddr> {
    let any = IpAddr::from(Ipv4Addr::UNSPECIFIED);
    let address = config.value("bind-address").map_or(Ok(any), str::parse).ok()?;
    Some(SocketAddr::new(address, secure_port(Component::Apiserver, &config.flags)))
}

fn check_anonymous_health(before: &Config, after: &Config) -> Option<Check> {
    let closes = |path: &&str| allows_anonymous(before, path) && !allows_anonymous(after, path);
    let closed: Vec<_> = HEALTH_PATHS.into_iter().filter(closes).collect();
    (!closed.is_empty()).then(|| {
        let summary =
            format!("a client with no credentials could no longer request {}", list(closed));
        Check::guard(Guard::AnonymousHealth, summary).next(
            "Balancers and the kubelet check health in that way. From 1.32 on, keep those paths \
             open under `anonymous.conditions` in --authentication-config.",
        )
    })
}

fn allows_anonymous(config: &Config, path: &str) -> bool {
    let document = config.document("authentication-config").unwrap_or_default();
    let Some(rules) = document.get("anonymous") else {
        return config.is_on("anonymous-auth", true);
    };
    let mut only = items(&rules["conditions"]).peekable();
    rules["enabled"] == true && (only.peek().is_none() || only.any(|rule| rule["path"] == path))
}
