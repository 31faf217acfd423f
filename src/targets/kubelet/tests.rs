use serde_json::{Value, json};

use super::*;
use crate::plan::service::Definition;
use crate::targets::systemd_service::tests::Host;

const UNIT: &str = "\
[Service]
Environment=\"KUBELET_CONFIG_ARGS=--config=/var/lib/kubelet/config.yaml\"
EnvironmentFile=-/etc/default/kubelet
ExecStart=/usr/bin/kubelet $KUBELET_CONFIG_ARGS $KUBELET_EXTRA_ARGS
";
const UNIT_FILE: &str = "/usr/lib/systemd/system/kubelet.service";
const HEAD: &str = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";
const MAIN: &str = "/var/lib/kubelet/config.yaml";
const FLAGS: &str = "/etc/default/kubelet";
const DROP_INS: &str = "/etc/kubernetes/kubelet.conf.d";
const OWN: &str = "/etc/kubernetes/kubelet.conf.d/99-quorate.conf";

struct Master {
    host: Host,
    files: KubeletFiles,
}

impl Master {
    /// As on a kubelet that is too old for drop-ins.
    fn new(fields: &str, flags: &str) -> Self {
        let (main, flags) = (format!("{HEAD}{fields}"), extra(flags));
        let unit = [(UNIT_FILE, UNIT)];
        let host = Host::new(KUBELET, &unit, &[(MAIN, &main), (FLAGS, &flags)]);
        Self { files: KubeletFiles { unit: host.source.clone(), drop_ins: None }, host }
    }

    fn with_drop_ins(mut self) -> Self {
        self.files.drop_ins = Some(DROP_INS.into());
        self
    }

    fn with_file(mut self, path: &str, text: &str) -> Self {
        self.host.disk = self.host.disk.with(path, Some(text), 0o644, 99);
        self
    }

    fn set(&mut self, fields: &str) -> Result<Vec<(String, String)>, String> {
        self.host.edit_through(&self.files, &format!("config: {{{fields}}}"))
    }

    fn writes(&mut self, fields: &str, expected: &[(&str, &str)]) {
        let written = self.set(fields).unwrap();
        assert_eq!(Vec::from_iter(written.iter().map(|(a, b)| (&**a, &**b))), expected);
    }

    fn config(&self) -> Value {
        self.files.read(&self.host.disk).unwrap().config
    }

    fn state_files_after(&mut self, fields: &str) -> Vec<String> {
        let (disk, old) = (self.host.disk.clone(), self.files.read(&self.host.disk).unwrap());
        self.set(fields).unwrap();
        let new = self.files.read(&self.host.disk).unwrap();
        let restart = self.files.restart(&disk, [&old, &new], true).unwrap();
        assert_eq!(restart.drain_reason.is_some(), !restart.state_files.is_empty());
        restart.state_files.iter().map(|path| path.display().to_string()).collect()
    }
}

fn extra(flags: &str) -> String {
    let quote = if flags.is_empty() { "" } else { "\"" };
    format!("KUBELET_EXTRA_ARGS={quote}{flags}{quote}\n")
}

#[test]
fn without_drop_ins_the_main_file_keeps_its_comments() {
    let mut master = Master::new("maxPods: 110 # small\n", "");
    master.writes("maxPods: 200", &[(MAIN, &format!("{HEAD}maxPods: 200 # small\n"))]);
    master.writes("maxPods: 200", &[]);
}

#[test]
fn a_drop_in_holds_what_differs_from_kubeadms_file_and_goes_when_nothing_does() {
    let mut master = Master::new("maxPods: 110\nclusterDomain: a\n", "").with_drop_ins();
    let head = "# quorate added --config-dir for this file, and removes both together.\n"
        .to_owned()
        + HEAD;
    let with_directory = extra(&format!("--config-dir={DROP_INS}"));
    master.writes(
        "maxPods: 200",
        &[(FLAGS, &with_directory), (OWN, &format!("{head}maxPods: 200\n"))],
    );
    master.writes(
        "clusterDomain: null",
        &[(OWN, &format!("{head}maxPods: 200\nclusterDomain: null\n"))],
    );
    assert_eq!(master.config().get("clusterDomain"), None);
    master.writes(
        "maxPods: 110, clusterDomain: a",
        &[(FLAGS, &extra("")), (DROP_INS, ""), (OWN, "")],
    );
}

#[test]
fn a_kubelet_that_a_script_starts_has_its_main_file_edited() {
    let mut master = Master::new("", "")
        .with_drop_ins()
        .with_file(UNIT_FILE, "[Service]\nExecStart=/opt/start-kubelet\n");
    master.files.unit.running = Some(("/usr/bin/kubelet".into(), vec![format!("--config={MAIN}")]));
    master.writes("maxPods: 200", &[(MAIN, &format!("{HEAD}maxPods: 200\n"))]);
    master.writes("maxPods: null", &[(MAIN, HEAD)]);
}

#[tokio::test]
async fn drop_ins_are_used_only_if_the_kubelet_itself_is_new_enough() {
    for (apiserver, kubelet, is_used) in [
        (29, Some(29), false),
        (30, Some(29), false),
        (30, Some(30), true),
        (32, None, false),
        (33, None, true),
    ] {
        assert_eq!(reads_drop_ins(apiserver, async { kubelet }).await, is_used, "1.{apiserver}");
    }
}

