//! The files that a simulated master begins with.

use super::World;
use super::installer::{Installer, NODELETD, TEMPLATE};
use super::keys::new_signing_key;
use crate::change::Component;

const KEY: &str = "/etc/kubernetes/pki/sa.key";
const PUBLIC_KEY: &str = "/etc/kubernetes/pki/sa.pub";

#[derive(Debug, Clone)]
pub struct Setup {
    pub masters: usize,
    pub installer: Installer,
    /// Clients come through a load balancer, which quorate takes each master out of.
    pub has_balancer: bool,
    /// systemd runs etcd, with its settings in an environment file.
    pub etcd_is_service: bool,
    /// The service-account key is real and random, and the apiservers use their keys.
    pub has_keys: bool,
}

impl Setup {
    pub const KUBEADM: Self = Self {
        masters: 3,
        installer: Installer::Kubeadm,
        has_balancer: false,
        etcd_is_service: false,
        has_keys: false,
    };
    pub const ETCD_SERVICE: Self = Self { etcd_is_service: true, ..Self::KUBEADM };
    pub const PLATFORM9: Self = Self { installer: Installer::Platform9, ..Self::KUBEADM };
    pub const ONE_MASTER: Self = Self { masters: 1, ..Self::KUBEADM };
    pub const WITH_KEYS: Self = Self { has_keys: true, ..Self::KUBEADM };
    pub const BALANCED: Self = Self { has_balancer: true, ..Self::KUBEADM };
}

/// The time-outs are shorter than the defaults, which would only add idle time.
const CONFIG: &str = "\
timeouts: {settle: 2s, verify: 90s, kubelet: 20s, restart: 2m, agents: 40s, cluster: 20s, drain: 20s}
";

const BALANCER: &str = "\
balancer:
  endpoint: https://192.0.2.100:6443
  takeOut: [/usr/bin/balancer, take-out]
  putBack: [/usr/bin/balancer, put-back]
";

impl World {
    pub(super) fn install(&mut self, master: usize) {
        let Setup { installer, has_balancer, etcd_is_service, .. } = self.setup;
        self.install_services(master, &self.etcd_settings(master));
        let containers =
            Component::CONTROL_PLANE.map(|component| self.container(master, component));
        let of_first = [KEY, PUBLIC_KEY].map(|path| self.masters[0].disk.read(path));
        let disk = &mut self.masters[master].disk;
        ["/run", "/var/lib/etcd"].into_iter().for_each(|path| disk.install_directory(path));
        disk.install(KEY, "a key that every master has, and nobody else");
        if self.setup.has_keys {
            let pair = if master == 0 { new_signing_key() } else { of_first.map(Option::unwrap) };
            [KEY, PUBLIC_KEY].iter().zip(pair).for_each(|(path, pem)| disk.install(path, &pem));
        }
        disk.install(
            "/etc/quorate/config.yaml",
            &[CONFIG, if has_balancer { BALANCER } else { "" }].concat(),
        );
        if installer == Installer::Kubeadm {
            disk.install("/etc/kubernetes/admin.conf", "");
            let pods = Component::CONTROL_PLANE.into_iter().zip(containers);
            for (component, container) in pods.skip(etcd_is_service.into()) {
                disk.install(installer.source(component), &pod(component.name(), &container));
            }
        } else {
            disk.install("/etc/os-release", "ID=ubuntu\n");
            disk.install("/etc/pf9/kube.d/kubeconfigs/admin.yaml", "");
            disk.install(NODELETD, "");
            disk.install(TEMPLATE, &pod("k8s-master", &containers[1..].concat()));
        }
    }

    fn etcd_settings(&self, master: usize) -> [(&'static str, String); 5] {
        let founder = |it: &super::Machine| format!("{}=https://{}:2380", it.name, it.address);
        let super::Machine { name, address, .. } = &self.masters[master];
        [
            ("name", name.clone()),
            ("advertise-client-urls", format!("https://{address}:2379")),
            ("initial-advertise-peer-urls", format!("https://{address}:2380")),
            ("data-dir", "/var/lib/etcd".into()),
            ("initial-cluster", Vec::from_iter(self.masters.iter().map(founder)).join(",")),
        ]
    }

    fn container(&self, master: usize, component: Component) -> String {
        let address = self.masters[master].address;
        let mut arguments = match component {
            Component::Etcd => self
                .etcd_settings(master)
                .map(|(name, value)| format!("--{name}={value}"))
                .join(" "),
            Component::Apiserver => format!(
                "--advertise-address={address} --authorization-mode=Node,RBAC --etcd-servers=https://127.0.0.1:{}",
                self.setup.installer.etcd_port()
            ),
            Component::ControllerManager => {
                format!("--bind-address=127.0.0.1 --service-account-private-key-file={KEY}")
            }
            Component::Scheduler | Component::Kubelet => "--bind-address=127.0.0.1".into(),
        };
        if component == Component::Apiserver && self.setup.has_keys {
            arguments += &format!(
                " --service-account-key-file={PUBLIC_KEY} --service-account-signing-key-file={KEY}"
            );
        }
        let arguments: String = arguments.split(' ').map(|it| format!("    - {it}\n")).collect();
        let mount = if component == Component::Etcd {
            "/var/lib/etcd\n      name: data"
        } else {
            "/etc/kubernetes/pki\n      name: pki"
        };
        format!(
            "  - command:\n    - {component}\n{arguments}    name: {component}\n    image: {component}:v1.34.3\n    \
             volumeMounts:\n    - mountPath: {mount}\n"
        )
    }
}

fn pod(name: &str, containers: &str) -> String {
    let (volume, path) =
        if name == "etcd" { ("data", "/var/lib/etcd") } else { ("pki", "/etc/kubernetes/pki") };
    format!(
        "\
apiVersion: v1
kind: Pod
metadata:
  name: {name}
  namespace: kube-system
spec:
  containers:
{containers}  hostNetwork: true
  volumes:
  - hostPath:
      path: {path}
    name: {volume}
status: {{}}
"
    )
}
