//! The small ports: Unix sockets, programs and the clock.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::process::Command;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Subject, eventually};

pub async fn a_unix_socket_carries_bytes_once_something_listens(
    Subject { env, scratch }: Subject<'_>,
) {
    let path = scratch.join("socket");
    assert!(env.net.connect_unix(&path).await.is_err());
    let mut listener = env.net.listen_unix(&path).unwrap();
    env.net.connect_unix(&path).await.unwrap().write_all(b"hello").await.unwrap();
    let mut text = String::new();
    listener.accept().await.unwrap().read_to_string(&mut text).await.unwrap();
    assert_eq!(text, "hello");
}

pub async fn a_program_gets_its_input_and_gives_its_exit_code(Subject { env, .. }: Subject<'_>) {
    let run = async |program: &str| env.exec.run(Command::new(program), b"input").await;
    assert_eq!(run("/bin/cat").await.unwrap().stdout, b"input");
    assert_eq!(run("/bin/false").await.unwrap().status.code(), Some(1));
    assert_eq!(run("/no/such/program").await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(env.exec.off_thread(|| 7).await, 7);
}

pub async fn the_clock_advances_and_addresses_stand_for_themselves(
    Subject { env, .. }: Subject<'_>,
) {
    let (first, number) = (env.now(), env.clock.random());
    eventually("another reading", async || env.now() > first && env.clock.random() != number).await;
    let [loopback, other] = [[127, 0, 0, 1], [198, 51, 100, 1]].map(IpAddr::from);
    assert_eq!(env.net.lookup("127.0.0.1").await, [loopback]);
    assert!(env.net.is_local(loopback) && !env.net.is_local(other));
}
