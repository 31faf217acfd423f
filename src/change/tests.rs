use super::*;

const HEAD: &str = "apiVersion: quorate/v1\nkind: Change\nname: test\n";

fn words(line: &str) -> Vec<String> {
    line.split_whitespace().map(String::from).collect()
}

fn with_edit(body: &str) -> Result<Change, Error> {
    Change::parse(&format!("{HEAD}edits:\n- component: etcd\n  {body}\n"))
}

fn with_range(range: &str) -> Result<Change, Error> {
    with_edit(&format!("flags: {{remove: [v]}}\nwhen:\n  kubernetes: {range}"))
}

#[test]
fn the_digest_is_pinned_and_ignores_name_and_form() {
    let bundled = recipe("cronjob-controller-v2").unwrap();
    assert_eq!(
        bundled.digest(),
        "66bd15f7750dc834fc274166647d98b24e57cc03fb92e9101f057b373ca2c73d"
    );
    let gates = words("CronJobControllerV2=True");
    let inline = Change::inline(None, Component::ControllerManager, &gates, &[], &[]).unwrap();
    assert_eq!(inline.name, "inline-cronjobcontrollerv2");
}

#[test]
fn a_change_round_trips_through_json_in_the_shape_of_its_file() {
    let body = "flags: {set: {a: '', b: 'null'}, remove: [c]}\n  featureGates: {A: null, B: false}";
    for change in [recipe("cronjob-controller-v2").unwrap(), with_edit(body).unwrap()] {
        let json = serde_json::to_string(&change).unwrap();
        assert_eq!(serde_json::from_str::<Change>(&json).unwrap(), change);
        assert_eq!(Change::parse(&json).unwrap(), change);
    }
}

#[test]
fn flag_values_keep_the_text_as_typed() {
    for typed in ["0644", "1.10", "yes", "1e3", "True", "0x1F", "1_000", ".inf", "2001-01-01"] {
        let change = with_edit(&format!("flags: {{set: {{--a_b: {typed}}}}}")).unwrap();
        assert_eq!(change.edits[0].wants(), [(Setting::Flag("a-b".into()), words(typed))]);
    }
}

#[test]
fn a_section_with_everything_commented_out_is_empty() {
    let sparse = "featureGates:\n  flags:\n    set:\n    remove: [v]\nwhen:\nverify:\n# - x\n---";
    assert_eq!(with_edit(sparse).unwrap(), with_edit("flags: {remove: [v]}").unwrap());
}

#[test]
fn edits_of_one_component_are_merged() {
    let change = with_edit("flags: {remove: [a]}\n- {component: etcd, flags: {remove: [b]}}");
    let edits = change.unwrap().edits;
    assert_eq!((edits.len(), edits[0].wants().len()), (1, 2));
}

#[test]
fn mistakes_in_a_file_are_explained() {
    for (body, expected) in [
        ("flag: {}", "line 6, column 3: unknown key `flag`; did you mean `flags`?"),
        ("flags: {}", "changes nothing"),
        ("flags:\n    set:\n      v:", "--v has no value"),
        ("featureGates:\n    A:", "line 7: `A` has no value"),
        ("featureGates: {A: maybe}", "expected true or false"),
        ("flags: {set: [v]}", "expected `key: value` pairs"),
        ("flags: {remove: [v]}\nwhen:\n  kubernetes: >=1.20", "needs quotes"),
        ("featureGates: {'A=B': true}", "letters and digits"),
        ("flags: {set: {v: 1}, remove: [--v]}", "both set to `1` and removed"),
        ("flags: {set: {v: 1}}\n- {component: etcd, flags: {set: {v: 2}}}", "both set to"),
        ("flags: {remove: [v=2]}", "give the name alone"),
        ("flags: {set: {v: \"a\\nb\"}}", "control character"),
        ("flags: {remove: [feature_gates]}\n  featureGates: {A: true}", "whole --feature-gates"),
        ("flags: {remove: [v]}\n- component: apiserver", "did you mean `kube-apiserver`?"),
        ("flags: {remove: [v]}\nverify: [{cronJobSchedules: a}]", "NAMESPACE/NAME"),
        ("flags: {remove: [v]}\nverify: [{cronjobSchedule: a/b}]", "did you mean"),
        ("flags: {remove: [v]}\nwhen:\n  kubernetes:", "`kubernetes` has no value"),
    ] {
        let message = with_edit(body).unwrap_err().to_string();
        assert!(message.contains(expected), "{body}: {message}");
    }
    assert!(matches!(Change::parse(&format!("{HEAD}edits: []")), Err(Error::NoEdits)));
    assert!(recipe("audit").unwrap_err().to_string().contains("cronjob-controller-v2"));
}

#[test]
fn a_name_cannot_be_a_path() {
    for name in ["", "../x", "a/b", "A", "-a", "a..b"] {
        assert!(Change::inline(Some(name.into()), Component::Etcd, &[], &words("v"), &[]).is_err());
    }
}

#[test]
fn ranges_mean_what_people_mean() {
    for range in ["1.20", "1.20.x", "'>=1.20, <1.21'", "'>=v1.20 <1.21'", "'> 1.19 <= 1.20'"] {
        let when = with_range(range).unwrap().when;
        let admits = |version| when.check(&parse_version(version).unwrap()).is_ok();
        assert!(["1.20", "v1.20.3", "v1.20.3-eks-1", "v1.20.3+k3s1"].into_iter().all(admits));
        assert!(!["1.2.0", "1.19.9", "1.21.0"].into_iter().any(admits), "{range}");
    }
    for range in ["''", "new", "'>='", "'1.20, 1.21'"] {
        assert!(with_range(range).is_err(), "{range}");
    }
    assert_eq!(parse_version("__KUBERNETES_VERSION__"), None);
}

#[test]
fn flags_are_read_as_the_component_reads_them() {
    let flags = Flags::parse(&words(
        "--a=1 --a=1 --a 2 --bare -v4 --log_dir /x --n -1 \
         --feature-gates=A=true,B=1 --feature-gates kube:A=False -- --late",
    ));
    assert_eq!(flags.read(&Setting::Flag("a".into())), ["1", "2"]);
    assert_eq!(flags.read(&Setting::Gate("A".into())), ["false"]);
    assert_eq!(flags.read(&Setting::Gate("B".into())), ["true"]);
    let last = ["bare", "v", "log-dir", "n", "late"].map(|name| flags.last(name));
    assert_eq!(last, [Some("true"), Some("4"), Some("/x"), Some("-1"), None]);
}

#[test]
fn an_edit_is_rebuilt_from_its_wants_unless_a_flag_has_several_values() {
    let edit = &with_edit("flags: {set: {a: 1}}\n  featureGates: {A: ~}").unwrap().edits[0];
    assert_eq!(&Edit::from_wants(Component::Etcd, &edit.wants()).unwrap(), edit);
    let several = [(Setting::Flag("a".into()), words("1 2"))];
    assert!(matches!(Edit::from_wants(Component::Etcd, &several), Err(Error::SeveralValues(_))));
}

#[test]
fn only_a_direct_command_line_launches_a_component() {
    let launched = |line| Component::launched_by(&words(line)).map(|(c, rest)| (c, rest.len()));
    assert_eq!(launched("/usr/bin/etcd --a"), Some((Component::Etcd, 1)));
    assert_eq!(launched("/hyperkube apiserver --a"), Some((Component::Apiserver, 1)));
    for line in ["/go-runner kube-apiserver", "sh -c etcd", "etcdctl", "etcd grpc-proxy", ""] {
        assert_eq!(launched(line), None);
    }
}
