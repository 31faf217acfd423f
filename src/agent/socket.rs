//! The agent's end of the Unix socket. Each message is a line of JSON. The protocol is not a stable
//! interface: a command talks only to an agent of its own version.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio_util::codec::{Framed, LinesCodec};

use super::progress_buffer::{Line, ProgressBuffer};
use super::{Agent, open_master};
use crate::host::{Error, files};
use crate::operations::request::{ExecutionRequest, RunError, await_local_lock};
use crate::ports::fs::{File, Lock, Open};
use crate::ports::{Env, Listener, Stream};

const DIRECTORY: &str = "/run/quorate";
pub const PATH: &str = "/run/quorate/agent.sock";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Execute {
        config_dir: PathBuf,
        order: Box<ExecutionRequest>,
    },
    Follow,
    /// Sent after `Execute`: stops the run, unless it has touched the master. Closing the
    /// connection does not stop it.
    Cancel,
}

/// A request contains a change, which may have been 10 MiB before it was escaped.
const MAX_LINE_BYTES: usize = 128 << 20;

/// Either end of a connection.
pub struct Channel(Framed<Box<dyn Stream>, LinesCodec>);

impl Channel {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Self(Framed::new(stream, LinesCodec::new_with_max_length(MAX_LINE_BYTES)))
    }

    /// `None` once the other end has gone.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Option<T> {
        serde_json::from_str(&self.0.next().await?.ok()?).ok()
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Option<()> {
        self.0.send(serde_json::to_string(message).ok()?).await.ok()
    }
}

pub struct Socket {
    listener: Box<dyn Listener>,
    /// Prevents a second agent from starting.
    _lock: Box<dyn File>,
}

pub fn bind(env: Env) -> Result<Socket, Error> {
    let (folder, path) = (Path::new(DIRECTORY), Path::new(PATH));
    files::create_directory(env.fs, folder, 0o700)?;
    files::require_trusted(env.fs, folder)?;
    let lock = env.fs.open(folder, Open::Read).map_err(Error::io("open", folder))?;
    if !lock.lock(Lock::Exclusive).map_err(Error::io("lock", folder))? {
        let message = "an agent is running already; see `systemctl status quorate`";
        return Err(Error::Unrecognised(message.into()));
    }
    files::remove(env.fs, path)?;
    let listener = env.net.listen_unix(path).map_err(Error::io("listen on", path))?;
    Ok(Socket { listener, _lock: lock })
}

pub(super) async fn serve(agent: &Rc<Agent>, mut socket: Socket) {
    loop {
        match socket.listener.accept().await {
            Ok(stream) => _ = spawn_local(handle_connection(agent.clone(), Channel::new(stream))),
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
}

async fn handle_connection(agent: Rc<Agent>, mut channel: Channel) -> Option<()> {
    channel.send(&VERSION).await?;
    let (cancel, cancelled) = watch::channel(false);
    let feed = match channel.next().await? {
        Request::Execute { config_dir, order: request } => {
            let feed = Rc::<ProgressBuffer>::default();
            spawn_local(execute_request(agent, config_dir, *request, feed.clone(), cancelled));
            feed
        }
        Request::Follow => {
            Some(agent.progress.borrow().clone()).filter(|feed| feed.is_running())?
        }
        Request::Cancel => return None,
    };
    let mut index = 0;
    loop {
        tokio::select! {
            biased;
            line = feed.line(index) => {
                channel.send(line.as_ref()?).await?;
                index += 1;
                if let Some(Line::Finished(_)) = line {
                    return None;
                }
            }
            request = channel.next::<Request>() => {
                cancel.send_replace(matches!(request?, Request::Cancel));
            }
        }
    }
}

async fn execute_request(
    agent: Rc<Agent>,
    config_dir: PathBuf,
    request: ExecutionRequest,
    feed: Rc<ProgressBuffer>,
    cancelled: watch::Receiver<bool>,
) {
    let ready = async {
        let master = open_master(agent.env, &config_dir)?;
        let local_lock = await_local_lock(&master, request.lock_wait, &*feed, &cancelled).await?;
        Ok((master, local_lock))
    };
    match ready.await {
        Ok((master, local_lock)) => {
            drop(agent.execute(&master, request, local_lock, feed, cancelled).await)
        }
        Err(fault) => feed.finish(Err(RunError::Other(fault))),
    }
}
