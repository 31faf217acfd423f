//! What to ask a component's binary, and what its answers mean. The binary is the only list of
//! flags, gates and plugins, so there is no table here to go stale.

use std::sync::LazyLock;

use regex_lite::Regex;

use crate::change::{Flags, Setting};
use crate::manifest::has_placeholder;
use crate::pattern;
use crate::plan::rendered_args;
use crate::spelling;

const PLUGIN_FLAGS: [&str; 3] =
    ["enable-admission-plugins", "disable-admission-plugins", "admission-control"];

static UNKNOWN_FLAG: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?:unknown flag: --|not defined: -)([\w.-]+)"));
static UNKNOWN_GATE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"unrecognized feature gate: (\w+)"));
static FLAG: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?m)^\s+(?:-\w, )?--([\w.-]+)"));
static GATE: LazyLock<Regex> = LazyLock::new(|| pattern(r"(\w+)=true\|false"));
static PLUGINS: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"Comma-delimited list of admission plugins:\s+((?:\w+,\s+)*\w+)"));

/// A command line that makes the binary parse `intended` and exit.
pub fn command_line(intended: &Flags, running: &Flags) -> Vec<String> {
    let known = rendered_args(intended, running).into_iter().filter(|arg| !has_placeholder(arg));
    ["--version".into()].into_iter().chain(known).collect()
}

/// Whether the binary does not know a flag or a gate that the `running` arguments lack, so that the
/// change is certainly the cause.
pub fn names_what_is_new(complaint: &str, running: &Flags) -> bool {
    let unknown = UNKNOWN_FLAG.captures(complaint).or_else(|| UNKNOWN_GATE.captures(complaint));
    unknown.is_some_and(|found| {
        !running.all().iter().any(|it| it.name == found[1] || it.value.contains(&found[1]))
    })
}

/// The flag or the gate that the binary does not know.
pub fn unknown_setting(complaint: &str) -> Option<Setting> {
    let flag = UNKNOWN_FLAG.captures(complaint).map(|found| Setting::Flag(found[1].into()));
    flag.or_else(|| Some(Setting::Gate(UNKNOWN_GATE.captures(complaint)?[1].into())))
}

/// The name in `help` that is nearest to the one that the binary complained of.
pub fn suggestion(complaint: &str, help: &str) -> Option<String> {
    let nearest = |unknown: &Regex, known: &Regex| {
        let word = unknown.captures(complaint)?.get(1)?.as_str();
        let known = known.captures_iter(help).filter_map(|found| Some(found.get(1)?.as_str()));
        spelling::nearest(word, known).filter(|near| *near != word)
    };
    let flag = nearest(&UNKNOWN_FLAG, &FLAG).map(|name| format!("--{name}"));
    flag.or_else(|| nearest(&UNKNOWN_GATE, &GATE).map(Into::into))
}

/// The flags that a binary's help lists.
pub fn flags_in(help: &str) -> impl Iterator<Item = &str> {
    FLAG.captures_iter(help).filter_map(|found| Some(found.get(1)?.as_str()))
}

/// The admission plugins that an apiserver's help lists.
pub fn plugins(help: &str) -> Option<Vec<&str>> {
    Some(PLUGINS.captures(help)?.get(1)?.as_str().split(',').map(str::trim).collect())
}

/// The plugins that `flags` name.
pub fn plugins_named(flags: &Flags) -> impl Iterator<Item = &str> {
    let lists = PLUGIN_FLAGS.into_iter().flat_map(|name| flags.named(name));
    let lists = lists.filter(|flag| !has_placeholder(&flag.value));
    lists.flat_map(|flag| flag.value.split(',')).filter(|name| !name.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HELP: &str = "Flags:\n      --profiling   On or off.\n  -v, --v Level\n      \
        --feature-gates   Options:\n   kube:WatchList=true|false (BETA)\n      \
        --enable-admission-plugins strings   Comma-delimited list of admission plugins: A, Bee. More.\n";

    fn flags(line: &str) -> Flags {
        Flags::parse(&line.split(' ').map(Into::into).collect::<Vec<_>>())
    }

    #[test]
    fn only_a_name_that_the_change_brings_is_certain_to_be_its_fault() {
        let running = Flags::parse(&["--old=1".into(), "--feature-gates=Old=true".into()]);
        let complaints = [
            "unknown flag: --new",
            "unrecognized feature gate: New",
            "unknown flag: --old",
            "unrecognized feature gate: Old",
            "permission denied",
        ];
        assert_eq!(
            complaints.map(|it| names_what_is_new(it, &running)),
            [true, true, false, false, false]
        );
    }

    #[test]
    fn placeholders_take_the_running_values_or_drop_out() {
        let intended = flags("--v=__LEVEL__ --cloud-provider=__CLOUD__ --new 1 --new=2 --bare");
        let asked = command_line(&intended, &flags("--v=4 --gone=1"));
        assert_eq!(asked, ["--version", "--v=4", "--new=1", "--new=2", "--bare=true"]);
        // With no process, the manifest is all that is known.
        assert_eq!(command_line(&flags("--v=__LEVEL__"), &flags("--v=__LEVEL__")), ["--version"]);
    }

    #[test]
    fn a_mistyped_flag_or_gate_gets_the_nearest_name() {
        let suggest = |complaint| suggestion(complaint, HELP);
        assert_eq!(suggest("Error: unknown flag: --profilin").unwrap(), "--profiling");
        assert_eq!(suggest("flag provided but not defined: -profilng").unwrap(), "--profiling");
        assert_eq!(suggest("err=\"unrecognized feature gate: WatchLst\"").unwrap(), "WatchList");
        assert_eq!(suggest("Error: unknown flag: --nothing-like-it"), None);
    }

    #[test]
    fn plugins_are_read_from_the_help() {
        assert_eq!(plugins(HELP).unwrap(), ["A", "Bee"]);
        assert_eq!(plugins("no list"), None);
    }
}
