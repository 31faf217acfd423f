//! `upgrade check`: finds problems that would block an upgrade to a Kubernetes version.

use std::path::PathBuf;

use clap::Subcommand;
use semver::Version;
use serde_json::json;

use super::change::as_yaml;
use super::failure::Failure;
use super::output::{BAD, BOLD, Exit, GOOD, Report, paint, word};
use super::request::unused_name;
use crate::change::parse_version;
use crate::observe::master::Master;
use crate::operations::upgrade::{self, Finding};

#[derive(Debug, Subcommand)]
pub enum UpgradeCommand {
    /// Test the configuration against a version's binaries; exit 3 if something blocks the upgrade
    Check {
        /// The Kubernetes version to upgrade to, such as 1.34.3
        #[arg(value_parser = parse_full_version)]
        version: Version,
        /// Print only the change that fixes the problems, for `rollout -f -`
        #[arg(long)]
        fix: bool,
        /// Also check this etcd image, which the upgrade will install
        #[arg(long, value_name = "IMAGE")]
        etcd_image: Option<String>,
        /// Also check the kubelet's settings with this binary, which the upgrade will install
        #[arg(long, value_name = "FILE")]
        kubelet: Option<PathBuf>,
    },
}

fn parse_full_version(text: &str) -> Result<Version, &'static str> {
    parse_version(text)
        .filter(|_| text.matches('.').count() == 2)
        .ok_or("give all three numbers, such as 1.34.3")
}

pub async fn upgrade(master: &Master, command: UpgradeCommand) -> Result<Report, Failure> {
    let UpgradeCommand::Check { version, fix: only_fix, etcd_image, kubelet } = command;
    let check = upgrade::check(master, &version, etcd_image.as_deref(), kubelet.as_deref()).await?;
    let name = unused_name(&format!("before-{}.{}", version.major, version.minor), &check.in_force);
    let fix = check.fix(name).map(|change| change.as_document());
    let line = |Finding { kind, summary, change, .. }: &Finding| {
        let from = change.iter().map(|name| format!("; it comes from the change {name}"));
        format!(
            "{} {summary}{}\n",
            paint(BAD, format_args!("{}:", word(kind))),
            from.collect::<String>()
        )
    };
    let mut text: String = check.findings.iter().map(line).collect();
    if check.findings.is_empty() && !check.is_incomplete {
        text += &format!(
            "{} blocks the upgrade to {version} on {}\n",
            paint(GOOD, "nothing"),
            master.settings.node
        );
    }
    for (title, lines) in [("Not checked", &check.unchecked), ("Notes", &check.notes)] {
        text.extend((!lines.is_empty()).then(|| format!("\n{}\n", paint(BOLD, title))));
        text.extend(lines.iter().map(|line| format!("  {line}\n")));
    }
    let json = json!({
        "node": master.settings.node,
        "version": version.to_string(),
        "findings": check.findings,
        "unasked": check.unchecked,
        "notes": check.notes,
        "fix": fix,
    });
    let change = as_yaml(fix.as_slice())?;
    let report = if only_fix {
        master.env.terminal.tell(&text);
        Report::new("UpgradeCheck", json, change).verbatim()
    } else {
        let advice = "Edit the files of the changes named above, or roll out this change";
        text.extend(fix.is_some().then(|| format!("\n{}\n{change}", paint(BOLD, advice))));
        Report::new("UpgradeCheck", json, text)
    };
    Ok(match (check.is_incomplete, check.findings.len()) {
        (true, _) => report
            .with_error(Exit::Refused, format!("a binary of {version} could not be checked"))
            .with_error_prefix("incomplete"),
        (_, 0) => report,
        _ if only_fix && check.findings.iter().all(|finding| finding.is_in_fix) => report,
        _ => report
            .with_error(Exit::Refused, format!("something blocks the upgrade to {version}"))
            .with_error_prefix("not ready"),
    })
}
