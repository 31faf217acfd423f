//! `bundle`: copies side files, secrets and patches from a master to a host that is about to join.

use std::io::IsTerminal;
use std::net::IpAddr;
use std::path::Path;

use serde_json::json;

use super::args::Format;
use super::failure::Failure;
use super::output::{Exit, Report};
use crate::change::NodeValues;
use crate::host::detect;
use crate::observe::master::Master;
use crate::operations::bundle::{self, Bundle};
use crate::ports::Env;

pub async fn create(
    master: &Master,
    name: String,
    address: IpAddr,
    format: Format,
) -> Result<Report, Failure> {
    if std::io::stdout().is_terminal() || format == Format::Json {
        let advice = "Pipe it, with no --output, into `ssh NEW-HOST sudo quorate bundle install`.";
        return Err(Failure::new(
            Exit::Usage,
            format!(
                "a bundle contains secrets, so it is not printed to a terminal or as JSON\n{advice}"
            ),
        ));
    }
    let bundle =
        Bundle::create(master, NodeValues { name: Some(name), address: Some(address) }).await?;
    Ok(Report::new("Bundle", json!({}), format!("{}\n", json!(bundle))).verbatim())
}

pub fn install(env: Env, config_dir: &Path) -> Result<Report, Failure> {
    // The parse error is dropped because it may quote a secret.
    let bundle = serde_json::from_str::<Bundle>(&super::change::read(env.fs, Path::new("-"))?).ok();
    let bundle = bundle.filter(|bundle| bundle.format == bundle::FORMAT).ok_or_else(|| {
        let message = "standard input is not a complete bundle from this release of quorate; check `quorate bundle create` for errors";
        Failure::new(Exit::Usage, message)
    })?;
    let master = Master::new(
        env,
        detect::settings_with_profile(env, config_dir, Some(&bundle.profile))
            .map_err(Failure::input)?,
    );
    let (written, patches) = (bundle.install(&master)?, &master.profile().installer.patches);
    let mut text: String =
        written.iter().map(|path| format!("wrote {}\n", path.display())).collect();
    text.extend(
        patches
            .iter()
            .map(|it| format!("Now run `kubeadm join` with `--patches {}`.\n", it.display())),
    );
    Ok(Report::new("Bundle", json!({"written": written, "patches": patches}), text))
}
