//! Finding etcd's own programs, and running them on a folder with no network. Only they write
//! etcd's files.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::local_member::{LocalMember, RunsAs};
use crate::change::Component;
use crate::host::manifests::Manifests;
use crate::host::runtime::{self, OneOff};
use crate::host::sandbox::{self, ProgramOutput};
use crate::host::{logs, own_processes};
use crate::observe::master::Master;
use crate::ports::Env;

/// A process that is younger may be about to crash, and take its files with it.
const STEADY: Duration = Duration::from_secs(30);
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub enum Program {
    Host(PathBuf),
    InImage { image: String, name: &'static str },
}

pub struct Tools {
    pub etcd: Program,
    /// `etcdutl`, or the `etcdctl` of a release that has none.
    pub restorer: Program,
    pub can_bump_revision: bool,
}

/// A place that may have the programs.
enum Source {
    Directory(PathBuf),
    Image(String),
}

impl Tools {
    /// They come from the member's own release if possible. `outlives_member` rules out the files of
    /// its running container. `folder` must exist.
    pub async fn find(
        master: &Master,
        member: Option<&LocalMember>,
        outlives_member: bool,
        folder: &Path,
    ) -> Result<Self, String> {
        let env = master.env;
        let sources = sources(master, member, outlives_member);
        let (mut etcd, mut restorers, mut reasons) = (None, Vec::new(), Vec::new());
        let mut probe = async |program: &Program, args: &[&str]| {
            let args = Vec::from_iter(args.iter().map(|it| it.to_string()));
            let ended = tokio::time::timeout(PROBE_TIMEOUT, program.run(env, &args, folder)).await;
            let output =
                ended.unwrap_or(Err("it timed out".into())).map_err(|it| reasons.push(it)).ok()?;
            output.succeeded.then_some(output.output)
        };
        for program in sources.iter().filter_map(|it| it.program(env, "etcd")) {
            if probe(&program, &["--version"]).await.is_some() {
                etcd = Some(program);
                break;
            }
        }
        let candidates =
            sources.iter().flat_map(|it| ["etcdutl", "etcdctl"].map(|name| it.program(env, name)));
        for program in candidates.flatten() {
            let help =
                probe(&program, &["snapshot", "restore", "--help"]).await.unwrap_or_default();
            if help.contains("--bump-revision") {
                restorers = vec![(program, true)];
                break;
            }
            restorers.extend(help.contains("--initial-cluster-token").then_some((program, false)));
        }
        let missing = |name| {
            [vec![format!("cannot find {name}, in etcd's image or on this host")], reasons.clone()]
                .concat()
                .join("\n")
        };
        let etcd = etcd.ok_or_else(|| missing("the program etcd"))?;
        let (restorer, can_bump_revision) =
            restorers.into_iter().next().ok_or_else(|| missing("etcdutl or etcdctl"))?;
        Ok(Self { etcd, restorer, can_bump_revision })
    }
}

fn sources(master: &Master, member: Option<&LocalMember>, outlives_member: bool) -> Vec<Source> {
    let (env, live) = (master.env, Manifests::live(master.env.fs, master.profile()));
    let on_path = |root: PathBuf| {
        runtime::PATH.split(':').map(move |it| Source::Directory(root.join(&it[1..])))
    };
    let own = match member.map(|it| &it.runs_as) {
        Some(RunsAs::Service { launch, .. }) => Vec::from_iter(
            launch
                .program
                .parent()
                .filter(|it| it.is_absolute())
                .map(|it| Source::Directory(it.into())),
        ),
        runs_as => {
            let cached = master.store.cached_members();
            let known = crate::journal::etcd::known_cluster::KnownCluster::load(
                env.fs,
                &master.settings.state_dir,
            );
            let mut members =
                known.into_iter().flat_map(|it| it.members).map(|it| it.member).chain(cached);
            let socket = members.find(|it| it.is_local(env.net)).and_then(|it| it.socket());
            let mut running = own_processes::own(env, &live, socket);
            let has_image = runs_as.is_some();
            // These programs run as root, so they must be ones that root has started.
            running.retain(|it| {
                it.component == Component::Etcd && it.uid() == 0 && (it.age >= STEADY || !has_image)
            });
            let container = running.first().filter(|_| !outlives_member).map(|it| it.host_path(""));
            let image = if let Some(RunsAs::Pod { image, .. }) = runs_as {
                Some(Source::Image(image.clone()))
            } else {
                None
            };
            container.into_iter().flat_map(on_path).chain(image).collect()
        }
    };
    own.into_iter().chain(on_path("/".into())).collect()
}

impl Source {
    fn program(&self, env: Env, name: &'static str) -> Option<Program> {
        match self {
            Self::Directory(path) => {
                Some(path.join(name)).filter(|it| env.fs.is_file(it)).map(Program::Host)
            }
            Self::Image(image) => Some(Program::InImage { image: image.clone(), name }),
        }
    }
}

impl Program {
    /// Paths in `args` are relative to `folder`. After dropping the future, call `clean_up`.
    pub async fn run(
        &self,
        env: Env,
        args: &[String],
        folder: &Path,
    ) -> Result<ProgramOutput, String> {
        match self {
            Self::Host(path) => sandbox::run_offline(env.exec, path, args, folder).await,
            Self::InImage { image, name } => {
                self.clean_up(env, folder).await;
                container(env, folder).run(image, name, args).await
            }
        }
    }

    pub async fn clean_up(&self, env: Env, folder: &Path) {
        if let Self::InImage { .. } = self {
            container(env, folder).remove().await;
        }
    }
}

/// It is named after its folder, so that the next command finds one that a kill has left.
fn container(env: Env, folder: &Path) -> OneOff<'_> {
    let name =
        format!("quorate-etcd-{}", &crate::sha256(folder.as_os_str().as_encoded_bytes())[..8]);
    OneOff { env, name, folder: Some(folder) }
}

/// The line that best explains why a program has failed.
pub fn complaint(output: &ProgramOutput) -> String {
    logs::error_line(&Vec::from_iter(output.output.lines())).unwrap_or("it said nothing".into())
}
