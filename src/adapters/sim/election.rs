//! The elections among the controller-managers and among the schedulers, with client-go's timings.

use std::time::Duration;

use jiff::Timestamp;

use super::{Defect, World};
use crate::change::Component;

const LEASE_DURATION: Duration = Duration::from_secs(15);
const RENEW_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Default, Clone)]
pub struct Lease {
    /// The master and the pid.
    pub holder: Option<(usize, u32)>,
    pub acquired: Timestamp,
    pub renewed: Timestamp,
    renewed_at: Duration,
    pub transitions: u64,
    pub version: u64,
}

impl World {
    pub(super) fn tick_elections(&mut self) {
        for component in [Component::ControllerManager, Component::Scheduler] {
            self.all().for_each(|master| self.stand(master, component));
        }
    }

    pub fn leads(&self, master: usize, component: Component) -> bool {
        let own =
            self.masters[master].processes.get(&component).map(|process| (master, process.pid));
        own.is_some() && self.api.leases[component as usize].holder == own
    }

    fn stand(&mut self, master: usize, component: Component) {
        let (now, machine) = (self.now(), &self.masters[master]);
        let process = machine.processes.get(&component).filter(|it| it.next_election <= now);
        let Some(process) = process.filter(|_| machine.is_ready(component)) else { return };
        let (pid, defect, leads) = (process.pid, process.defect, self.leads(master, component));
        let lease = &self.api.leases[component as usize];
        let (silence, has_api) = (now - lease.renewed_at, self.works(master, Component::Apiserver));
        let wins = !leads && has_api && (lease.holder.is_none() || silence >= LEASE_DURATION);
        if leads && silence >= RENEW_DEADLINE {
            return self.end_process(master, component, Some("F0101 leaderelection lost"));
        }
        let (next, fatal_at) =
            (self.soon(2000..if leads || wins { 2001 } else { 4400 }), self.soon(200..1500));
        let (time, lease) = (self.wall_clock(master), &mut self.api.leases[component as usize]);
        let process = self.masters[master].processes.get_mut(&component).unwrap();
        process.next_election = next;
        if wins {
            (lease.holder, lease.acquired, lease.transitions) =
                (Some((master, pid)), time, lease.transitions + 1);
            if defect == Some(Defect::CrashAsLeader) {
                process.exits_at = Some((fatal_at, "F0101 a controller cannot start"));
            }
        }
        if wins || leads && has_api {
            (lease.renewed, lease.renewed_at, lease.version) = (time, now, lease.version + 1);
        }
        if wins {
            self.note(master, format_args!("{component} leads"));
        }
    }

    /// A scheduler that is told to stop frees its lease, and a controller-manager does not.
    pub(super) fn resign(&mut self, master: usize, component: Component) {
        if component == Component::Scheduler
            && self.leads(master, component)
            && self.works(master, Component::Apiserver)
        {
            self.api.leases[component as usize].holder = None;
        }
    }
}
