//! A host command run as a transient systemd unit. It outlives quorate, does not inherit its
//! sandboxing, keeps its exit status to be read later, and can be killed with all its children.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Error, files, reserve};
use crate::plan::mask::mask;
use crate::ports::Env;
use crate::ports::units::{Main, UnitState};

/// Under /run, so that like the transient units it takes no disk space and is gone after a reboot.
const LAUNCHER_DIRECTORY: &str = "/run/quorate-commands";

#[derive(Debug, Clone)]
pub struct Command {
    pub env: Env,
    pub unit: String,
    /// Only root can read it: the output may hold private keys.
    pub output: PathBuf,
}

impl Command {
    /// `owner` is the unique id of a run, or of an attempt at a job.
    pub fn named(env: Env, owner: &str, name: &str, directory: &Path) -> Self {
        Self {
            env,
            unit: format!("quorate-{owner}-{name}.service"),
            output: directory.join(format!("{name}.log")),
        }
    }

    /// `None` until it is launched, and again after `clear` or a reboot.
    pub async fn state(&self) -> Result<Option<Main>, Error> {
        Ok(self.env.units.main(&self.unit).await?)
    }

    pub async fn launch(&self, argv: &[String]) -> Result<(), Error> {
        self.launch_with(argv, &BTreeMap::new()).await
    }

    /// Any user can ask systemd for a unit's arguments and environment, and systemd versions differ
    /// in how they expand `$` and `%`. So systemd gets only the path of a script that only root can
    /// read.
    pub async fn launch_with(
        &self,
        argv: &[String],
        environment: &BTreeMap<String, String>,
    ) -> Result<(), Error> {
        let script = launcher_script(&self.output, argv, environment)?;
        reserve::open(self.env.fs, &self.output).map_err(Error::io("write", &self.output))?;
        files::create_directory(self.env.fs, Path::new(LAUNCHER_DIRECTORY), 0o700)?;
        files::create(self.env.fs, &self.launcher(), script, 0o600)?;
        Ok(self.env.units.run_script(&self.unit, &self.launcher()).await?)
    }

    pub fn launcher(&self) -> PathBuf {
        Path::new(LAUNCHER_DIRECTORY).join(&self.unit)
    }

    /// Kills the command and all that it started.
    pub async fn kill(&self) -> Result<(), Error> {
        self.env.units.kill(&self.unit).await?;
        self.clear().await
    }

    /// Makes systemd forget the unit.
    pub async fn clear(&self) -> Result<(), Error> {
        if matches!(
            self.env.units.state(&self.unit).await?,
            UnitState::Running | UnitState::Stopping
        ) {
            self.env.units.stop(&self.unit, Duration::from_secs(120)).await?;
        }
        self.env.units.reset(&self.unit).await;
        files::remove(self.env.fs, &self.launcher())
    }

    /// The lines of output that are safe to show: the last match of each prefix in `safe`.
    pub fn safe_output_lines(&self, safe: &[String]) -> Vec<String> {
        safe_lines(&files::tail(self.env.fs, &self.output).unwrap_or_default(), safe)
    }
}

/// systemd 219 cannot send output to a file, so a shell redirects it and then execs the command.
fn launcher_script(
    output: &Path,
    argv: &[String],
    environment: &BTreeMap<String, String>,
) -> Result<String, Error> {
    let literal = |word: &str| format!("'{}'", word.replace('\'', r"'\''"));
    let mut script = format!("exec >>{} 2>&1\n", literal(&output.to_string_lossy()));
    for (name, value) in environment {
        script += &format!("export {}\n", literal(&format!("{name}={value}")));
    }
    script +=
        &format!("exec {}\n", Vec::from_iter(argv.iter().map(|word| literal(word))).join(" "));
    // A shell would drop the NUL, and so run a different command.
    if script.contains('\0') {
        return Err(Error::Unrecognised("a command cannot have a NUL character in it".into()));
    }
    Ok(script)
}

fn safe_lines(output: &str, safe: &[String]) -> Vec<String> {
    let found = |start: &String| {
        let line =
            output.lines().rev().find_map(|line| Some(&line[line.find(start.as_str())?..]))?;
        // A prefix that ends in a colon is shown with the rest of its line. Any other is shown
        // alone, because unrelated output may follow it on the same line.
        let line = if start.ends_with(':') { line } else { start };
        Some(mask(line).chars().filter(|c| !c.is_control()).take(200).collect())
    };
    safe.iter().filter_map(found).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::ENV;

    #[test]
    fn arguments_and_parameters_reach_a_command_exactly_as_they_were_written() {
        let folder = tempfile::tempdir().unwrap();
        let (output, launcher) = (folder.path().join("it's.log"), folder.path().join("launcher"));
        let odd = "%s %% $HOME $$ `id` 'a' \"b\" \\n;\n*";
        let argv = ["/bin/sh", "-c", r#"printf '%s|%s' "$1" "$ODD" >&2; exit 7"#, "", odd];
        let environment = [("ODD".into(), odd.into())].into();
        let script = launcher_script(&output, &argv.map(Into::into), &environment).unwrap();
        std::fs::write(&launcher, script).unwrap();

        let status = std::process::Command::new("/bin/sh").arg(launcher).status().unwrap();
        assert_eq!(status.code(), Some(7));
        assert_eq!(files::read(ENV.fs, &output).unwrap(), format!("{odd}|{odd}"));
        assert!(launcher_script(&output, &["a\0b".into()], &environment).is_err());
    }

    #[test]
    fn only_lines_that_are_declared_safe_are_quoted() {
        let output = "+ KEY=c2VjcmV0\nFailed to stop+ KEY=c2VjcmV0\n12:00 Error: phase 2\n";
        let quoted =
            safe_lines(output, &["Error:".into(), "Failed to stop".into(), "absent".into()]);
        assert_eq!(quoted, ["Error: phase 2", "Failed to stop"]);
    }
}
