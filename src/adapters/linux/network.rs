//! The kernel's interfaces and sockets.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use async_trait::async_trait;
use nix::ifaddrs::getifaddrs;
use nix::unistd::geteuid;
use procfs::net::{self, TcpState};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream, lookup_host};

use super::Linux;
use crate::ports::{Connection, Listener, Network, Stream};

#[async_trait(?Send)]
impl Network for Linux {
    fn is_local(&self, address: IpAddr) -> bool {
        let mut own = getifaddrs().into_iter().flatten().filter_map(|interface| interface.address);
        address.is_loopback()
            || own.any(|own| match address {
                IpAddr::V4(v4) => own.as_sockaddr_in().is_some_and(|own| own.ip() == v4),
                IpAddr::V6(v6) => own.as_sockaddr_in6().is_some_and(|own| own.ip() == v6),
            })
    }

    async fn lookup(&self, host: &str) -> Vec<IpAddr> {
        lookup_host((host, 0)).await.into_iter().flatten().map(|socket| socket.ip()).collect()
    }

    async fn accepts(&self, target: &str) -> bool {
        TcpStream::connect(target).await.is_ok()
    }

    fn connections(&self) -> BTreeSet<Connection> {
        let plain =
            |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
        let entries = [net::tcp(), net::tcp6()].into_iter().flatten().flatten();
        let entries = entries.filter(|entry| entry.state == TcpState::Established);
        entries.map(|entry| (plain(entry.local_address), plain(entry.remote_address))).collect()
    }

    async fn connect_tcp(&self, target: SocketAddr) -> io::Result<Box<dyn Stream>> {
        Ok(Box::new(TcpStream::connect(target).await?))
    }

    async fn listen_tcp(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        Ok(Box::new(TcpListener::bind(address).await?))
    }

    async fn connect_unix(&self, path: &Path) -> io::Result<Box<dyn Stream>> {
        Ok(Box::new(UnixStream::connect(path).await?))
    }

    fn listen_unix(&self, path: &Path) -> io::Result<Box<dyn Listener>> {
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        Ok(Box::new(listener))
    }
}

#[async_trait(?Send)]
impl Listener for TcpListener {
    async fn accept(&mut self) -> io::Result<Box<dyn Stream>> {
        Ok(Box::new(TcpListener::accept(self).await?.0))
    }
}

#[async_trait(?Send)]
impl Listener for UnixListener {
    async fn accept(&mut self) -> io::Result<Box<dyn Stream>> {
        loop {
            let (stream, _) = UnixListener::accept(self).await?;
            if stream.peer_cred().is_ok_and(|peer| peer.uid() == geteuid().as_raw()) {
                return Ok(Box::new(stream));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_table_shows_a_connection() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        assert!(
            Linux
                .connections()
                .contains(&(client.local_addr().unwrap(), client.peer_addr().unwrap()))
        );
    }
}
