//! `export kubeadm`: the applied changes, in a form that survives `kubeadm upgrade`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::failure::{Exit, Failure};
use super::output::{Report, tell};
use crate::host::files;
use crate::plan::kubeadm::Export;
use crate::run::master::Master;
use crate::run::proposal;

pub async fn kubeadm(master: &Master, patches: Option<Option<PathBuf>>) -> Result<Report, Failure> {
    // The next upgrade would drop whatever change is left out.
    if let Some(run) = master.store.damaged()?.iter().find(|run| run.may_have_changed()) {
        return Err(Failure::new(Exit::Refused, crate::host::Error::from(run).to_string()));
    }
    let (wanted, facts) = (super::drift::wanted(master).await?, proposal::facts(master).await?);
    let version = facts.version.clone().map_err(|why| {
        Failure::new(Exit::Refused, format!("the Kubernetes version is unknown: {why}"))
    })?;
    let changes: Vec<_> = wanted
        .iter()
        .map(|wanted| &wanted.change)
        .filter(|change| change.when.check(&version).is_ok())
        .collect();
    let mut export = Export::new(&changes, &facts).map_err(|error| proposal::refused(&error))?;
    let (whole, unwritten) = export.patches();
    let withheld = export.withhold_secrets();
    let mut json = json!({"node": master.settings.node});
    let (text, omitted, withheld, form) = match patches {
        None => {
            let (configuration, omitted) = export.configuration(version.minor);
            let text = serde_saphyr::to_string(&configuration)
                .map_err(|error| Failure::new(Exit::Error, error.to_string()))?;
            json["configuration"] = configuration;
            (text, omitted, withheld, "a ClusterConfiguration")
        }
        Some(None) => {
            let (patches, omitted) = export.patches();
            let text = patches.iter().map(|(name, patch)| format!("# {name}\n{patch:#}\n"));
            json["patches"] = json!(patches);
            (text.collect(), omitted, withheld, "a patch")
        }
        Some(Some(folder)) => {
            json["patches"] = json!(export.patches().0);
            (write_patches(&folder, &whole)?, unwritten, Vec::new(), "a patch")
        }
    };
    if changes.is_empty() {
        tell("note: no change has been applied\n");
    }
    omitted.iter().for_each(|what| tell(&format!("note: {form} cannot express {what}\n")));
    for what in &withheld {
        tell(&format!("note: {what} may be a secret, so only `--patches DIR` exports it\n"));
    }
    json["omitted"] = json!([omitted, withheld].concat());
    Ok(Report::new("Export", json, text).verbatim())
}

/// The answer has a line for each file that was written or removed.
fn write_patches(folder: &Path, patches: &BTreeMap<String, Value>) -> Result<String, Failure> {
    let (folder, mut text) = (std::path::absolute(folder).map_err(Failure::input)?, String::new());
    for (name, patch) in patches {
        files::create_directory(&folder, 0o700)?;
        files::create(&folder.join(name), format!("{patch:#}\n"), 0o600)?;
        text += &format!("wrote {}\n", folder.join(name).display());
    }
    // One from an earlier export would bring back a change that has been reverted.
    for path in files::list(&folder)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if Export::is_patch(&name) && !patches.contains_key(&*name) {
            files::remove(&path)?;
            text += &format!("removed {}\n", path.display());
        }
    }
    Ok(text)
}
