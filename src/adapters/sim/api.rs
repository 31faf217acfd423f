//! The HTTP servers: as much of the Kubernetes API as quorate asks for, and the health endpoints.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use http::{Method, Request};
use serde_json::{Value, json};

use super::election::Lease;
use super::installer::Installer;
use super::{Port, World, or_hang};
use crate::change::Component;
use crate::ports::http::{HttpClient, Reply};

/// A mirror pod is brought up to date this often.
const MIRROR_LAG: Duration = Duration::from_secs(20);

pub struct Api {
    /// By component.
    pub leases: [Lease; 4],
    pub kubeadm_config: Value,
    pub events: Vec<Value>,
    /// How many connections the load balancer has had.
    pub(super) balanced: usize,
    /// By master, when its kubelet last reported, and its mirror pods in JSON.
    mirrors: BTreeMap<usize, (Duration, Vec<String>)>,
}

impl Default for Api {
    fn default() -> Self {
        let configuration = "apiServer: {}\napiVersion: kubeadm.k8s.io/v1beta4\ncontrollerManager: {}\n\
                             kind: ClusterConfiguration\nscheduler: {}\n";
        let kubeadm_config = json!({
            "metadata": {"resourceVersion": 1},
            "data": {"ClusterConfiguration": configuration},
        });
        Self {
            leases: Default::default(),
            kubeadm_config,
            events: Vec::new(),
            balanced: 0,
            mirrors: BTreeMap::new(),
        }
    }
}

pub(super) struct Client {
    pub port: Port,
    pub is_admin: bool,
}

type Answer = (u16, String);

fn ok(body: impl ToString) -> Answer {
    (200, body.to_string())
}

fn status(code: u16) -> Answer {
    (code, "{}".into())
}

#[async_trait(?Send)]
impl HttpClient for Client {
    async fn send(&self, request: Request<Vec<u8>>) -> Result<Reply, String> {
        let authority = request.uri().authority().map_or("", |it| it.as_str());
        let (server, component) = self.port.dial(authority).await?;
        let answer = |world: &mut World, _| {
            let (status, body) = world.answer(server, component, self.is_admin, &request)?;
            Some(Reply { status, body, date: Some(world.wall_clock(server)) })
        };
        let reply = match *request.method() {
            Method::GET => self.port.query(answer),
            _ => self.port.effect("request", answer),
        };
        Ok(or_hang(reply.flatten()).await)
    }
}

impl World {
    /// `None` if the request hangs.
    fn answer(
        &mut self,
        server: usize,
        component: Component,
        is_admin: bool,
        request: &Request<Vec<u8>>,
    ) -> Option<Answer> {
        let works = self.works(server, component);
        Some(match (component, request.uri().path()) {
            (_, "/healthz" | "/livez" | "/readyz") if works => ok("ok"),
            (_, "/healthz" | "/livez" | "/readyz") if self.masters[server].is_ready(component) => {
                (500, "[-]etcd failed".into())
            }
            (_, "/healthz" | "/livez" | "/readyz") => (500, "[-]poststarthook failed".into()),
            (Component::Apiserver, "/version") => ok(json!({"gitVersion": "v1.34.3"})),
            (Component::Apiserver, "/metrics") => {
                let process = &self.masters[server].processes[&component];
                ok(format!(
                    "process_start_time_seconds {}\napiserver_request_duration_seconds_bucket{{verb=\"GET\",le=\"1\"}} 9\n{}{}",
                    process.pid,
                    process.authentication.metrics(),
                    process.keys.metrics()
                ))
            }
            (Component::Apiserver, "/api")
                if !is_admin
                    && self.masters[server].processes[&component].authentication.locks_out() =>
            {
                status(401)
            }
            (Component::Apiserver, "/api") => ok(
                json!({"serverAddressByClientCIDRs": [{"serverAddress": self.masters[server].address}]}),
            ),
            (Component::Apiserver, _) if !is_admin => status(403),
            (Component::Apiserver, "/openid/v1/jwks") => ok(self.keys_of(server).key_set()),
            (Component::Apiserver, _) => works.then(|| self.answer_from_etcd(server, request))?,
            (_, "/metrics") => {
                let leads = u8::from(self.leads(server, component));
                ok(format!("leader_election_master_status{{name=\"{component}\"}} {leads}\n"))
            }
            _ => status(404),
        })
    }

