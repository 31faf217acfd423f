//! How a restore learns, with no etcd, that the other members have stopped for good.
//!
//! The restoring master listens on its stopped member's peer port, which the other members can
//! always reach. `rejoin` finds it there, stops its own member, and says so. Each side signs a value
//! that the other has chosen, so nothing can be forged or replayed.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{SinkExt, StreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use tokio_util::codec::{Framed, LinesCodec};

use super::keys::Keys;
use crate::ports::{Env, Listener, Stream};

const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_LINE_BYTES: usize = 4096;
/// The old members keep dialling this port too.
const MAX_CONNECTIONS: usize = 256;
/// Each includes the version of the exchange.
const ANNOUNCING: &str = "restoring 1";
const PROMISING: &str = "stopped 1";

#[derive(Serialize, Deserialize)]
struct Question {
    nonce: String,
    /// The asking member's peer address.
    from: SocketAddr,
    /// Signatures that say that it has stopped for this restore.
    stopped: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Reply {
    restore: String,
    signatures: Vec<String>,
}

/// The listening side. A new one has forgotten every promise.
pub struct Announcement<'a> {
    keys: &'a Keys,
    id: String,
    stopped: RefCell<BTreeSet<SocketAddr>>,
}

/// A restore that waits, as a member sees it.
#[derive(Clone, PartialEq)]
pub struct Announced {
    pub at: SocketAddr,
    id: String,
    /// Whether it has shown a key of this cluster.
    pub is_trusted: bool,
}

impl<'a> Announcement<'a> {
    pub fn new(keys: &'a Keys) -> Self {
        Self { keys, id: nonce(), stopped: RefCell::default() }
    }

    /// It fails while the member still has the port.
    pub async fn listen(env: Env, peer: SocketAddr) -> Result<Box<dyn Listener>, String> {
        let any: IpAddr = if peer.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let listener = env.net.listen_tcp(SocketAddr::new(any, peer.port())).await;
        listener
            .map_err(|error| format!("cannot listen on etcd's peer port, {}: {error}", peer.port()))
    }

    pub async fn serve(&self, mut listener: Box<dyn Listener>) -> Infallible {
        let mut open = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                Some(_) = open.next() => {}
                accepted = listener.accept(), if open.len() < MAX_CONNECTIONS => match accepted {
                    Ok(stream) => open.push(timeout(TIMEOUT, self.answer(stream))),
                    Err(_) => sleep(TIMEOUT).await,
                },
            }
        }
    }

    pub fn has_stopped(&self, member: SocketAddr) -> bool {
        self.stopped.borrow().contains(&member)
    }

    async fn answer(&self, stream: Box<dyn Stream>) -> Option<()> {
        let mut lines = Lines::new(stream);
        let Question { nonce, from, stopped } = lines.receive().await?;
        if self.keys.has_signed(PROMISING, &format!("{} {from}", self.id), &stopped) {
            self.stopped.borrow_mut().insert(from);
        }
        let signatures = self.keys.sign(ANNOUNCING, &format!("{} {nonce}", self.id));
        lines.send(&Reply { restore: self.id.clone(), signatures }).await
    }
}

/// The restore that waits at a peer address, if one does. With `stopped_for`, it also tells that
/// restore that the member at `own` has stopped.
pub async fn ask(
    env: Env,
    keys: &Keys,
    own: SocketAddr,
    at: SocketAddr,
    stopped_for: Option<&Announced>,
) -> Option<Announced> {
    let stopped = stopped_for.map(|it| keys.sign(PROMISING, &format!("{} {own}", it.id)));
    let question = Question { nonce: nonce(), from: own, stopped: stopped.unwrap_or_default() };
    let exchange = async {
        let mut lines = Lines::new(env.net.connect_tcp(at).await.ok()?);
        lines.send(&question).await?;
        lines.receive().await
    };
    let Reply { restore, signatures } = timeout(TIMEOUT, exchange).await.ok()??;
    let is_trusted =
        keys.has_signed(ANNOUNCING, &format!("{restore} {}", question.nonce), &signatures);
    Some(Announced { at, id: restore, is_trusted })
}

fn nonce() -> String {
    let bytes = ring::rand::generate::<[u8; 16]>(&ring::rand::SystemRandom::new());
    hex::encode(bytes.expect("the kernel gives random numbers").expose())
}

struct Lines(Framed<Box<dyn Stream>, LinesCodec>);

impl Lines {
    fn new(stream: Box<dyn Stream>) -> Self {
        Self(Framed::new(stream, LinesCodec::new_with_max_length(MAX_LINE_BYTES)))
    }

    async fn send(&mut self, message: &impl Serialize) -> Option<()> {
        self.0.send(serde_json::json!(message).to_string()).await.ok()
    }

    async fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        serde_json::from_str(&self.0.next().await?.ok()?).ok()
    }
}
