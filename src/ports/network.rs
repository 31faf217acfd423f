//! Addresses, TCP connections, and Unix sockets.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};

/// This end, and the other.
pub type Connection = (SocketAddr, SocketAddr);

#[async_trait(?Send)]
pub trait Network: Send + Sync {
    /// Whether an address is one of this host's.
    fn is_local(&self, address: IpAddr) -> bool;
    /// The addresses of a name. An address stands for itself.
    async fn lookup(&self, host: &str) -> Vec<IpAddr>;
    /// Whether anything takes a TCP connection at `HOST:PORT`. The caller sets the deadline.
    async fn accepts(&self, target: &str) -> bool;
    /// This host's established TCP connections.
    fn connections(&self) -> BTreeSet<Connection>;
    /// The caller sets the deadline.
    async fn connect_tcp(&self, target: SocketAddr) -> io::Result<Box<dyn Stream>>;
    async fn listen_tcp(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>>;
    async fn connect_unix(&self, path: &Path) -> io::Result<Box<dyn Stream>>;
    /// Only the user of this process can connect.
    fn listen_unix(&self, path: &Path) -> io::Result<Box<dyn Listener>>;
}

pub trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

#[async_trait(?Send)]
pub trait Listener {
    async fn accept(&mut self) -> io::Result<Box<dyn Stream>>;
}