#[test]
fn a_file_of_flags_that_did_not_exist_goes_again() {
    let mut master = Master::new("", "").with_drop_ins();
    master.host.disk = master.host.disk.without(std::path::Path::new(FLAGS));
    master.set("maxPods: 200").unwrap();
    master.writes("maxPods: null", &[(FLAGS, ""), (DROP_INS, ""), (OWN, "")]);
}

#[test]
fn a_directory_of_drop_ins_that_the_operator_has_named_stays() {
    let mut master = Master::new("", &format!("--config-dir={DROP_INS}")).with_drop_ins();
    master.writes("maxPods: 200", &[(OWN, &format!("{HEAD}maxPods: 200\n"))]);
    master.writes("maxPods: null", &[(OWN, "")]);
}

#[test]
fn a_field_is_edited_in_the_last_drop_in_that_has_it() {
    let [first, last] = ["10-a.conf", "zz.conf"].map(|name| format!("{DROP_INS}/{name}"));
    let mut master = Master::new("maxPods: 1\n", &format!("--config-dir={DROP_INS}"))
        .with_file(&first, &format!("{HEAD}maxPods: 2\n"))
        .with_file(&last, &format!("{HEAD}maxPods: 3\n"))
        .with_file(&format!("{last}.bak"), &format!("{HEAD}maxPods: 4\n"));
    assert_eq!(master.config()["maxPods"], 3);
    master.writes("maxPods: 200", &[(&last, &format!("{HEAD}maxPods: 200\n"))]);
}

#[test]
fn a_field_is_edited_in_the_flag_that_overrides_it() {
    for (before, fields, after) in [
        ("--max-pods 50 --v=2", "maxPods: 200", "--max-pods=200 --v=2"),
        (
            "--anonymous-auth=true",
            "authentication.anonymous.enabled: false",
            "--anonymous-auth=false",
        ),
        ("--kube-reserved=cpu=1", "kubeReserved.memory: 1Gi", "--kube-reserved=cpu=1,memory=1Gi"),
        (
            "--eviction-hard=memory.available<1Gi",
            "evictionHard.memory.available: 2Gi",
            "--eviction-hard=memory.available<2Gi",
        ),
        ("--feature-gates=A=true", "featureGates.A: false", "--feature-gates=A=false"),
        ("--cluster-dns=a", "clusterDNS: [b, c]", "--cluster-dns=b,c"),
    ] {
        Master::new("", before).writes(fields, &[(FLAGS, &extra(after))]);
    }
}

#[test]
fn a_field_that_is_removed_leaves_both_its_flag_and_the_file() {
    let mut master = Master::new("maxPods: 1\n", "--v=2 --max-pods=2");
    master.writes("maxPods: null", &[(FLAGS, &extra("--v=2")), (MAIN, HEAD)]);
}

#[test]
fn one_eviction_signal_leaves_the_others_on() {
    let mut master = Master::new("", "");
    master.set("evictionHard.memory.available: 1Gi").unwrap();
    let signals = &master.config()["evictionHard"];
    assert_eq!([&signals["memory.available"], &signals["nodefs.available"]], ["1Gi", "10%"]);
    master.writes("evictionHard.memory.available: 100Mi", &[(MAIN, HEAD)]);
}

#[test]
fn a_state_file_goes_only_when_its_manager_would_reject_it() {
    const CPU: &str = "/var/lib/kubelet/cpu_manager_state";
    let state = |policy: &str| json!({"policyName": policy}).to_string();
    let plain = || Master::new("", "").with_file(CPU, &state("none"));
    let pinned = || Master::new("cpuManagerPolicy: static\n", "").with_file(CPU, &state("static"));
    assert_eq!(plain().state_files_after("cpuManagerPolicy: static"), [CPU]);
    assert_eq!(pinned().state_files_after("cpuManagerPolicy: null"), [CPU]);
    assert_eq!(pinned().state_files_after("reservedSystemCPUs: 0"), [CPU]);
    assert!(plain().state_files_after("kubeReserved.cpu: 1").is_empty());
    assert!(pinned().state_files_after("maxPods: 200").is_empty());
    assert_eq!(
        Master::new("", "--root-dir=/data").state_files_after("memoryManagerPolicy: Static"),
        ["/data/memory_manager_state"]
    );
}

#[test]
fn kernel_defaults_are_protected_only_if_the_next_boot_has_them() {
    let protect = |master: &mut Master| master.set("protectKernelDefaults: true");
    assert!(protect(&mut Master::new("", "")).unwrap_err().contains("vm.overcommit_memory=1"));
    let sysctls = "vm.overcommit_memory = 1\nkernel.panic=10\nkernel/panic_on_oops=1\n";
    protect(&mut Master::new("", "").with_file("/etc/sysctl.d/k.conf", sysctls)).unwrap();
}

#[test]
fn what_would_stop_the_pods_or_cannot_be_read_is_refused() {
    for (fields, edit, words) in [
        ("", "cgroupDriver: systemd", "must be the container runtime's"),
        ("staticPodPath: /a\n", "staticPodPath: null", "would stop this master's control plane"),
        ("a: [\n", "maxPods: 1", "config.yaml: "),
        ("maxPods: &n 1\npodsPerCore: *n\n", "maxPods: 2", "config.yaml, line 3: an anchor"),
    ] {
        let refusal = Master::new(fields, "").set(edit).unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }
}
