//! The `Network` and `Clients` ports: who reaches whom.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use object_store::ObjectStore;
use tokio::io::DuplexStream;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::sleep;

use super::api::Client;
use super::{Port, World, or_hang};
use crate::change::Component;
use crate::ports::etcd::EtcdConnector;
use crate::ports::http::HttpClient;
use crate::ports::{
    ApiClients, Clients, Connection, Listener, Network, OidcClient, SetupError, StoreAccess, Stream,
};
use crate::profile::EtcdAccess;

const BALANCER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 100);
const PEER_PORT: u16 = 2380;
pub(super) const REFUSED: &str = "connection refused";

impl World {
    pub(super) fn component_at(&self, port: u16) -> Option<Component> {
        match port {
            6443 => Some(Component::Apiserver),
            10257 => Some(Component::ControllerManager),
            10259 => Some(Component::Scheduler),
            _ => [PEER_PORT, self.setup.installer.etcd_port()]
                .contains(&port)
                .then_some(Component::Etcd),
        }
    }

    /// `None` while the packets are lost.
    fn route(
        &mut self,
        from: usize,
        target: SocketAddr,
    ) -> Option<Result<(usize, Component), String>> {
        let Some(component) = self.component_at(target.port()) else {
            return Some(Err(REFUSED.into()));
        };
        let to = match target.ip() {
            address if address.is_loopback() => Some(from),
            address if address == BALANCER => {
                let serves = |&it: &usize| {
                    self.masters[it].is_in_pool
                        && self.works(it, component)
                        && self.can_reach(from, it)
                };
                let pool = Vec::from_iter(self.all().filter(serves));
                self.api.balanced += 1;
                pool.get(self.api.balanced % pool.len().max(1)).copied()
            }
            address => Some(
                self.all()
                    .find(|&it| self.masters[it].address == address && self.can_reach(from, it))?,
            ),
        };
        let to = to.filter(|to| self.masters[*to].listens(component));
        Some(to.map(|to| (to, component)).ok_or(REFUSED.into()))
    }
}

impl Port {
    /// The master and the component that take a connection. It waits for as long as packets are lost.
    pub(super) async fn dial(self, authority: &str) -> Result<(usize, Component), String> {
        let target = authority.parse().map_err(|_| format!("{authority} is no address"))?;
        sleep(Duration::from_millis(or_hang(self.query(|world, _| world.rng.u64(1..4))).await))
            .await;
        loop {
            match or_hang(self.query(|world, from| world.route(from, target))).await {
                Some(answer) => return answer,
                None => sleep(Duration::from_secs(1)).await,
            }
        }
    }
}

#[async_trait(?Send)]
impl Network for Port {
    fn is_local(&self, address: IpAddr) -> bool {
        address.is_loopback()
            || self.query(|world, master| world.masters[master].address) == Some(address)
    }

    async fn lookup(&self, host: &str) -> Vec<IpAddr> {
        Vec::from_iter(host.parse())
    }

    async fn accepts(&self, target: &str) -> bool {
        self.dial(target).await.is_ok()
    }

    /// Those between etcd's members.
    fn connections(&self) -> BTreeSet<Connection> {
        let connections = self.query(|world, own| {
            let runs = |master: usize| world.masters[master].is_ready(Component::Etcd);
            let peers = world
                .all()
                .filter(|&it| it != own && runs(own) && runs(it) && world.can_reach(own, it));
            let at = |master: usize, port| SocketAddr::new(world.masters[master].address, port);
            peers
                .flat_map(|peer| {
                    [(at(own, 40000), at(peer, PEER_PORT)), (at(own, PEER_PORT), at(peer, 40000))]
                })
                .collect()
        });
        connections.unwrap_or_default()
    }

