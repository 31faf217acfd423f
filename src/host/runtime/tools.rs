//! Operations that CRI does not offer, done with the runtime's own CLI: `ctr` or `docker`.

use std::path::Path;
use std::process::Command;

use super::{TIMEOUT, call, images, socket};
use crate::host::sandbox::ProgramOutput;
use crate::ports::{Env, Exec};

/// sudo on CentOS 7 leaves out /usr/local/bin, where kubespray puts the tools.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Where `run_once` mounts its `folder` in the container.
pub const MOUNT: &str = "/trial";

#[derive(Clone, prost::Message)]
struct Version {
    #[prost(string, tag = "2")]
    runtime: String,
}

/// Runs a program from an image that is already on this host, with no network and no host files but
/// `folder`. The error says why it could not be run.
pub async fn run_once(
    env: Env,
    image: &str,
    program: &str,
    args: &[String],
    folder: Option<&Path>,
) -> Result<ProgramOutput, String> {
    let id = images::find(env, image).await?.ok_or("the new image is not on this master yet")?.id;
    let name = format!("quorate-{}", env.now().as_nanosecond());
    let (code, output) = match &*runtime_name(env).await? {
        "containerd" => {
            let own = ["--address", &socket::find(env).await?, "--namespace=k8s.io", "run", "--rm"];
            let mount = folder.map(|it| {
                format!("--mount=type=bind,src={},dst={MOUNT},options=rbind:rw", it.display())
            });
            let rest = ["--read-only", &id, &name, program];
            run_cli(env.exec, "ctr", &[&own[..], mount.as_deref().as_slice(), &rest].concat(), args)
                .await?
        }
        "docker" => {
            let own = ["run", "--rm", "--read-only", "--network=none", "--entrypoint", program];
            let mount = folder.map(|it| format!("--volume={}:{MOUNT}", it.display()));
            run_cli(
                env.exec,
                "docker",
                &[&own[..], mount.as_deref().as_slice(), &[&id]].concat(),
                args,
            )
            .await?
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

/// A container's last output, on Docker only. Docker keeps it whichever log driver is in use.
pub async fn last_output(env: Env, container: &str) -> Option<String> {
    runtime_name(env).await.ok().filter(|name| name == "docker")?;
    let (code, output) =
        run_cli(env.exec, "docker", &["logs", "--tail=1000", container], &[]).await.ok()?;
    (code == Some(0)).then_some(output)
}

async fn runtime_name(env: Env) -> Result<String, String> {
    Ok(call::<_, Version>(env, "RuntimeService/Version", (), TIMEOUT).await?.runtime)
}

async fn run_cli(
    exec: &dyn Exec,
    name: &str,
    own: &[&str],
    args: &[String],
) -> Result<(Option<i32>, String), String> {
    let mut command = Command::new(name);
    command.args(own).args(args).env("PATH", PATH);

    let ended = tokio::time::timeout(TIMEOUT * 3, exec.run(command, &[])).await;
    let ended = ended.map_err(|_| format!("{name} timed out"))?;
    let ended = ended.map_err(|error| format!("cannot run {name}: {error}"))?;
    Ok((
        ended.status.code(),
        String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into(),
    ))
}
