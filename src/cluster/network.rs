//! Addresses, and which of them are this machine's.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nix::ifaddrs::getifaddrs;

pub fn is_local(address: IpAddr) -> bool {
    let mut own = getifaddrs().into_iter().flatten().filter_map(|interface| interface.address);
    address.is_loopback()
        || own.any(|own| match address {
            IpAddr::V4(v4) => own.as_sockaddr_in().is_some_and(|own| own.ip() == v4),
            IpAddr::V6(v6) => own.as_sockaddr_in6().is_some_and(|own| own.ip() == v6),
        })
}

/// One address of a URL's host, preferring one that peers see on this machine: a master's own name
/// often resolves to a loopback address too.
pub async fn resolve(host: &str) -> Option<IpAddr> {
    let lookup = tokio::net::lookup_host((unbracket(host), 0));
    let found = tokio::time::timeout(Duration::from_secs(3), lookup).await.ok()?.ok()?;
    found.map(|socket: SocketAddr| socket.ip()).min_by_key(|ip| (ip.is_loopback(), !is_local(*ip)))
}

pub fn unbracket(host: &str) -> &str {
    host.trim_matches(['[', ']'])
}