    async fn connect_tcp(&self, target: SocketAddr) -> io::Result<Box<dyn Stream>> {
        let (near, far) = tokio::io::duplex(1 << 16);
        let connect = |world: &mut World, from: usize| {
            let to = world.all().find(|it| {
                world.masters[*it].address == target.ip() && world.can_reach(from, *it)
            })?;
            Some(
                world.masters[to]
                    .peer_port
                    .as_ref()
                    .and_then(|(_, listener)| listener.send(far).ok()),
            )
        };
        or_hang(self.effect("connect", connect).flatten())
            .await
            .ok_or(ErrorKind::ConnectionRefused)?;
        Ok(Box::new(near))
    }

    async fn listen_tcp(&self, _: SocketAddr) -> io::Result<Box<dyn Listener>> {
        let (sender, receiver) = unbounded_channel();
        let listen = |world: &mut World, master: usize| {
            let machine = &mut world.masters[master];
            (!machine.listens(Component::Etcd)).then(|| machine.peer_port = Some((self.0, sender)))
        };
        or_hang(self.effect("listen", listen)).await.ok_or(ErrorKind::AddrInUse)?;
        Ok(Box::new(receiver))
    }

    async fn connect_unix(&self, path: &Path) -> io::Result<Box<dyn Stream>> {
        let (near, far) = tokio::io::duplex(1 << 16);
        let connect = |world: &mut World, master: usize| {
            let (_, _, listener) =
                world.masters[master].socket.as_ref().filter(|(_, at, _)| at == path)?;
            listener.send(far).ok()
        };
        or_hang(self.query(connect)).await.ok_or(ErrorKind::ConnectionRefused)?;
        Ok(Box::new(near))
    }

    fn listen_unix(&self, path: &Path) -> io::Result<Box<dyn Listener>> {
        let (sender, receiver) = unbounded_channel();
        self.query(|world, master| {
            world.masters[master].socket = Some((self.0, path.into(), sender))
        });
        Ok(Box::new(receiver))
    }
}

#[async_trait(?Send)]
impl Listener for UnboundedReceiver<DuplexStream> {
    async fn accept(&mut self) -> io::Result<Box<dyn Stream>> {
        Ok(Box::new(or_hang(self.recv().await).await))
    }
}

#[async_trait(?Send)]
impl Clients for Port {
    fn anonymous(&self) -> Rc<dyn HttpClient> {
        Rc::new(Client { port: *self, is_admin: false })
    }

    async fn for_kubeconfig(&self, _: &Path) -> Result<ApiClients, SetupError> {
        let address = or_hang(self.query(|world, master| world.masters[master].address)).await;
        Ok(ApiClients {
            server: format!("https://{address}:6443"),
            authenticated: Rc::new(Client { port: *self, is_admin: true }),
            anonymous: self.anonymous(),
            for_components: self.anonymous(),
        })
    }

    fn for_etcd(&self, _: &EtcdAccess) -> Result<Rc<dyn EtcdConnector>, SetupError> {
        Ok(Rc::new(*self))
    }

    fn for_store(&self, _: &StoreAccess) -> Result<Arc<dyn ObjectStore>, SetupError> {
        Ok(self.query(|world, _| world.bucket.clone()).unwrap_or_default())
    }

    async fn served_certificate(&self, _: &str) -> Result<Vec<u8>, String> {
        Err("TLS is not simulated".into())
    }

    async fn handshake(&self, _: &str, _: &str, _: &[u8]) -> Result<(), String> {
        Err("TLS is not simulated".into())
    }

    async fn oidc_issuer(&self, _: &OidcClient, url: &str) -> Result<String, String> {
        let issuer = url.split_once("/.well-known/").filter(|(it, _)| it.ends_with(".example"));
        issuer.map(|(issuer, _)| issuer.into()).ok_or(REFUSED.into())
    }

    async fn call_runtime(
        &self,
        socket: &str,
        _: &str,
        _: Vec<u8>,
    ) -> Result<Option<Vec<u8>>, String> {
        Err(format!("{socket}: {REFUSED}"))
    }
}
