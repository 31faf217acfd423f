//! Finding this host's configuration and the profile that fits it.

use std::path::Path;

use super::{Error, files};
use crate::ports::{Env, Fs};
use crate::profile::Profile;
use crate::profile::config::{Fragment, Settings};
use crate::profile::environment::Environment;

pub fn config(fs: &dyn Fs, directory: &Path) -> Result<Fragment, Error> {
    let mut config = Fragment::default();
    let main = Some(directory.join("config.yaml")).filter(|path| fs.exists(path));
    for path in main.into_iter().chain(yaml_files(fs, &directory.join("config.d"))?) {
        config = read_trusted(fs, &path, Fragment::parse)?.merge_over(config);
    }
    Ok(config)
}

pub fn settings(env: Env, directory: &Path) -> Result<Settings, Error> {
    settings_with_profile(env, directory, None)
}

/// Like `settings`, but uses `profile` instead of detecting one, unless the configuration names
/// one.
pub fn settings_with_profile(
    env: Env,
    directory: &Path,
    profile: Option<&str>,
) -> Result<Settings, Error> {
    let config = config(env.fs, directory)?;
    let mut profiles = Vec::new();
    for path in yaml_files(env.fs, &directory.join("profiles"))? {
        profiles.push(read_trusted(env.fs, &path, Profile::parse)?);
    }
    profiles.extend(Profile::built_in().map_err(Error::content(directory))?);
    let profile =
        choose_profile(env.fs, profiles, config.profile.as_deref().or(profile), directory)?;
    config
        .into_settings(profile, &env.processes.hostname(), directory)
        .map_err(Error::content(directory))
}

/// The variables in the files that exist.
pub fn environment(fs: &dyn Fs, paths: &[impl AsRef<Path>]) -> Result<Environment, Error> {
    let mut environment = Environment::default();
    for path in paths.iter().map(AsRef::as_ref) {
        environment.add(path, &files::read_if_present(fs, path)?.unwrap_or_default());
    }
    Ok(environment)
}

pub fn swap_is_on(fs: &dyn Fs) -> Result<bool, Error> {
    let table = files::read_if_present(fs, Path::new("/proc/swaps"))?.unwrap_or_default();
    Ok(table.lines().any(|line| line.starts_with('/')))
}

pub fn yaml_files(fs: &dyn Fs, directory: &Path) -> Result<Vec<std::path::PathBuf>, Error> {
    let mut paths = files::list(fs, directory)?;
    paths.retain(|path| path.extension().is_some_and(|end| end == "yaml" || end == "yml"));
    Ok(paths)
}

pub fn read_trusted<T>(
    fs: &dyn Fs,
    path: &Path,
    parse: impl FnOnce(&str) -> Result<T, crate::profile::Error>,
) -> Result<T, Error> {
    files::require_trusted(fs, path)?;
    parse(&files::read(fs, path)?).map_err(Error::content(path))
}

fn choose_profile(
    fs: &dyn Fs,
    profiles: Vec<Profile>,
    named: Option<&str>,
    directory: &Path,
) -> Result<Profile, Error> {
    let known = profiles.iter().map(|p| p.name.as_str()).collect::<Vec<_>>().join(", ");
    let fits = |profile: &Profile| match named {
        Some(name) => profile.name == name,
        None => !profile.detect.is_empty() && profile.detect.iter().all(|path| fs.exists(path)),
    };
    profiles.into_iter().find(fits).ok_or_else(|| {
        Error::Unrecognised(match named {
            Some(name) => format!("there is no profile `{name}`; the known ones are {known}"),
            None => format!(
                "this host fits no profile ({known})\nRun quorate on a master, name a profile in {}, \
                 or pass --manifest FILE to `plan` for the diff alone.",
                directory.join("config.yaml").display()
            ),
        })
    })
}
