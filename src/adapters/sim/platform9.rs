//! Platform9's nodelet, as far as its profile relies on it. It renders one pod from a template, runs
//! etcd outside that pod, and starts the kubelet.

use std::time::Duration;

use serde_json::json;

use super::World;
use super::installer::{AGENTS, Installer, NODELETD, TEMPLATE};
use crate::change::Component;

pub const RESTART: [&str; 3] = [NODELETD, "phases", "restart"];
const ETCD: &str = "etcd.service";

impl World {
    fn start_stack(&mut self, master: usize) {
        let template = self.masters[master].disk.read(TEMPLATE).unwrap_or_default();
        let last = "    name: kube-apiserver\n";
        let rendered = template
            .replace(last, &format!("    - --enable-admission-plugins=NodeRestriction\n{last}"));
        self.edit(master, Installer::Platform9.manifests(), &rendered);
        self.start_service(master, ETCD);
        self.start_service(master, Installer::Platform9.kubelet());
    }

    /// `nodeletd phases restart`.
    pub(super) fn advance_restart(&mut self, master: usize, unit: &str) -> Option<i32> {
        let (step, since) = self.masters[master].units[unit].step;
        match (step, (self.now() - since).as_secs()) {
            (0, 1..) => {
                self.stop_unit(master, Installer::Platform9.kubelet());
                self.stop_unit(master, ETCD);
                Component::CONTROL_PLANE
                    .into_iter()
                    .for_each(|component| self.terminate(master, component));
            }
            (1, 1..) if self.masters[master].processes.is_empty() => self.start_stack(master),
            (2, _) if self.works(master, Component::Apiserver) => return Some(0),
            (2, 60..) => return Some(1),
            _ => return None,
        }
        self.masters[master].units.get_mut(unit)?.step = (step + 1, self.now());
        None
    }

    pub(super) fn tick_nodelet(&mut self, master: usize) {
        let (now, machine) = (self.now(), &self.masters[master]);
        if machine.units.contains_key(ETCD)
            && !machine.processes.contains_key(&Component::Etcd)
            && self.rng.u8(..10) == 0
        {
            self.start_process(
                master,
                Component::Etcd,
                vec!["/usr/local/bin/etcd".into()],
                None,
                None,
            );
        }
        let nodelet = self.masters[master].units.get_mut(AGENTS[1]);
        let Some(nodelet) = nodelet.filter(|unit| unit.step.1 <= now) else { return };
        nodelet.step.1 = now + Duration::from_secs(2);
        if !self.masters[master].kubelet.is_running {
            self.start_stack(master);
        }
        let works = Component::CONTROL_PLANE.iter().all(|component| self.works(master, *component));
        self.write_status(master, works);
    }

    pub fn keep_nodelet_busy(&mut self, master: usize, lasts: Duration) {
        let until = self.now() + lasts;
        self.masters[master].units.get_mut(AGENTS[1]).unwrap().step.1 = until;
        self.write_status(master, false);
    }

    fn write_status(&mut self, master: usize, works: bool) {
        let status = json!({
            "pf9_kube_node_state": if works { "ok" } else { "converging" },
            "pf9_kube_service_state": works.to_string(),
            "status_check_timestamp": self.wall_clock(master).as_second(),
        });
        self.masters[master].disk.install("/var/opt/pf9/kube_status", &status.to_string());
    }
}
