//! This master's backups of etcd, and a recovery of its member that has not ended.

use jiff::{SignedDuration, Timestamp};

use super::Finding;
use crate::checks::{Check, CheckId, Verdict};
use crate::observe::control_plane::Observations;

/// A daily backup may miss one firing.
const MAX_AGE: SignedDuration = SignedDuration::from_hours(49);

pub fn evaluate(observed: &Observations) -> Vec<Finding> {
    let recovery = observed.host.etcd_recovery.as_ref().map(|open| {
        Check::new(CheckId::EtcdRecovery, Verdict::Fail, &open.summary)
            .next(format!("Run `{}` there, unless it is running.", open.command))
    });
    let checks = [backup(observed.host.last_backup, observed.at)].into_iter().chain(recovery);
    checks.map(|check| check.on(&observed.masters[0])).collect()
}

fn backup(last: Option<Timestamp>, now: Timestamp) -> Check {
    let warn = |summary: String| Check::new(CheckId::EtcdBackup, Verdict::Warn, summary);
    let Some(age) = last.map(|at| now.duration_since(at)) else {
        return warn("there is no proven backup of etcd".into())
            .next("Run `quorate etcd backup`, and install the job etcd-backup.");
    };
    let summary = format!("the last proven backup is {} old", format_age(age));
    match age > MAX_AGE {
        true => warn(summary).next("See `quorate jobs list`, and run `quorate etcd backup`."),
        false => Check::pass(CheckId::EtcdBackup, summary),
    }
}

pub fn format_age(age: SignedDuration) -> String {
    match age.as_secs().max(0) {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backup_that_is_missing_or_more_than_two_days_old_is_warned_of() {
        let now = Timestamp::constant(1 << 30, 0);
        let aged = |hours| backup(Some(now - SignedDuration::from_hours(hours)), now);
        assert_eq!(
            [aged(30), aged(72), backup(None, now)].map(|it| it.verdict),
            [Verdict::Pass, Verdict::Warn, Verdict::Warn]
        );
        assert_eq!(aged(72).summary, "the last proven backup is 3 days old");
    }
}
