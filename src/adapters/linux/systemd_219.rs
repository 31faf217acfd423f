//! What quorate hands to systemd, held to the ways of version 219, which CentOS 7 has.

use std::path::Path;

use crate::host::agents;
use crate::host::command::Command;
use crate::profile::Profile;

const SERVICE: &str = include_str!("../../../systemd/quorate.service");
/// It cuts a longer line of a unit file, and it writes a transient unit to such files.
const LONGEST_LINE: usize = 2047;

fn assignments(unit: &str) -> impl Iterator<Item = (&str, &str)> {
    unit.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('='))
}

#[test]
fn a_command_becomes_a_short_unit_with_nothing_to_expand_wherever_its_output_goes() {
    let id = "99991231-235959-ffffffff";
    let folder = "/var/100% $state; 'dir'\n".repeat(200);
    let command = Command::named(
        crate::adapters::ENV,
        id,
        &format!("restart-{}", u32::MAX),
        Path::new(&folder),
    );
    assert!(crate::pattern(r"^[a-z0-9.-]{1,255}$").is_match(&command.unit));
    for (name, value) in super::systemd::script_properties(&command.launcher()) {
        let line = format!("{name}={value}");
        assert!(!line.contains(['%', '$', ';', '\\', '\n', '\'']), "{line}");
        assert!(line.len() <= LONGEST_LINE, "{line}");
    }
}

#[test]
fn the_service_and_the_holds_have_no_specifier_no_long_line_and_no_repeated_key() {
    let units = Profile::built_in().unwrap().into_iter().flat_map(|profile| profile.agents.units);
    for text in units.map(|unit| agents::hold_text(&unit)).chain([SERVICE.into()]) {
        let mut keys = std::collections::BTreeSet::new();
        assert!(text.lines().all(|line| line.len() <= LONGEST_LINE), "{text}");
        for (key, value) in assignments(&text) {
            assert!(keys.insert(key) && !value.contains(['%', ';', '\\']), "{key}={value}");
        }
    }
}

#[test]
fn the_service_has_no_mount_namespace_and_may_leave_selinuxs_init_domain() {
    let harmful = crate::pattern(
        "^(NoNewPrivileges|Private|Protect|Read(Only|Write)|Inaccessible|MountFlags)",
    );
    assert_eq!(assignments(SERVICE).find(|(key, _)| harmful.is_match(key)), None);
}
