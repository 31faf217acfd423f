//! The `etcd` commands.

mod backup;
pub mod recovery;
mod upkeep;

use std::path::Path;

use super::args::{EtcdCommand, Format};
use super::failure::Failure;
use super::output::Report;
use crate::observe::master::Master;
use crate::ports::Env;

pub async fn etcd(
    env: Env,
    command: EtcdCommand,
    config_dir: &Path,
    format: Format,
    master: impl Fn() -> Result<Master, Failure>,
) -> Result<Report, Failure> {
    match command {
        EtcdCommand::Backup => Box::pin(backup::take(&master()?)).await,
        EtcdCommand::Backups => backup::list(&master()?).await,
        EtcdCommand::Rejoin(args) => Box::pin(recovery::rejoin(&master()?, args)).await,
        EtcdCommand::Remove { member, waiting } => {
            Box::pin(recovery::remove(&master()?, &member, &waiting)).await
        }
        EtcdCommand::Restore(args) => Box::pin(recovery::restore(&master()?, args)).await,
        EtcdCommand::Defrag { compact, yes } => upkeep::defrag(&master()?, compact, yes).await,
        EtcdCommand::Disarm { yes } => upkeep::disarm(&master()?, yes).await,
        EtcdCommand::ShareKey => upkeep::share_key(&master()?, format),
        EtcdCommand::InstallKey => {
            super::require_root(env.fs)?;
            upkeep::install_key(env, config_dir).await
        }
    }
}
