//! Telling this master's own components from other processes of the same name.

use std::net::SocketAddr;

use super::manifests::Manifests;
use super::process::candidates;
use crate::change::Component;
use crate::host::process::Process;
use crate::ports::Env;

/// This master's own components: its kubelet, the processes of its static pods and, if etcd is not
/// in a pod, the etcd that listens on `member`. Another etcd or apiserver may run on the same host.
pub fn own(env: Env, live: &Manifests, member: Option<SocketAddr>) -> Vec<Process> {
    candidates(env).into_iter().filter(|process| is_own(process, live, member)).collect()
}

fn is_own(process: &Process, live: &Manifests, member: Option<SocketAddr>) -> bool {
    match member {
        Some(member)
            if process.component == Component::Etcd && live.find(Component::Etcd).is_none() =>
        {
            process.listens_on(member)
        }
        _ if process.component == Component::Kubelet => process.pod_uid().is_none(),
        _ => process.pod_uid().is_some_and(|uid| is_static(&uid, live)),
    }
}

/// The kubelet gives a static pod a hash as its uid, unless the manifest sets one. Pods from the
/// API have UUIDs.
fn is_static(uid: &str, live: &Manifests) -> bool {
    !uid.contains('-') || live.sources.iter().any(|source| source.text.contains(uid))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::os::fd::OwnedFd;
    use std::os::unix::process::CommandExt;
    use std::process::Command;
    use std::time::{Duration, Instant};

    use super::*;
    use crate::adapters::ENV;
    use crate::host::process::inspect;

    #[test]
    fn an_etcd_in_no_pod_counts_only_if_it_serves_the_member() {
        let [served, other] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let member = served.local_addr().unwrap();
        let start = |socket: TcpListener| {
            Command::new("sleep")
                .arg0("etcd")
                .arg("600")
                .stdin(OwnedFd::from(socket))
                .spawn()
                .unwrap()
        };
        let mut children = [served, other].map(start);
        let deadline = Instant::now() + Duration::from_secs(30);
        let seen = children.each_ref().map(|child| {
            loop {
                // Its arguments may show a moment after it has started.
                match inspect(ENV, child.id(), vec!["etcd".into()]) {
                    None if Instant::now() < deadline => std::thread::yield_now(),
                    found => {
                        break found.map(|etcd| is_own(&etcd, &Manifests::default(), Some(member)));
                    }
                }
            }
        });
        children.iter_mut().for_each(|child| _ = (child.kill(), child.wait()));
        assert_eq!(seen, [Some(true), Some(false)]);
    }

    #[test]
    fn only_the_pods_of_the_kubelets_own_files_are_static() {
        let uids = ["c3cbff041f1dcbe028caf5614993ad67", "600ff28f-a8e6-45e2-9987-6cc7fa311a7c"];
        assert_eq!(uids.map(|uid| is_static(uid, &Manifests::default())), [true, false]);
    }
}
