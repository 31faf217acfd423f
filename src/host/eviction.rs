//! How much of a disk must stay free for this host's kubelet to evict no pods.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::{kubelet_config, process};
use crate::change::quantity;
use crate::ports::{Env, Fs};

const NODEFS: &str = "nodefs.available";
const IMAGEFS: &str = "imagefs.available";
const DEFAULTS: [(&str, &str); 2] = [(NODEFS, "10%"), (IMAGEFS, "15%")];
const IMAGE_STORES: [&str; 3] = ["/var/lib/containerd", "/var/lib/docker", "/var/lib/containers"];

/// Thresholds by eviction signal.
type Thresholds = BTreeMap<String, String>;

/// The eviction settings in the kubelet's configuration.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    eviction_hard: Option<Thresholds>,
    eviction_soft: Option<Thresholds>,
    merge_default_eviction_settings: bool,
}

/// The eviction threshold in bytes for the file system of `path`, which has `size` bytes. If the
/// kubelet's settings cannot be read, its defaults are used.
pub fn threshold(env: Env, path: &Path, size: u64) -> u64 {
    let stores = IMAGE_STORES.into_iter().map(Path::new).filter(|store| env.fs.exists(store));
    let stores: Vec<_> = stores.collect();
    let nodefs = is_same_disk(env.fs, path, &kubelet_config::root_directory(env.processes));
    let imagefs =
        stores.iter().any(|store| is_same_disk(env.fs, path, store)) || stores.is_empty() && nodefs;

    let (main, drop_ins) = kubelet_config::read(env);
    let in_force = effective_thresholds(
        main,
        drop_ins.into_iter(),
        ["eviction-hard", "eviction-soft"].map(|name| process::kubelet_flag(env.processes, name)),
    );
    let signals = [nodefs.then_some(NODEFS), imagefs.then_some(IMAGEFS)];
    signals.into_iter().flatten().map(|signal| in_bytes(&in_force, signal, size)).max().unwrap_or(0)
}

/// Free and total bytes. A path that is not there yet will be on the disk of the folder above it.
pub fn space(fs: &dyn Fs, path: &Path) -> Option<[u64; 2]> {
    path.ancestors().find_map(|path| fs.space(path).ok()).map(|space| [space.free, space.size])
}

/// Compares size and free space, because subvolumes and overlays share one disk under different
/// device numbers.
pub fn is_same_disk(fs: &dyn Fs, a: &Path, b: &Path) -> bool {
    space(fs, a).zip(space(fs, b)).is_none_or(|([free_a, size_a], [free_b, size_b])| {
        size_a == size_b && free_a.abs_diff(free_b) <= size_a / 1000
    })
}

/// The hard and the soft thresholds. Naming one hard signal in the main file turns the others off.
fn effective_thresholds(
    main: Config,
    drop_ins: impl Iterator<Item = Config>,
    flags: [Option<String>; 2],
) -> [Thresholds; 2] {
    let mut hard = Thresholds::new();
    if main.eviction_hard.is_none() || main.merge_default_eviction_settings {
        hard.extend(DEFAULTS.map(|(signal, amount)| (signal.into(), amount.into())));
    }
    let mut both = [hard, Thresholds::new()];
    for config in [main].into_iter().chain(drop_ins) {
        both[0].extend(config.eviction_hard.unwrap_or_default());
        both[1].extend(config.eviction_soft.unwrap_or_default());
    }
    for (thresholds, flag) in both.iter_mut().zip(flags) {
        if let Some(flag) = flag {
            let pairs = flag.split(',').filter_map(|pair| pair.split_once('<'));
            *thresholds = pairs.map(|(a, b)| (a.trim().into(), b.trim().into())).collect();
        }
    }
    both
}

fn in_bytes(in_force: &[Thresholds], signal: &str, size: u64) -> u64 {
    let amounts = in_force.iter().filter_map(|thresholds| thresholds.get(signal));
    amounts.map(|amount| absolute(amount, size as f64) as u64).max().unwrap_or(0)
}

/// How much of `size` a threshold such as `10%` or `1Gi` keeps free.
pub fn absolute(threshold: &str, size: f64) -> f64 {
    match threshold.strip_suffix('%') {
        // The kubelet takes 100% to mean no threshold.
        Some("100") => 0.0,
        Some(percent) => size * percent.parse().unwrap_or(0.0) / 100.0,
        None => quantity(threshold).unwrap_or(0) as f64 / 1000.0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml;

    /// For the node's and the images' disk, each of 1000 bytes.
    fn thresholds(main: &str, drop_in: &str, flag: Option<&str>) -> [u64; 2] {
        let read = |keys| yaml::read(&format!("{{kind: KubeletConfiguration, {keys}}}")).unwrap();
        let found = effective_thresholds(
            read(main),
            [read(drop_in)].into_iter(),
            [flag.map(Into::into), None],
        );
        [NODEFS, IMAGEFS].map(|signal| in_bytes(&found, signal, 1000))
    }

    #[test]
    fn thresholds_are_read_as_the_kubelet_reads_them() {
        let own = "evictionHard: {nodefs.available: 5%}";
        assert_eq!(thresholds("", "", None), [100, 150]);
        assert_eq!(thresholds(own, "", None), [50, 0]);
        assert_eq!(
            thresholds(&format!("{own}, mergeDefaultEvictionSettings: true"), "", None),
            [50, 150]
        );
        assert_eq!(thresholds("", own, None), [50, 150]);
        assert_eq!(thresholds(own, "evictionSoft: {nodefs.available: 0.5Ki}", None), [512, 0]);
        assert_eq!(
            thresholds(own, "", Some("imagefs.available<20%,nodefs.available<100%")),
            [0, 200]
        );
    }
}
