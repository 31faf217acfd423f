//! `export`: prints the changes in effect as kubeadm or kubespray configuration.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::args::ExportCommand;
use super::change::as_yaml;
use super::failure::Failure;
use super::output::{Exit, Report};
use crate::observe::master::Master;
use crate::observe::proposal;
use crate::operations::kubeadm;
use crate::plan::desired::DesiredChange;
use crate::plan::kubeadm::{Configuration, Export, inventory};
use crate::ports::Fs;
use crate::targets;

/// An export as JSON and as text, with the settings that it could not express.
struct Exported {
    key: &'static str,
    value: Value,
    text: String,
    omitted: Vec<String>,
}

pub async fn export(master: &Master, command: ExportCommand) -> Result<Report, Failure> {
    let refuse = |message: String| Failure::new(Exit::Refused, message);
    // A damaged journal may hide a change, and the next upgrade would drop what the export omits.
    if let Some(run) = master.store.damaged()?.iter().find(|run| run.may_have_changed()) {
        return Err(refuse(crate::host::Error::from(run).to_string()));
    }
    let record = master.record_if_reachable().await;
    let record = record.map_err(|fault| {
        refuse(format!("the cluster's record cannot be read: {}", fault.message))
    })?;
    let (changes, facts) = (master.desired(Some(&record))?.changes, targets::facts(master).await?);
    let version = facts.known_version().map_err(refuse)?;
    let (lasting, ending): (Vec<_>, Vec<_>) = changes
        .iter()
        .filter(|it| !it.is_retired(&facts))
        .partition(|it| it.survives_upgrade(version));
    for name in indexmap::IndexSet::<_>::from_iter(ending.iter().map(|desired| desired.name())) {
        master.env.terminal.tell(&format!(
            "note: {name} is left out, since it is not meant to persist after the next upgrade\n"
        ));
    }
    if changes.is_empty() {
        master.env.terminal.tell("note: no change is in force\n");
    }
    let mut export = Export::new(lasting, &facts).map_err(|error| proposal::refused(&error))?;
    for what in export.leave_out_images() {
        master.env.terminal.tell(&format!(
            "note: {what} is left out, since it would pin the image across upgrades\n"
        ));
    }
    let Exported { key, value, text, omitted } = match command {
        ExportCommand::Kubeadm { patches: Some(folder) } => patches(master.env.fs, export, folder)?,
        ExportCommand::Kubeadm { patches: None } => {
            let (Configuration(value), omitted) = configuration(export, &changes, version.minor);
            Exported {
                key: "configuration",
                text: as_yaml(std::slice::from_ref(&value))?,
                value,
                omitted,
            }
        }
        ExportCommand::Kubespray => {
            // A playbook run writes the services' files and the configuration files anew.
            let outside = export.outside_pods();
            let (configuration, omitted) = configuration(export, &changes, version.minor);
            let (variables, more) = inventory(&configuration);
            let value = Value::Object(variables);
            Exported {
                key: "variables",
                text: as_yaml(std::slice::from_ref(&value))?,
                value,
                omitted: [omitted, more, outside].concat(),
            }
        }
    };
    let json = json!({"node": master.settings.node, key: value, "omitted": omitted});
    let report = Report::new("Export", json, text).verbatim();
    if omitted.is_empty() {
        return Ok(report);
    }
    let message = format!(
        "this format cannot express {}\nSecret, repeated and per-master values can be exported \
         only with `export kubeadm --patches DIR`. `quorate sync` puts back the rest.",
        crate::list(omitted)
    );
    Ok(report.with_error(Exit::Refused, message).with_error_prefix("incomplete"))
}

fn configuration(
    mut export: Export,
    all: &[DesiredChange],
    minor: u64,
) -> (Configuration, Vec<String>) {
    let (mut configuration, mut shared) = (Configuration::new(minor), export.shared(all, None));
    shared.retain(|shared| configuration.can_hold(shared));
    configuration.update(&[], &shared);
    export.leave_out_shared(&shared);
    (configuration, export.leave_out(|_, _, _| true))
}

/// Prints the patches, or writes them to `folder`. Older patches there are removed only if the new
/// ones omit nothing.
fn patches(fs: &dyn Fs, mut export: Export, folder: Option<PathBuf>) -> Result<Exported, Failure> {
    export.add_mounts(&Configuration::default());
    let (whole, mut omitted) = export.patches();
    let withheld = export.withhold_secrets();
    let (public, _) = export.patches();
    let text = match folder {
        None => {
            omitted.extend(withheld);
            public.iter().map(|(name, patch)| format!("# {name}\n{patch:#}\n")).collect()
        }
        Some(folder) => {
            let folder = std::path::absolute(folder).map_err(Failure::input)?;
            kubeadm::write_patches(fs, &folder, &whole)?;
            let removed = if omitted.is_empty() {
                kubeadm::remove_other_patches(fs, &folder, &whole)?
            } else {
                Vec::new()
            };
            let written =
                whole.keys().map(|name| format!("wrote {}\n", folder.join(name).display()));
            written
                .chain(removed.iter().map(|path| format!("removed {}\n", path.display())))
                .collect()
        }
    };
    Ok(Exported { key: "patches", value: json!(public), text, omitted })
}
