use std::path::Path;

use super::*;

const HEAD: &str = "apiVersion: quorate/v1\nkind: Change\nname: test\n";

fn words(line: &str) -> Vec<String> {
    line.split_whitespace().map(String::from).collect()
}

fn parse(text: &str) -> Result<Change, Error> {
    Change::read(text, ParameterSource::Pairs(&[]), Path::new("/changes"))
}

pub fn recipe(name: &str) -> Change {
    Recipe::named(name).unwrap().change(&[], &no_uploads).unwrap()
}

/// A change with one edit. `body` is the contents of a YAML flow mapping.
pub fn change_of(component: Component, body: &str) -> Change {
    parse(&format!("{HEAD}edits: [{{component: {component}, {body}}}]")).unwrap()
}

fn with_edit(body: &str) -> Result<Change, Error> {
    parse(&format!("{HEAD}edits:\n- component: etcd\n  {body}\n"))
}

fn with_range(range: &str) -> Result<Change, Error> {
    with_edit(&format!("flags: {{remove: [v]}}\nwhen:\n  kubernetes: {range}"))
}

#[test]
fn a_condition_on_an_optional_parameter_that_is_left_out_is_not_met() {
    let edits = |key: &str| {
        let text = format!(
            "{HEAD}parameters: {{marker: {{optional: true}}}}\nedits:\n\
             - {{component: etcd, restart: true}}\n\
             - {{component: kube-scheduler, restart: true, {key}: [{{file: '${{params.marker}}'}}]}}"
        );
        parse(&text).unwrap().edits.len()
    };
    assert_eq!(["unless", "if"].map(edits), [2, 1]);
}

#[test]
fn a_file_validates_without_an_example_for_a_boolean_or_number_parameter() {
    let text = format!(
        "{HEAD}parameters: {{a: {{}}, b: {{}}}}\nedits:\n- component: kube-scheduler\n  \
         featureGates: {{A: '${{params.a}}'}}\n  probes: {{liveness: {{periodSeconds: '${{params.b}}'}}}}"
    );
    Change::read(&text, ParameterSource::Examples, Path::new("/")).unwrap();
}

#[test]
fn the_digest_is_pinned_and_ignores_name_and_form() {
    let bundled = recipe("cronjob-controller-v2");
    assert_eq!(
        bundled.digest(),
        "66bd15f7750dc834fc274166647d98b24e57cc03fb92e9101f057b373ca2c73d"
    );
    let gates = words("CronJobControllerV2=True");
    let inline =
        Inline { gates: &gates, ..Inline::default() }.change(Component::ControllerManager).unwrap();
    assert_eq!(inline.digest(), bundled.digest());
    assert_eq!(inline.name, "inline-cronjobcontrollerv2");
}

#[test]
fn a_change_round_trips_through_json_in_the_shape_of_its_file() {
    let body = "flags: {set: {a: '', b: 'null'}, remove: [c]}\n  featureGates: {A: null, B: false}";
    for change in [recipe("cronjob-controller-v2"), with_edit(body).unwrap()] {
        let json = serde_json::to_string(&change).unwrap();
        assert_eq!(serde_json::from_str::<Change>(&json).unwrap(), change);
        assert_eq!(parse(&json).unwrap(), change);
    }
}

