//! systemd over D-Bus, using only calls that version 219 has.

use std::cell::Cell;
use std::path::Path;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_util::StreamExt;
use tokio::sync::Mutex;
use zbus::proxy::CacheProperties;
use zbus::{Connection, OwnedObjectPath, Variant};

use super::Linux;
use crate::ports::units::{DONE, Error, Job, Main, UnitFiles, UnitState, Units};

/// How long systemd may take to answer a call, as against carrying out a job.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// For the bus to come back, and systemd to join it.
const BUS_RESTART: Duration = Duration::from_secs(3);

#[zbus::proxy(
    interface = "org.freedesktop.systemd1.Manager",
    default_service = "org.freedesktop.systemd1",
    default_path = "/org/freedesktop/systemd1"
)]
trait Manager {
    fn subscribe(&self) -> zbus::Result<()>;
    fn reload(&self) -> zbus::Result<()>;
    fn load_unit(&self, name: &str) -> zbus::Result<OwnedObjectPath>;
    #[zbus(name = "GetUnitByPID")]
    fn get_unit_by_pid(&self, pid: u32) -> zbus::Result<OwnedObjectPath>;
    fn start_unit(&self, name: &str, mode: &str) -> zbus::Result<OwnedObjectPath>;
    fn stop_unit(&self, name: &str, mode: &str) -> zbus::Result<OwnedObjectPath>;
    fn restart_unit(&self, name: &str, mode: &str) -> zbus::Result<OwnedObjectPath>;
    fn reset_failed_unit(&self, name: &str) -> zbus::Result<()>;
    fn kill_unit(&self, name: &str, whom: &str, signal: i32) -> zbus::Result<()>;
    fn start_transient_unit(
        &self,
        name: &str,
        mode: &str,
        properties: &[(&str, Variant<'_>)],
        auxiliary: &[(&str, &[(&str, Variant<'_>)])],
    ) -> zbus::Result<OwnedObjectPath>;

    #[zbus(signal)]
    fn job_removed(&self, id: u32, job: OwnedObjectPath, unit: String, result: String);
}

#[zbus::proxy(
    interface = "org.freedesktop.systemd1.Unit",
    default_service = "org.freedesktop.systemd1"
)]
trait Unit {
    #[zbus(property)]
    fn load_state(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn active_state(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn id(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn fragment_path(&self) -> zbus::Result<String>;
    #[zbus(property)]
    fn drop_in_paths(&self) -> zbus::Result<Vec<String>>;
    #[zbus(property)]
    fn need_daemon_reload(&self) -> zbus::Result<bool>;
    /// The id is 0 if none is queued.
    #[zbus(property)]
    fn job(&self) -> zbus::Result<(u32, OwnedObjectPath)>;
}

#[zbus::proxy(
    interface = "org.freedesktop.systemd1.Service",
    default_service = "org.freedesktop.systemd1"
)]
trait Service {
    #[zbus(property, name = "MainPID")]
    fn main_pid(&self) -> zbus::Result<u32>;
    #[zbus(property)]
    fn exec_main_code(&self) -> zbus::Result<i32>;
    #[zbus(property)]
    fn exec_main_status(&self) -> zbus::Result<i32>;
    #[zbus(property)]
    fn exec_main_start_timestamp_monotonic(&self) -> zbus::Result<u64>;
}

/// The one connection of this process.
static BUS: Mutex<Option<Bus>> = Mutex::const_new(None);

#[async_trait(?Send)]
impl Units for Linux {
    async fn state(&self, unit: &str) -> Result<UnitState, Error> {
        call(async |bus| bus.state(unit).await).await
    }

    async fn main(&self, unit: &str) -> Result<Option<Main>, Error> {
        call(async |bus| bus.main(unit).await).await
    }

    async fn files(&self, unit: &str) -> Result<Option<UnitFiles>, Error> {
        call(async |bus| bus.files(unit).await).await
    }

    async fn of_process(&self, pid: u32) -> Result<Option<String>, Error> {
        call(async |bus| bus.of_process(pid).await).await
    }

    async fn run_job(&self, unit: &str, job: Job<'_>) -> Result<String, Error> {
        let asked = Cell::new(false);
        call(async |bus| match job {
            Job::Start => bus.job(unit, bus.manager.start_unit(unit, "replace")).await,
            Job::Stop => bus.job(unit, bus.manager.stop_unit(unit, "replace")).await,
            Job::Restart => bus.job(unit, bus.manager.restart_unit(unit, "replace")).await,
            Job::RunScript(script) => {
                if asked.replace(true) && bus.state(unit).await? != UnitState::Missing {
                    return Ok(DONE.into());
                }
                let properties = script_properties(script);
                bus.job(unit, bus.manager.start_transient_unit(unit, "fail", &properties, &[]))
                    .await
            }
        })
        .await
    }

    async fn kill(&self, unit: &str) -> Result<(), Error> {
        call(async |bus| bus.manager.kill_unit(unit, "all", nix::libc::SIGKILL).await).await
    }

    async fn reset(&self, unit: &str) {
        // It fails only for a unit that is not loaded, which has nothing to clear.
        let _ = call(async |bus| bus.manager.reset_failed_unit(unit).await).await;
    }

    async fn reload(&self) -> Result<(), Error> {
        call(async |bus| bus.manager.reload().await).await
    }

    async fn reboot(&self) -> Result<(), Error> {
        let ask =
            async |bus: &Bus| bus.manager.start_unit("reboot.target", "replace-irreversibly").await;
        call(ask).await.map(drop)
    }
}

pub(super) fn script_properties(script: &Path) -> [(&'static str, Variant<'static>); 5] {
    let words = vec!["/bin/sh".to_owned(), script.to_string_lossy().into()];
    [
        ("Description", Variant::from("quorate: a host command")),
        ("ExecStart", Variant::from(vec![("/bin/sh", words, false)])),
        // Naming the user sets HOME and LOGNAME, as in an operator's shell.
        ("User", Variant::from("root")),
        ("RemainAfterExit", Variant::from(true)),
        // What a finished command leaves running is meant to run.
        ("KillMode", Variant::from("process")),
    ]
}

/// Every call outlives one restart of the bus.
async fn call<T>(ask: impl AsyncFn(&Bus) -> zbus::Result<T>) -> Result<T, Error> {
    let answer = async {
        let known = BUS.lock().await.clone();
        if let Some(bus) = known {
            let answer = ask(&bus).await;
            if answer.is_ok() || bus.is_open().await {
                return answer;
            }
        }
        let bus = Bus::connect().await?;
        *BUS.lock().await = Some(bus.clone());
        ask(&bus).await
    };
    answer.await.map_err(|error| Error::Bus(error.into()))
}

#[derive(Clone)]
struct Bus {
    connection: Connection,
    manager: ManagerProxy<'static>,
}

impl Bus {
    async fn connect() -> zbus::Result<Self> {
        let (began, once) = (Instant::now(), async || {
            let connection =
                zbus::connection::Builder::system().method_timeout(CALL_TIMEOUT).build().await?;
            let manager = ManagerProxy::new(&connection).await?;
            // Without this, systemd does not announce the end of a job.
            manager.subscribe().await?;
            Ok(Self { connection, manager })
        });
        loop {
            match once().await {
                Err(_) if began.elapsed() < BUS_RESTART => {
                    tokio::time::sleep(BUS_RESTART / 10).await
                }
                other => return other,
            }
        }
    }

    async fn is_open(&self) -> bool {
        async { zbus::fdo::DBusProxy::new(&self.connection).await?.get_id().await }.await.is_ok()
    }

    async fn unit(&self, path: OwnedObjectPath) -> zbus::Result<UnitProxy<'_>> {
        UnitProxy::builder(&self.connection)
            .path(path)
            .cache_properties(CacheProperties::No)
            .build()
            .await
    }

    async fn service(&self, path: OwnedObjectPath) -> zbus::Result<ServiceProxy<'_>> {
        ServiceProxy::builder(&self.connection)
            .path(path)
            .cache_properties(CacheProperties::No)
            .build()
            .await
    }

    async fn files(&self, unit: &str) -> zbus::Result<Option<UnitFiles>> {
        let proxy = self.unit(self.manager.load_unit(unit).await?).await?;
        if proxy.load_state().await? != "loaded" {
            return Ok(None);
        }
        let paths = [proxy.fragment_path().await?].into_iter().chain(proxy.drop_in_paths().await?);
        let paths = paths.map(Into::into).collect();
        Ok(Some(UnitFiles { paths, are_stale: proxy.need_daemon_reload().await? }))
    }

    async fn of_process(&self, pid: u32) -> zbus::Result<Option<String>> {
        // It is an error to ask about a process that has ended, or that is in no unit.
        let path = match self.manager.get_unit_by_pid(pid).await {
            Err(zbus::Error::MethodError(..)) => return Ok(None),
            found => found?,
        };
        let name = self.unit(path.clone()).await?.id().await?;
        let is_main =
            name.ends_with(".service") && self.service(path).await?.main_pid().await? == pid;
        Ok(is_main.then_some(name))
    }

    async fn state(&self, unit: &str) -> zbus::Result<UnitState> {
        let proxy = self.unit(self.manager.load_unit(unit).await?).await?;
        // Asked first, so that a unit which starts between the two questions counts as running.
        let is_queued = proxy.job().await?.0 != 0;
        Ok(match proxy.active_state().await?.as_str() {
            // At boot, the agent is up while other units still wait for their turn.
            "inactive" if is_queued => UnitState::Running,
            "inactive" if proxy.load_state().await? == "not-found" => UnitState::Missing,
            "inactive" | "failed" => UnitState::Stopped,
            "deactivating" => UnitState::Stopping,
            _ => UnitState::Running,
        })
    }

    async fn main(&self, unit: &str) -> zbus::Result<Option<Main>> {
        const CLD_EXITED: i32 = 1;
        let proxy = self.service(self.manager.load_unit(unit).await?).await?;
        let started = Duration::from_micros(proxy.exec_main_start_timestamp_monotonic().await?);
        if started.is_zero() {
            return Ok(None);
        }
        Ok(Some(match proxy.exec_main_code().await? {
            0 => {
                let now = nix::time::ClockId::CLOCK_MONOTONIC.now().map_or(started, Duration::from);
                Main::Running { age: now.saturating_sub(started) }
            }
            CLD_EXITED => Main::Exited(proxy.exec_main_status().await?),
            _ => Main::Killed(proxy.exec_main_status().await?),
        }))
    }

    /// How the job that `call` queues has ended.
    async fn job(
        &self,
        unit: &str,
        call: impl Future<Output = zbus::Result<OwnedObjectPath>>,
    ) -> zbus::Result<String> {
        // systemd may have been started anew, and have forgotten the subscription.
        let _ = self.manager.subscribe().await;
        // Listening starts first, because a quick job ends before the call returns.
        let mut ended = self.manager.receive_job_removed_with_args(&[(2, unit)]).await?;
        let job = call.await?;
        while let Some(signal) = ended.next().await {
            let signal = signal.args()?;
            if signal.job == job {
                return Ok(signal.result);
            }
        }
        Err(zbus::Error::Failure("the bus closed the connection".into()))
    }
}
