//! Operations that CRI does not offer, done with the runtime's own CLI: `ctr` or `docker`.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use super::{TIMEOUT, call, images, socket};
use crate::host::sandbox::ProgramOutput;
use crate::ports::{Env, Exec};

/// sudo on CentOS 7 leaves out /usr/local/bin, where kubespray puts the tools.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const CLI_TIMEOUT: Duration = Duration::from_secs(30);
/// Where a one-off container has its `folder`, and its working directory.
pub const MOUNT: &str = "/trial";

#[derive(Clone, prost::Message)]
struct Version {
    #[prost(string, tag = "2")]
    runtime: String,
}

/// A container from an image that is already on this host, with no network and no host files but
/// `folder`.
pub struct OneOff<'a> {
    pub env: Env,
    pub name: String,
    pub folder: Option<&'a Path>,
}

/// Runs a program that ends within seconds. The error says why it could not be run.
pub async fn run_once(
    env: Env,
    image: &str,
    program: &str,
    args: &[String],
    folder: Option<&Path>,
) -> Result<ProgramOutput, String> {
    let container = OneOff { env, name: format!("quorate-{}", env.now().as_nanosecond()), folder };
    let ended = tokio::time::timeout(CLI_TIMEOUT, container.run(image, program, args)).await;
    if ended.is_err() {
        container.remove().await;
    }
    ended.map_err(|_| format!("{program} timed out"))?
}

impl OneOff<'_> {
    /// The container outlives a future that is dropped, until `remove`.
    pub async fn run(
        &self,
        image: &str,
        program: &str,
        args: &[String],
    ) -> Result<ProgramOutput, String> {
        let (env, name) = (self.env, &*self.name);
        let id = images::find(env, image).await?.ok_or("the image is not on this master yet")?.id;
        let folder = self.folder.map(Path::display);
        let (code, output) = match &*runtime_name(env).await? {
            "containerd" => {
                let mount = folder.map(|it| {
                    let mount = format!("--mount=type=bind,src={it},dst={MOUNT},options=rbind:rw");
                    [mount, format!("--cwd={MOUNT}")]
                });
                let mount = Vec::from_iter(mount.iter().flatten().map(String::as_str));
                let own = [&["run", "--rm"], &mount[..], &["--read-only", &id, name, program]];
                run_ctr(env, &own.concat(), args).await?
            }
            "docker" => {
                let own = ["run", "--rm", "--read-only", "--network=none", "--name", name];
                let mount = folder
                    .map(|it| [format!("--volume={it}:{MOUNT}"), format!("--workdir={MOUNT}")]);
                let mount = Vec::from_iter(mount.iter().flatten().map(String::as_str));
                let own = [&own[..], &mount, &["--entrypoint", program, &id]];
                run_cli(env.exec, "docker", &own.concat(), args).await?
            }
            other => return Err(format!("quorate cannot run a one-off container on {other}")),
        };
        let is_cli_error = |line: &&str| line.starts_with("ctr: ") || line.starts_with("docker: ");
        match output.lines().find(is_cli_error).filter(|_| code != Some(0)) {
            // The kubelet would get the same answer.
            Some(line) if line.contains("exec: ") => Ok(ProgramOutput {
                succeeded: false,
                output: format!("Error: {image} has no program {program}"),
            }),
            Some(line) => Err(line.into()),
            None => Ok(ProgramOutput { succeeded: code.ok_or("it was killed")? == 0, output }),
        }
    }

    /// Kills and removes the container, if there is one.
    pub async fn remove(&self) {
        let (env, name) = (self.env, &*self.name);
        let remove = async {
            if runtime_name(env).await? == "docker" {
                return run_cli(env.exec, "docker", &["rm", "--force", name], &[]).await;
            }
            run_ctr(env, &["task", "rm", "--force", name], &[]).await?;
            run_ctr(env, &["container", "rm", name], &[]).await
        };
        let _ = tokio::time::timeout(CLI_TIMEOUT, remove).await;
    }
}

/// A container's last output, on Docker only. Docker keeps it whichever log driver is in use.
pub async fn last_output(env: Env, container: &str) -> Option<String> {
    runtime_name(env).await.ok().filter(|name| name == "docker")?;
    let logs =
        async { run_cli(env.exec, "docker", &["logs", "--tail=1000", container], &[]).await };
    let (code, output) = tokio::time::timeout(CLI_TIMEOUT, logs).await.ok()?.ok()?;
    (code == Some(0)).then_some(output)
}

async fn runtime_name(env: Env) -> Result<String, String> {
    Ok(call::<_, Version>(env, "RuntimeService/Version", (), TIMEOUT).await?.runtime)
}

async fn run_ctr(env: Env, own: &[&str], args: &[String]) -> Result<(Option<i32>, String), String> {
    let common = ["--address", &socket::find(env).await?, "--namespace=k8s.io"];
    run_cli(env.exec, "ctr", &[&common[..], own].concat(), args).await
}

async fn run_cli(
    exec: &dyn Exec,
    name: &str,
    own: &[&str],
    args: &[String],
) -> Result<(Option<i32>, String), String> {
    let mut command = Command::new(name);
    command.args(own).args(args).env("PATH", PATH);
    let ended = exec.run(command, &[]).await;
    let ended = ended.map_err(|error| format!("cannot run {name}: {error}"))?;
    Ok((
        ended.status.code(),
        String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into(),
    ))
}