    fn answer_from_etcd(&mut self, server: usize, request: &Request<Vec<u8>>) -> Answer {
        let (path, query) = (request.uri().path(), request.uri().query().unwrap_or_default());
        let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        let (folder, name) = path.rsplit_once('/').unwrap_or_default();
        match (request.method().as_str(), folder.rsplit('/').next().unwrap_or_default(), name) {
            ("GET", "leases", _) if folder.contains("kube-node-lease") => {
                match self.running_kubelet(name) {
                    Some(master) => {
                        ok(json!({"metadata": {}, "spec": {"renewTime": self.wall_clock(master)}}))
                    }
                    None => status(404),
                }
            }
            ("GET", "proxy", "configz") => {
                let master = folder.rsplit('/').nth(1).and_then(|node| self.running_kubelet(node));
                let process =
                    master.and_then(|it| self.masters[it].processes.get(&Component::Kubelet));
                process.map_or(status(503), |it| ok(json!({"kubeletconfig": it.config})))
            }
            (_, "leases", _) => {
                Component::named(name).map_or(status(404), |it| self.lease(it, &body))
            }
            (_, "configmaps", "kubeadm-config") if self.setup.installer == Installer::Kubeadm => {
                self.kubeadm_config(body, query.contains("dryRun"))
            }
            ("GET", "endpoints", "kubernetes") => {
                let serving = self.all().filter(|master| self.works(*master, Component::Apiserver));
                let addresses =
                    Vec::from_iter(serving.map(|it| json!({"ip": self.masters[it].address})));
                ok(json!({"subsets": [{"addresses": addresses}]}))
            }
            ("GET", "kube-system", "pods") => {
                let all = self.api.mirrors.values().flat_map(|(_, pods)| pods).map(String::as_str);
                ok(format!(r#"{{"items":[{}]}}"#, Vec::from_iter(all).join(",")))
            }
            ("GET", "v1", "nodes") => {
                let is_chosen = |it: &usize| match query.split_once("metadata.name%3D") {
                    Some((_, rest)) => rest.split('&').next() == Some(&self.masters[*it].name),
                    None => !query.contains("labelSelector") || query.contains("control-plane"),
                };
                ok(
                    json!({"items": Vec::from_iter(self.all().filter(is_chosen).map(|it| self.node(it)))}),
                )
            }
            ("PATCH", "nodes", _) => {
                let node = self.masters.iter_mut().find(|machine| machine.name == name);
                node.into_iter()
                    .for_each(|node| node.is_cordoned = body["spec"]["unschedulable"] == true);
                status(200)
            }
            ("GET", "namespaces", "kube-system") => {
                ok(json!({"metadata": {"uid": "this-cluster"}}))
            }
            ("POST", _, "token") => ok(
                json!({"status": {"token": self.keys_of(server).token(), "expirationTimestamp": "2040-01-01T00:00:00Z"}}),
            ),
            ("PATCH", "secrets", "frozen") => status(422),
            ("PATCH", "secrets", _) => {
                self.write_secret(server, name);
                status(200)
            }
            ("POST", _, "events") => {
                self.api.events.push(body);
                status(201)
            }
            ("GET", "v1" | "proxy", _) => ok(json!({"items": []})),
            _ => status(404),
        }
    }

    /// With a body, it is the write that frees the lease.
    fn lease(&mut self, component: Component, body: &Value) -> Answer {
        let lease = &mut self.api.leases[component as usize];
        if !body.is_null() {
            let is_current = body["metadata"]["resourceVersion"] == lease.version;
            lease.holder.take_if(|_| is_current);
            return status(if is_current { 200 } else { 409 });
        }
        let holder =
            lease.holder.map(|(master, pid)| format!("{}_{pid}", self.masters[master].name));
        ok(json!({
            "metadata": {"resourceVersion": lease.version},
            "spec": {
                "holderIdentity": holder.unwrap_or_default(),
                "acquireTime": lease.acquired,
                "renewTime": lease.renewed,
                "leaseDurationSeconds": 15,
                "leaseTransitions": lease.transitions,
            },
        }))
    }

    fn kubeadm_config(&mut self, mut new: Value, is_dry_run: bool) -> Answer {
        let version =
            self.api.kubeadm_config["metadata"]["resourceVersion"].as_u64().unwrap_or_default();
        if !new.is_null() && new["metadata"]["resourceVersion"] != version {
            return status(409);
        } else if !new.is_null() && !is_dry_run {
            new["metadata"]["resourceVersion"] = (version + 1).into();
            self.api.kubeadm_config = new;
        }
        ok(&self.api.kubeadm_config)
    }

    fn running_kubelet(&self, node: &str) -> Option<usize> {
        self.masters.iter().position(|machine| machine.name == node && machine.kubelet.is_running)
    }

    pub fn node(&self, master: usize) -> Value {
        let machine = &self.masters[master];
        let pods =
            machine.processes.get(&Component::Kubelet).map(|it| it.config["maxPods"].to_string());
        let ready = if machine.kubelet.is_running { "True" } else { "Unknown" };
        json!({
            "metadata": {"name": machine.name, "labels": {"node-role.kubernetes.io/control-plane": ""}},
            "spec": {"unschedulable": machine.is_cordoned},
            "status": {
                "addresses": [{"address": machine.address}],
                "capacity": {"cpu": "4", "memory": "8Gi", "pods": pods},
                "conditions": [{"type": "Ready", "status": ready, "message": "the kubelet is silent"}],
                "nodeInfo": {"bootID": machine.boot_id()},
            },
        })
    }

    pub(super) fn tick_mirrors(&mut self, master: usize) {
        let (now, machine) = (self.now(), &self.masters[master]);
        let is_due = self.api.mirrors.get(&master).is_none_or(|(at, _)| now - *at >= MIRROR_LAG);
        let is_up = || Component::CONTROL_PLANE.iter().all(|it| self.works(master, *it));
        // The first report waits until all is up, so that a simulation need not wait for a second.
        let can_report = || {
            if self.api.mirrors.contains_key(&master) {
                self.works(master, Component::Apiserver)
            } else {
                is_up()
            }
        };
        if !is_due || !machine.kubelet.is_running || !can_report() {
            return;
        }
        let mut pods = BTreeMap::new();
        for (component, container) in &machine.kubelet.on_disk {
            let pod = pods.entry(&container.pod.name).or_insert_with(|| {
                let mut pod = json!({
                    "metadata": {
                        "name": format!("{}-{}", container.pod.name, machine.name),
                        "annotations": {"kubernetes.io/config.mirror": container.pod.uid},
                    },
                    "spec": container.pod.spec,
                    "status": {"phase": "Running", "hostIP": machine.address, "containerStatuses": []},
                });
                pod["spec"]["nodeName"] = machine.name.clone().into();
                pod
            });
            let status = json!({"name": container.name, "ready": self.works(master, *component)});
            pod["status"]["containerStatuses"].as_array_mut().unwrap().push(status);
        }
        let pods = pods.values().map(Value::to_string).collect();
        self.api.mirrors.insert(master, (now, pods));
    }
}