#[test]
fn flag_values_keep_the_text_as_typed() {
    for typed in ["0644", "1.10", "yes", "1e3", "True", "0x1F", "1_000", ".inf", "2001-01-01"] {
        let change = with_edit(&format!("flags: {{set: {{--a_b: {typed}}}}}")).unwrap();
        assert_eq!(change.edits[0].settings[&Setting::Flag("a-b".into())], words(typed));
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
    assert_eq!((edits.len(), edits[0].settings.len()), (1, 2));
}

#[test]
fn mistakes_in_a_file_are_explained() {
    for (body, expected) in [
        ("flag: {}", "line 6, column 3: unknown key `flag`; did you mean `flags`?"),
        ("flags: {}", "changes nothing"),
        ("flags: {set: {tls-cipher-suites: [A, B]}}", "write `tls-cipher-suites: \"A,B\"`"),
        ("flags: {set: {service-account-issuer: [a, b]}}", "under `repeat`"),
        (
            "volumes: [{name: a, hostPath: {path: /a, type: File}}]",
            "`hostPath: /a` and `pathType: File`",
        ),
        ("env: [{name: A, value: b}]", "such as `NAME: VALUE`"),
        ("restart: true\n- component: [etcd, kube-apiserver]", "expected a single name"),
        ("restart: true\n- restart: true", "the key `component` is missing"),
        ("flags:\n    set:\n      v:", "--v has no value"),
        ("featureGates:\n    A:", "line 7, column 5: `A` has no value"),
        ("featureGates: {A: maybe}", "expected true or false"),
        ("flags: {set: [v]}", "expected `key: value` pairs"),
        ("flags: {remove: [v]}\nwhen:\n  kubernetes: >=1.20", "needs quotes"),
        ("featureGates: {'A=B': true}", "letters and digits"),
        ("flags: {set: {v: 1}, remove: [--v]}", "--v of etcd is edited twice"),
        (
            "flags: {set: {v: 1}}\n- {component: etcd, flags: {set: {v: 2}}}",
            "line 7, column 35: --v of etcd",
        ),
        ("flags: {remove: [v=2]}", "give the name alone"),
        ("flags: {set: {v: \"a\\nb\"}}", "control character"),
        ("flags: {remove: [feature_gates]}\n  featureGates: {A: true}", "in two ways"),
        ("flags: {addMembers: {feature-gates: [A=true]}}", "under `featureGates`"),
        ("flags: {keys: {runtime-config: {a: 'x,y'}}}", "column 35: a comma"),
        ("flags: {repeat: {a: [x, x]}}", "each once"),
        ("env:\n    A:", "line 7, column 5: `A` has no value"),
        ("image: 'a b'", "line 6, column 3: image `a b` is not valid"),
        ("labels: {a: 'no spaces'}", "line 6, column 12: label"),
        ("resources: {limits: {memroy: 1Gi}}", "did you mean `memory`?"),
        ("resources: {limits: {memory: 1GB}}", "quantity `1GB`"),
        ("probes: {liveness: {timeout: 3}}", "did you mean `timeoutSeconds`?"),
        ("volumes: [{name: a, hostPath: relative}]", "line 6, column 23: path"),
        ("volumes: [{name: a, hostPath: /a, readonly: true}]", "did you mean `readOnly`?"),
        ("files: [{path: /a/../b, content: x}]", "without `..`"),
        ("files: [{path: /a}]", "takes one of"),
        ("files: [{path: /a, content: x, mode: 420}]", "in octal"),
        ("files: [{path: /a, content: x, mode: 0644, secret: true}]", "read a secret"),
        ("flags: {set: {a: '${node.adress}'}}", "did you mean `address`?"),
        ("flags: {set: {a: '${param.x}'}}", "write ${params.NAME}"),
        ("flags: {addMembers: {controllers: [*, a]}}", "needs quotes"),
        ("probes: {liveness: {periodSeconds: 70000}}", "whole number"),
        ("flags: {set: {a: '${params.x}'}}", "declares none"),
        ("flags: {remove: [v]}\n- component: apiserver", "did you mean `kube-apiserver`?"),
        ("flags: {remove: [v]}\nverify: [{cronJobSchedules: a}]", "NAMESPACE/NAME"),
        ("flags: {remove: [v]}\nverify: [{cronjobSchedule: a/b}]", "did you mean"),
        ("restart: true\nverify: [{httpAnswers: 'ftp://a'}]", "write http://HOST"),
        ("restart: true\nverify: [{fileAppears: a}]", "full path"),
        ("flags: {remove: [v]}\nwhen:\n  kubernetes:", "`kubernetes` has no value"),
    ] {
        let message = with_edit(body).unwrap_err().to_string();
        assert!(message.contains(expected), "{body}: {message}");
    }
    assert!(parse(&format!("{HEAD}edits: []")).unwrap_err().to_string().contains("no edits"));
    assert!(Recipe::named("audit").unwrap_err().to_string().contains("mean `audit-logging`?"));
}

/// A change as read from a journal or etcd, without the checks for typos.
pub fn stored(component: Component, body: &str) -> Change {
    crate::yaml::read(&format!("{HEAD}edits: [{{component: {component}, {body}}}]")).unwrap()
}

#[test]
fn a_typo_is_refused_in_a_new_change_but_a_stored_change_can_still_be_read() {
    for (body, expected) in [
        ("flags: {set: {a: “kube”}}", "--a has a typographic quote, “ (U+201C) as character 1"),
        ("flags: {set: {a: '\"kube\"'}}", "has quotes (\")"),
        ("flags: {repeat: {a: [\"hd='x'\"]}}", "has quotes (')"),
        ("flags: {set: {a: 'kube '}}", "ends with a space"),
        ("flags: {keys: {a: {b: \"ku\\u200bbe\"}}}", "invisible character (U+200B) as character 3"),
        ("flags: {addMembers: {a: [kube–login]}}", "a typographic dash"),
        ("flags: {set: {a: '{{ id }}'}}", "contains `{{`"),
        ("flags: {set: {a: '1 --b=2'}}", "contains another flag"),
        ("flags: {set: {api-audiences: 'a, b'}}", "a space beside a comma"),
        ("env: {A: \"x\\u00a0y\"}", "(U+00A0)"),
        ("volumes: [{name: a, hostPath: '/a '}]", "hostPath ends with a space"),
        ("resources: {requests: {cpu: 256M}}", "did you mean 256m?"),
        ("resources: {requests: {cpu: 250}}", "did you mean 250m?"),
        ("resources: {limits: {cpu: 2Gi}}", "did you mean 2?"),
        ("resources: {limits: {memory: 512m}}", "did you mean 512Mi?"),
        ("resources: {limits: {ephemeral-storage: 2}}", "did you mean 2Gi?"),
        ("flags: {set: {a: !env ID}}", "unsupported YAML tag `!env`"),
    ] {
        let message = with_edit(body).unwrap_err().to_string();
        assert!(message.starts_with("line 6, ") && message.contains(expected), "{body}: {message}");
        let change = stored(Component::Etcd, body);
        let again: Change = serde_json::from_str(&serde_json::json!(change).to_string()).unwrap();
        assert!(again.for_node(&NodeValues::default()).is_ok(), "{body}");
    }
}

#[test]
fn a_typo_is_refused_on_the_command_line_too() {
    let refusal = |entry: &str| {
        let inline = Inline { set: &[entry.into()], ..Inline::default() };
        inline.change(Component::Apiserver).unwrap_err().to_string()
    };
    assert!(refusal("oidc-client-id={{ id }}").contains("contains `{{`"));
    assert!(refusal("–event-ttl=2h").contains("typographic dash"));
    assert!(refusal("event-ttl 2h").ends_with("NAME=VALUE; write event-ttl=VALUE, with no space"));
    let text = format!(
        "{HEAD}parameters: {{id: {{}}}}\npasses: [{{name: p, edits: [{{component: etcd, env: {{A: '${{params.id}}'}}}}]}}]"
    );
    let passed = Change::read(&text, ParameterSource::Pairs(&words("id=“kube”")), Path::new("/"));
    assert!(passed.unwrap_err().to_string().contains("typographic quote"));
}

#[test]
fn lines_that_yaml_joins_into_one_argument_are_refused() {
    for (flags, line) in [
        ("set:\n      tls-cipher-suites: >-\n        A,\n        B", 9),
        ("set:\n      audit-log-path: /a\n        audit-log-maxage=30", 8),
        ("repeat:\n      service-account-issuer:\n      - a\n       - b", 10),
        ("remove: [v]\n  env:\n    A: b\n      C=d", 9),
    ] {
        let message = with_edit(&format!("flags:\n    {flags}")).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("line {line}, ")) && message.contains("joins"),
            "{message}"
        );
    }
}

