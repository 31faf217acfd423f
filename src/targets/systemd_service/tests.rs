use std::path::Path;

use super::*;
use crate::change::tests::change_of;
use crate::plan::tests::Files;
use crate::ports::units::UnitFiles;

const OWN_UNIT: &str = "/etc/systemd/system/etcd.service";
const PACKAGED_UNIT: &str = "/usr/lib/systemd/system/etcd.service";
const ENVIRONMENT: &str = "/etc/etcd.env";

const KUBESPRAY: &str = "[Service]\nEnvironmentFile=/etc/etcd.env\nExecStart=/usr/local/bin/etcd\n";
const DEBIAN: &str = "\
[Service]
Environment=DAEMON_ARGS=
Environment=ETCD_NAME=%H
Environment=ETCD_DATA_DIR=/var/lib/etcd/default
EnvironmentFile=-/etc/%p.env
ExecStart=/usr/bin/etcd $DAEMON_ARGS
";
const RHEL: &str = r#"[Service]
EnvironmentFile=-/etc/etcd.env
ExecStart=/bin/bash -c "GOMAXPROCS=$(nproc) /usr/bin/etcd --name=\"${ETCD_NAME}\""
"#;
const WITH_FLAGS: &str = "\
[Service]
# By hand.
ExecStart=/usr/local/bin/etcd \\
  --name m1 \\
  --snapshot-count=1
Restart=always
";

/// A unit's files, and its environment files.
pub struct Host {
    pub source: UnitSource,
    pub disk: Files,
}

impl Host {
    pub fn new(component: Component, unit_files: &[(&str, &str)], others: &[(&str, &str)]) -> Self {
        let paths = unit_files.iter().map(|(path, _)| path.into()).collect();
        let (name, hostname) = (format!("{component}.service"), "m1".into());
        let files = UnitFiles { paths, are_stale: false };
        let add = |disk: Files, (path, text): &(&str, &str)| disk.with(path, Some(text), 0o644, 99);
        Self {
            source: UnitSource { component, name, files, hostname, running: None },
            disk: unit_files.iter().chain(others).fold(Files::default(), add),
        }
    }

    /// Returns the files that were written, with their texts. One that was removed has none.
    pub fn edit_through(
        &mut self,
        definition: &dyn Definition,
        body: &str,
    ) -> Result<Vec<(String, String)>, String> {
        let change = change_of(self.source.component, body);
        let old = definition.read(&self.disk)?;
        let writes = definition.edit(&self.disk, &change.edits[0])?;
        let mut disk = self.disk.clone();
        for (path, text) in &writes {
            disk = match text {
                Some(text) => disk.with(path.to_str().unwrap(), Some(text), 0o644, 0),
                None => disk.without(path),
            };
        }
        definition.restart(&self.disk, [&old, &definition.read(&disk)?], true)?;
        self.disk = disk;
        let shown = |(path, text): (&Path, Option<String>)| (path.display().to_string(), text);
        let writes = writes.iter().map(|(path, text)| shown((path, text.clone())));
        Ok(writes.map(|(path, text)| (path, text.unwrap_or_default())).collect())
    }

    fn edit(&mut self, body: &str) -> Result<String, String> {
        let mut written = self.edit_through(&self.source.clone(), body)?;
        assert_eq!(written.len(), 1, "{written:?}");
        Ok(written.remove(0).1)
    }

    fn flag(&self, name: &str) -> Option<String> {
        self.source.read(&self.disk).unwrap().pod.flags(ETCD).last(name).map(Into::into)
    }
}

fn etcd(path: &str, unit: &str, environment: &str) -> Host {
    Host::new(ETCD, &[(path, unit)], &[(ENVIRONMENT, environment)])
}

#[test]
fn a_new_flag_becomes_a_variable_on_kubespray_debian_and_rhel_and_goes_without_a_trace() {
    for (path, unit) in [(OWN_UNIT, KUBESPRAY), (PACKAGED_UNIT, DEBIAN), (PACKAGED_UNIT, RHEL)] {
        let before = "# ETCD_SNAPSHOT_COUNT=\"1\"\nETCD_NAME=\"m1\"\n";
        let mut host = etcd(path, unit, before);
        let after = host.edit("flags: {set: {snapshot-count: 2}}").unwrap();
        assert_eq!(after, format!("{before}ETCD_SNAPSHOT_COUNT=2\n"), "{unit}");
        assert_eq!(
            [host.flag("snapshot-count"), host.flag("name")].map(Option::unwrap),
            ["2", "m1"]
        );
        assert_eq!(host.edit("flags: {remove: [snapshot-count]}").unwrap(), before);
    }
}

