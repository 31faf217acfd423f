//! Resolves host names, and checks that an address accepts connections.

use std::net::IpAddr;

use super::http::REQUEST_TIMEOUT;
use crate::ports::Network;
use crate::text::unbracket;

/// Resolves a host to one address, preferring a non-loopback address of this machine. A master's
/// own name often resolves to a loopback address too.
pub async fn resolve(net: &dyn Network, host: &str) -> Option<IpAddr> {
    let found = tokio::time::timeout(REQUEST_TIMEOUT, net.lookup(unbracket(host))).await.ok()?;
    found.into_iter().min_by_key(|ip| (ip.is_loopback(), !net.is_local(*ip)))
}

/// Whether anything takes a TCP connection at `HOST:PORT` in time.
pub async fn accepts(net: &dyn Network, target: impl ToString) -> bool {
    tokio::time::timeout(REQUEST_TIMEOUT, net.accepts(&target.to_string())).await == Ok(true)
}