#[test]
fn intentional_spaces_quotes_and_quantities_are_accepted() {
    for body in [
        "flags: {repeat: {oidc-required-claim: ['org=Acme, Inc – O’Brien team']}}",
        "flags: {set: {log-rotation-config-json: '{\"maxsize\": 100, \"compress\": true}'}}",
        "flags: {set: {cors-allowed-origins: '\"//a{1,2}$\"', oidc-username-prefix: '-', a: ''}}",
        "flags: {addMembers: {a: ['A, B']}, removeMembers: {b: ['\"C']}}",
        "flags:\n    set:\n      feature-gates: >-\n        A=true,\n        B=true\n      a: >-\n        b c",
        "annotations: {a: '“{{ b }}” '}\n  files: [{path: /a, content: '{{ b }} '}]",
        "resources: {requests: {cpu: 0.5, memory: 0}, limits: {cpu: 128, memory: 1288490188800m}}",
    ] {
        with_edit(body).unwrap_or_else(|error| panic!("{body}: {error}"));
    }
}

#[test]
fn a_name_cannot_be_a_path() {
    for name in ["", "../x", "a/b", "A", "-a", "a..b"] {
        let inline = Inline { name: Some(name), restart: true, ..Inline::default() };
        assert!(inline.change(Component::Etcd).is_err());
    }
}