#[test]
fn only_the_value_that_wins_changes_however_the_file_was_saved() {
    for (before, after) in [
        ("ETCD_A=1\r\nETCD_B=2\r\n", "ETCD_A=9\r\nETCD_B=2\r\n"),
        ("ETCD_B=2\r\n", "ETCD_B=2\r\nETCD_A=9\r\n"),
        ("ETCD_B=2", "ETCD_B=2\nETCD_A=9\n"),
        ("  ETCD_A = \"1\"  \n", "  ETCD_A = \"9\"  \n"),
        ("ETCD_A=1\nETCD_A=2\n", "ETCD_A=1\nETCD_A=9\n"),
        ("ETCD_A=1\\\n2\nETCD_B=2\n", "ETCD_A=9\nETCD_B=2\n"),
        ("ETCD_B=\"x\nETCD_A=1\"\n", "ETCD_B=\"x\nETCD_A=1\"\nETCD_A=9\n"),
        ("export ETCD_A=1\n", "export ETCD_A=1\nETCD_A=9\n"),
        ("; ETCD_A=1\n", "; ETCD_A=1\nETCD_A=9\n"),
    ] {
        let mut host = etcd(OWN_UNIT, KUBESPRAY, before);
        assert_eq!(host.edit("flags: {set: {a: 9}}").unwrap(), after);
        assert_eq!(host.flag("a").unwrap(), "9");
    }
}

#[test]
fn a_value_stays_text_in_an_environment_file() {
    let mut host = etcd(OWN_UNIT, KUBESPRAY, "");
    let written = host.edit(r#"flags: {set: {name: 'a b"`id` $HOME\'}}"#).unwrap();
    assert_eq!(written, "ETCD_NAME=\"a b\\\"\\`id\\` \\$HOME\\\\\"\n");
    assert_eq!(host.flag("name").unwrap(), r#"a b"`id` $HOME\"#);
}

#[test]
fn flags_in_the_unit_are_edited_in_its_own_layout() {
    let mut host = Host::new(ETCD, &[(OWN_UNIT, WITH_FLAGS)], &[]);
    let added = WITH_FLAGS.replace("count=1\n", "count=1 \\\n  --a=100%%\n");
    assert_eq!(host.edit("flags: {set: {a: 100%}}").unwrap(), added);
    assert_eq!(host.flag("a").unwrap(), "100%");
    assert_eq!(host.edit("flags: {remove: [a]}").unwrap(), WITH_FLAGS);
    let renamed = WITH_FLAGS.replace("--name m1", "--name=m2");
    assert_eq!(host.edit("flags: {set: {name: m2}}").unwrap(), renamed);
}

#[test]
fn a_drop_in_that_replaces_the_command_is_the_one_that_is_edited() {
    let drop_in = "[Service]\nExecStart=\nExecStart=/usr/bin/etcd --a=1\n";
    let files =
        [(PACKAGED_UNIT, WITH_FLAGS), ("/etc/systemd/system/etcd.service.d/a.conf", drop_in)];
    let mut host = Host::new(ETCD, &files, &[]);
    assert_eq!(host.flag("name"), None);
    assert_eq!(host.edit("flags: {set: {a: 2}}").unwrap(), drop_in.replace("a=1", "a=2"));
}

#[test]
fn what_could_not_last_or_would_be_ignored_is_refused_with_its_place() {
    let refusal =
        |path, unit, environment, body| etcd(path, unit, environment).edit(body).unwrap_err();
    let set = "flags: {set: {snapshot-count: 2}}";
    for (refusal, words) in [
        (refusal(PACKAGED_UNIT, WITH_FLAGS, "", set), "etcd.service, line 5: "),
        (refusal(OWN_UNIT, KUBESPRAY, "ETCD_CONFIG_FILE=/e.yaml\n", set), "from /e.yaml"),
        (refusal(PACKAGED_UNIT, DEBIAN, "", "flags: {remove: [data-dir]}"), "line 4: "),
        (refusal(OWN_UNIT, WITH_FLAGS, "", "env: {ETCD_NAME: m2}"), "if that is a variable too"),
        (refusal(OWN_UNIT, WITH_FLAGS, "", "env: {ETCD_NAME: m1}"), "if that is a variable too"),
        (refusal(OWN_UNIT, KUBESPRAY, "ETCD_CONFIG_FILE=/e\n", "env: {ETCD_A: b}"), "from /e"),
        (refusal(OWN_UNIT, WITH_FLAGS, "", "flags: {set: {a: 'b c'}}"), "has a space"),
        (refusal(OWN_UNIT, KUBESPRAY, "", "resources: {requests: {cpu: 1}}"), "only for a pod"),
        (refusal(OWN_UNIT, &KUBESPRAY.replace("etcd.env", "*.env"), "", set), "is a pattern"),
    ] {
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[test]
fn a_unit_that_systemd_has_yet_to_read_is_not_reloaded_behind_the_operators_back() {
    for unit in [WITH_FLAGS, KUBESPRAY] {
        let mut host = etcd(OWN_UNIT, unit, "");
        host.source.files.are_stale = true;
        assert!(host.edit("flags: {set: {a: 1}}").unwrap_err().contains("daemon-reload"));
    }
}
