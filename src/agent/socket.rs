//! The agent's end of the Unix socket. Each message is a line of JSON. It is no interface: a command
//! talks only to an agent of its own version.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::spawn_local;

use super::feed::{Feed, Line};
use super::{Agent, open_master};
use crate::host::{Error, files};
use crate::run::order::{Mishap, Order, await_turn};

const FOLDER: &str = "/run/quorate";
pub const PATH: &str = "/run/quorate/agent.sock";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Order {
        config_dir: PathBuf,
        order: Box<Order>,
    },
    Follow,
    /// After an order: stop, unless the master has been touched. Hanging up stops nothing.
    Cancel,
}

pub struct Incoming(Lines<BufReader<OwnedReadHalf>>);
pub struct Outgoing(OwnedWriteHalf);

pub fn split(stream: UnixStream) -> (Incoming, Outgoing) {
    let (incoming, outgoing) = stream.into_split();
    (Incoming(BufReader::new(incoming).lines()), Outgoing(outgoing))
}

impl Incoming {
    pub async fn next<T: DeserializeOwned>(&mut self) -> Option<T> {
        serde_json::from_str(&self.0.next_line().await.ok()??).ok()
    }
}

impl Outgoing {
    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.write_all((serde_json::to_string(message)? + "\n").as_bytes()).await
    }
}

/// The file is the lock that keeps a second agent out.
pub fn bind() -> Result<(UnixListener, File), Error> {
    let (folder, path) = (Path::new(FOLDER), Path::new(PATH));
    files::create_directory(folder, 0o700)?;
    files::require_trusted(folder)?;
    let lock = File::open(folder).map_err(Error::io("open", folder))?;
    lock.try_lock().map_err(|_| {
        Error::Unrecognised("an agent is running already; see `systemctl status quorate`".into())
    })?;
    files::remove(path)?;
    let listener = UnixListener::bind(path).map_err(Error::io("listen on", path))?;
    fs::set_permissions(path, Permissions::from_mode(0o600))
        .map_err(Error::io("restrict", path))?;
    Ok((listener, lock))
}

pub(super) async fn serve(agent: &Rc<Agent>, (listener, _lock): (UnixListener, File)) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) if stream.peer_cred().is_ok_and(|peer| peer.uid() == 0) => {
                spawn_local(answer(agent.clone(), stream));
            }
            Ok(_) => {}
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
}

async fn answer(agent: Rc<Agent>, stream: UnixStream) -> Option<()> {
    let (mut incoming, mut outgoing) = split(stream);
    outgoing.send(&VERSION).await.ok()?;
    let (cancel, cancelled) = watch::channel(false);
    let feed = match incoming.next().await? {
        Request::Order { config_dir, order } => {
            let feed = Rc::<Feed>::default();
            spawn_local(obey(agent, config_dir, *order, feed.clone(), cancelled));
            feed
        }
        Request::Follow => Some(agent.feed.borrow().clone()).filter(|feed| feed.is_live())?,
        Request::Cancel => return None,
    };
    let mut index = 0;
    loop {
        tokio::select! {
            line = feed.line(index) => {
                outgoing.send(line.as_ref()?).await.ok()?;
                index += 1;
                if let Some(Line::Finished(_)) = line {
                    return None;
                }
            }
            request = incoming.next::<Request>() => {
                cancel.send_replace(matches!(request?, Request::Cancel));
            }
        }
    }
}

async fn obey(
    agent: Rc<Agent>,
    config_dir: PathBuf,
    order: Order,
    feed: Rc<Feed>,
    cancelled: watch::Receiver<bool>,
) {
    let ready = async {
        let master = open_master(&config_dir)?;
        let turn = await_turn(&master, order.lock_wait, &*feed, &cancelled).await?;
        Ok((master, turn))
    };
    match ready.await {
        Ok((master, turn)) => drop(agent.work(&master, order, turn, feed, cancelled).await),
        Err(fault) => feed.finish(Err(Mishap::Untouched(fault))),
    }
}
