//! `etcd backup` and `etcd backups`.

use serde_json::json;

use crate::checks::health::{format_age, format_size};
use crate::cli::failure::Failure;
use crate::cli::output::{Exit, Report, table};
use crate::cli::progress::Progress;
use crate::journal::etcd::backups::{self, BackupId};
use crate::observe::master::Master;
use crate::operations::etcd::backup::copies::Destination;
use crate::operations::etcd::{Context, backup};

pub async fn take(master: &Master) -> Result<Report, Failure> {
    let progress = Progress::new(master.env);
    let taken = Box::pin(backup::take(&Context::unattended(master, &progress))).await?;
    let size = master.env.fs.metadata(&taken.path).map_or(0, |file| file.len);
    let url = taken.copy.as_ref().and_then(|it| it.as_ref().ok());
    let mut text = format!(
        "{} is proven: {} keys, {}\n",
        taken.path.display(),
        taken.keys,
        format_size(size.cast_signed())
    );
    text.extend(url.map(|url| format!("its encrypted copy is {url}\n")));
    let json = json!({
        "id": taken.id.to_string(),
        "path": taken.path,
        "size": size,
        "revision": taken.revision,
        "keys": taken.keys,
        "copy": url,
    });
    let report = Report::new("Backup", json, text);
    Ok(match taken.copy {
        Some(Err(reason)) => {
            report.with_error(Exit::Error, format!("the backup was not copied: {reason}"))
        }
        _ => report,
    })
}

pub async fn list(master: &Master) -> Result<Report, Failure> {
    let (env, mut found) = (master.env, Vec::<(BackupId, u64, bool, String)>::new());
    for local in backups::list(env.fs, &master.settings.backup_directory())? {
        let size = env.fs.metadata(&local.path).map_or(0, |file| file.len);
        found.push((local.id, size, local.is_proven, local.path.display().to_string()));
    }
    let copies = match Destination::configured(master) {
        Some(destination) => async { destination?.list().await }.await,
        None => Ok(Vec::new()),
    };
    // Only a proven backup is copied.
    found.extend(
        copies.iter().flatten().map(|copy| (copy.id.clone(), copy.size, true, copy.url.clone())),
    );
    found.sort_by(|a, b| a.0.cmp(&b.0));

    let rows = Vec::from_iter(found.iter().map(|(id, size, is_proven, place)| {
        let folder = place.rsplit_once('/').map_or(&**place, |(folder, _)| folder);
        let (age, proven) =
            (format_age(env.now().duration_since(id.at)), if *is_proven { "yes" } else { "no" });
        [id.to_string(), age, format_size(size.cast_signed()), proven.into(), folder.into()]
    }));
    let text = match rows.is_empty() {
        true => "there is no backup; take one with `quorate etcd backup`\n".into(),
        false => table(["BACKUP", "AGE", "SIZE", "PROVEN", "IN"], &rows),
    };
    let items = found.iter().map(|(id, size, is_proven, place)| {
        json!({"id": id.to_string(), "node": id.node, "at": id.at, "size": size, "proven": is_proven, "location": place})
    });
    let report = Report::new("Backups", json!({"backups": Vec::from_iter(items)}), text);
    Ok(match copies {
        Ok(_) => report,
        Err(reason) => report.with_error(Exit::Error, format!("cannot list the copies: {reason}")),
    })
}