#[test]
fn equivalent_forms_of_a_version_range_match_the_same_versions() {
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
fn every_recipe_is_valid_with_its_examples_and_survives_the_journal() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/recipes")).unwrap();
    assert_eq!(folder.count(), Recipe::ALL.len());
    for recipe in Recipe::ALL {
        let change = Change::read(recipe.text, ParameterSource::Examples, Path::new("/")).unwrap();
        assert_eq!(change.name, recipe.name);
        let stored = serde_json::to_string(&change).unwrap();
        assert_eq!(serde_json::from_str::<Change>(&stored).unwrap(), change);
    }
}

#[test]
fn parameters_are_required_checked_and_defaulted() {
    let oidc = |given| Recipe::named("oidc").unwrap().change(&words(given), &no_uploads);
    for (given, expected) in [
        ("clientId=k", "needs --param issuerUrl=https://"),
        ("clientId=k issuerUrl=http://a", "must match https"),
        ("clientID=k", "did you mean `clientId`?"),
        ("clientId", "NAME=VALUE"),
    ] {
        let message = oidc(given).unwrap_err().to_string();
        assert!(message.contains(expected), "{given}: {message}");
    }
    let settings = oidc("clientId=a=b issuerUrl=https://a").unwrap().edits.remove(0).settings;
    let value = |flag: &str| settings.get(&Setting::Flag(flag.into())).map(|values| &*values[0]);
    let values = ["oidc-client-id", "oidc-groups-prefix", "oidc-ca-file"].map(value);
    assert_eq!(values, [Some("a=b"), Some("oidc:"), None]);
}

#[test]
fn node_values_are_filled_in_on_each_master_and_other_variables_never() {
    let change = change_of(
        Component::Etcd,
        "flags: {set: {a: 'http://${node.address}:1/${node.name}/${HOME}'}}",
    );
    let on = |address: &str| {
        let node = NodeValues { name: Some("m1".into()), address: address.parse().ok() };
        change.for_node(&node).map(|change| change.edits[0].settings[0][0].clone())
    };
    assert_eq!(on("192.0.2.1").unwrap(), "http://192.0.2.1:1/m1/${HOME}");
    assert_eq!(on("2001:db8::1").unwrap(), "http://[2001:db8::1]:1/m1/${HOME}");
    assert!(on("unknown").unwrap_err().lacks_node_value());
}

#[test]
fn a_relative_source_starts_at_the_change_file() {
    let change = change_of(Component::Etcd, "files: [{path: /a, source: keys/k}]");
    assert_eq!(
        change.edits[0].files[0].as_ref().unwrap().body,
        Body::Source("/changes/keys/k".into())
    );
}

#[test]
fn the_published_schema_is_current() {
    let published = include_str!("../../schema/change.json");
    let current = format!("{:#}\n", serde_json::json!(file::schema()));
    assert!(published == current, "run `cargo run -q schema > schema/change.json`");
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

#[test]
fn every_recipe_is_printed_as_a_file_that_does_the_same() {
    for recipe in Recipe::ALL {
        let change = Change::read(recipe.text, ParameterSource::Examples, Path::new("/")).unwrap();
        let again = parse(&serde_saphyr::to_string(&change.as_document()).unwrap()).unwrap();
        let edits =
            |it: &Change| Vec::from_iter(it.passes().into_iter().map(|pass| pass.change.edits));
        assert_eq!(edits(&again), edits(&change), "{}", recipe.name);
    }
}
