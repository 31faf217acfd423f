//! Finding this host's configuration and the profile that fits it.

use std::path::Path;

use super::{Error, files};
use crate::profile::Profile;
use crate::profile::config::{Fragment, Settings};
use crate::profile::environment::Environment;

pub fn config(directory: &Path) -> Result<Fragment, Error> {
    let mut config = Fragment::default();
    let main = Some(directory.join("config.yaml")).filter(|path| path.exists());
    for path in main.into_iter().chain(yaml_files(&directory.join("config.d"))?) {
        config = read_trusted(&path, Fragment::parse)?.over(config);
    }
    Ok(config)
}

pub fn settings(directory: &Path) -> Result<Settings, Error> {
    settings_as(directory, None)
}

/// With `profile` in place of detection, unless the configuration names one.
pub fn settings_as(directory: &Path, profile: Option<&str>) -> Result<Settings, Error> {
    let config = config(directory)?;
    let mut profiles = Vec::new();
    for path in yaml_files(&directory.join("profiles"))? {
        profiles.push(read_trusted(&path, Profile::parse)?);
    }
    profiles.extend(Profile::built_in().map_err(Error::content(directory))?);
    let profile = choose(profiles, config.profile.as_deref().or(profile), directory)?;
    config.settle_on(profile, &hostname(), directory).map_err(Error::content(directory))
}

pub fn hostname() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// The variables in the files that exist.
pub fn environment(paths: &[impl AsRef<Path>]) -> Result<Environment, Error> {
    let mut environment = Environment::default();
    for path in paths.iter().map(AsRef::as_ref) {
        environment.add(path, &files::read_if_present(path)?.unwrap_or_default());
    }
    Ok(environment)
}

pub fn swap_is_on() -> Result<bool, Error> {
    let table = files::read_if_present(Path::new("/proc/swaps"))?.unwrap_or_default();
    Ok(table.lines().any(|line| line.starts_with('/')))
}

pub fn yaml_files(directory: &Path) -> Result<Vec<std::path::PathBuf>, Error> {
    let mut paths = files::list(directory)?;
    paths.retain(|path| path.extension().is_some_and(|end| end == "yaml" || end == "yml"));
    Ok(paths)
}

pub fn read_trusted<T>(
    path: &Path,
    parse: fn(&str) -> Result<T, crate::profile::Error>,
) -> Result<T, Error> {
    files::require_trusted(path)?;
    parse(&files::read(path)?).map_err(Error::content(path))
}

fn choose(profiles: Vec<Profile>, named: Option<&str>, directory: &Path) -> Result<Profile, Error> {
    let known = profiles.iter().map(|p| p.name.as_str()).collect::<Vec<_>>().join(", ");
    let fits = |profile: &Profile| match named {
        Some(name) => profile.name == name,
        None => !profile.detect.is_empty() && profile.detect.iter().all(|path| path.exists()),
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
