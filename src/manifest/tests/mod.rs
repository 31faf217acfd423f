mod fields;
mod lists;
mod near_miss;
mod properties;
mod scripts;
mod size;
mod typos;

use super::*;
use crate::change::tests::{change_of, recipe, stored};
use crate::change::{Edit, Setting};

const PLATFORM9: &str = include_str!("../../../tests/fixtures/platform9-master.yaml");
const KUBEADM: &str = include_str!("../../../tests/fixtures/kubeadm-controller-manager.yaml");
const ETCD: &str = include_str!("../../../tests/fixtures/kubeadm-etcd.yaml");
const HEAD: &str = "kind: Pod\nspec:\n  containers:\n  - name: kube-apiserver\n    ";

/// `Name=value` is a gate, `name=value` sets a flag, and `name` alone removes one.
fn edits(wanted: &[&str]) -> Vec<Edit> {
    let want = |word: &&str| match word.split_once('=') {
        Some((name, value)) if name.starts_with(char::is_uppercase) => {
            (Setting::Gate(name.into()), Vec::from_iter((value != "null").then(|| value.into())))
        }
        Some((name, value)) => (Setting::Flag(name.into()), vec![value.into()]),
        None => (Setting::Flag((*word).into()), Vec::new()),
    };
    vec![Edit::new(Component::Apiserver, wanted.iter().map(want).collect())]
}

fn written(body: &str) -> Vec<Edit> {
    stored(Component::Apiserver, body).edits
}

#[track_caller]
fn check(before: &str, wanted: &[&str], after: &str) {
    check_edits(before, &edits(wanted), after);
}

#[track_caller]
fn check_edits(before: &str, edits: &[Edit], after: &str) {
    let edited = edit(&format!("{HEAD}{before}\n"), edits).unwrap();
    assert_eq!(edited, format!("{HEAD}{after}\n"));
    assert_eq!(edit(&edited, edits).unwrap(), edited);
    serde_yaml::from_str::<serde_yaml::Value>(&edited).unwrap();
}

#[track_caller]
fn refusal(body: &str, edits: &[Edit]) -> String {
    let error = edit(&format!("{HEAD}{body}\n"), edits).unwrap_err();
    assert!(error.is_refusal(), "{body}: {error}");
    error.to_string()
}

#[test]
fn the_recipe_is_one_added_line_in_the_style_of_its_neighbours() {
    let change = recipe("cronjob-controller-v2");
    for (text, line) in [
        (PLATFORM9, "        - \"--feature-gates=CronJobControllerV2=true\"\n"),
        (KUBEADM, "    - --feature-gates=CronJobControllerV2=true\n"),
    ] {
        let last_flag = text.find("--leader-elect").unwrap();
        let (head, tail) = text.split_at(last_flag + text[last_flag..].find('\n').unwrap() + 1);
        assert_eq!(edit(text, &change.edits).unwrap(), format!("{head}{line}{tail}"));
    }
}

#[test]
fn a_flag_is_set_in_place_leaving_one_value() {
    check("args:\n    - '--v=1' # why", &["v=2"], "args:\n    - '--v=2' # why");
    check("args: [--v=1, --a, --v=3]", &["v=2"], "args: [--a, --v=2]");
    check("args: [--a_b, x, -v4]", &["a-b=0644", "v=2"], "args: [--a_b, \"0644\", -v=2]");
    check("args: [--a, x]", &["a=-y"], "args: [--a=-y]");
    check("args: [--a, 'true']", &["a=false"], "args: [--a=false]");
    check("args: [--a]", &["a=true"], "args: [--a]");
}

#[test]
fn a_removed_flag_takes_its_value_with_it() {
    check("args: [--a, x, --b]", &["a"], "args: [--b]");
    check("args: # c\n    - --a\n    - x", &["a"], "args: [] # c");
    check("args: []", &["a=1"], "args: [--a=1]");
}

#[test]
fn values_are_quoted_when_yaml_would_misread_them() {
    check("args:\n    - --a", &["x=oidc:"], "args:\n    - --a\n    - \"--x=oidc:\"");
    check("args:\n    - --a", &["a=b #c"], "args:\n    - \"--a=b #c\"");
    check("args: [--a]", &["x=1,2"], "args: [--a, \"--x=1,2\"]");
}

#[test]
fn gates_merge_into_the_existing_list() {
    let list = |gates: &str| format!("args: [--a, '--feature-gates={gates}']");
    check(&list("A=1, B=false"), &["A=true", "B=true", "C=false"], &list("A=1, B=true,C=false"));
    check(&list("A=true,B=false"), &["A=null"], &list("B=false"));
    check(&list("kube:A=true"), &["B=true"], &list("kube:A=true,kube:B=true"));
    check(&list(""), &["B=true"], &list("B=true"));
    check(&list("A=true"), &["A=null"], "args: [--a]");
}

#[test]
fn only_the_components_own_arguments_are_touched() {
    let runner = "command: [/go-runner]\n    args: [--v=1, /bin/kube-apiserver";
    check(&format!("{runner}]"), &["v=2"], &format!("{runner}, --v=2]"));
    let hyperkube = "command: [/hyperkube, apiserver";
    check(&format!("{hyperkube}, --, x]"), &["v=2"], &format!("{hyperkube}, --v=2, --, x]"));
}

#[test]
fn block_scalars_and_folded_lines_are_edited_whole() {
    let folded = "args:\n    - >-\n      --a=1\n\n    image: x";
    check(folded, &["a=2"], "args:\n    - --a=2\n\n    image: x");
    check(folded, &["b=2"], "args:\n    - >-\n      --a=1\n    - --b=2\n\n    image: x");
    check("args:\n    - --a=x\n      y\n    - --b", &["a"], "args:\n    - --b");
}

#[test]
fn what_cannot_be_edited_safely_is_refused_with_its_line() {
    for (body, wanted, reason) in [
        ("command: [sh, -c, exec kube-apiserver $FLAGS]", "v=2", "shell script"),
        ("command: [/start.sh, --v=1]", "v=2", "shell script"),
        ("args: &shared [--v=1]\n  - {name: b, args: *shared}", "v=2", "an anchor"),
        ("<<: {args: [--v=1]}", "v=2", "a merge key"),
        ("args: [{{ flags }}]", "v=2", "unrendered template"),
        ("args: ['--a={{ .A }}']", "v=2", "unrendered template"),
        ("args: [--a, __MORE__]", "a", "further flags"),
        ("args: [--feature-gates=__GATES__]", "A=null", "placeholder"),
        ("args: [--api-audiences=a, --api-audiences=b]", "api-audiences=c", "add up"),
    ] {
        let message = refusal(body, &edits(&[wanted]));
        assert!(message.starts_with("line 5: ") && message.contains(reason), "{body}: {message}");
    }
    assert!(refusal("env:\n${VARIABLES}\n    - name: A", &edits(&["b"])).contains("unrendered"));
    assert!(refusal("args: [--b=1, stray]", &edits(&["b"])).contains("as intended"));
    assert!(refusal("args: [--a, --b=1, stray]", &edits(&["b"])).contains("as intended"));
    assert!(edit(&format!("{ETCD}---\n{ETCD}"), &edits(&["v"])).unwrap_err().is_refusal());
}

#[test]
fn an_absent_or_doubled_component_is_refused() {
    let message = edit(ETCD, &edits(&["v"])).unwrap_err().to_string();
    assert_eq!(message, "the manifest does not run kube-apiserver; it has etcd");
    let twice = format!("{HEAD}command: [kube-apiserver]\n  - command: [kube-apiserver]\n");
    assert!(matches!(edit(&twice, &edits(&["v"])), Err(Error::Ambiguous { .. })));
}

#[test]
fn what_is_not_a_pod_is_bad_input_rather_than_a_refusal() {
    for text in ["", "kind: Policy", "- a", "a: [", &format!("{HEAD}args:\n    - --x=oidc:\n")] {
        assert!(!Pod::parse(text).unwrap_err().is_refusal(), "{text}");
    }
}

#[test]
fn a_sidecar_is_not_a_component() {
    let sidecars = "  - {name: a, image: etcd, command: [sh, -c, ls /var/lib/etcd]}\n  \
                    - {name: b, command: [backup, --target, etcd]}\n  \
                    - {name: c, image: kube-apiserver, args: null}\n";
    let pod = Pod::parse(&format!("{HEAD}args: []\n{sidecars}")).unwrap();
    let components: Vec<_> = pod.containers.iter().map(|container| container.component).collect();
    assert_eq!(components, [Some(Component::Apiserver), None, None, None]);
}

#[test]
fn named_probe_ports_are_resolved() {
    let pod = Pod::parse(ETCD).unwrap();
    let Probe { kind, action, .. } = &pod.container(Component::Etcd).unwrap().probes[0];
    assert_eq!(*kind, "liveness");
    assert!(matches!(action, ProbeAction::Http { https: false, port: 2381, .. }));
}

#[test]
fn paths_resolve_through_the_longest_mount() {
    let pod = Pod::parse(&format!(
        "{HEAD}volumeMounts: [{{name: h, mountPath: /a/}}, {{name: e, mountPath: /a/tmp}}, \
         {{name: h, mountPath: /a/f, subPath: s}}]\n  \
         volumes: [{{name: h, hostPath: {{path: /host}}}}, {{name: e, emptyDir: {{}}}}]"
    ))
    .unwrap();
    let resolve = |path| pod.host_path(&pod.containers[0], path).map(|p| p.display().to_string());
    assert_eq!(resolve("/a/x").as_deref(), Some("/host/x"));
    assert_eq!(resolve("/a/f").as_deref(), Some("/host/s"));
    assert_eq!(["/a/tmp/x", "/ab", "/a/../x"].map(resolve), [None, None, None]);
}

#[test]
fn placeholders_are_distinguished_from_similar_text() {
    assert!(["__A_B__", "x=__http_proxy__/y", "$(HOST):1"].into_iter().all(has_placeholder));
    assert!(!["", "a__b", "____", "$$(HOST)", "$(", "$HOME"].into_iter().any(has_placeholder));
}

#[test]
fn an_anchor_or_a_merge_key_that_does_not_affect_the_edit_is_allowed() {
    check("args: &unused [--v=1]", &["v=2"], "args: &unused [--v=2]");
    let merged = "<<: {image: &i x}\n    workingDir: *i\n    args: ";
    check(&format!("{merged}[--v=1]"), &["v=2"], &format!("{merged}[--v=2]"));
}

#[test]
fn a_final_block_scalar_without_a_newline_never_gains_one() {
    let text = format!("{HEAD}args:\n    - >\n      --a=1");
    assert!(edit(&text, &edits(&["b=2"])).unwrap_err().to_string().contains("no final newline"));
    assert!(edit(&text.replace('>', ">-"), &edits(&["b=2"])).is_ok());
}

#[test]
fn a_syntax_error_is_not_blamed_on_markup_in_quotes() {
    assert!(!Pod::parse(&format!("{HEAD}image: '{{{{x}}}}'\n   bad: [")).unwrap_err().is_refusal());
}

#[test]
fn bare_carriage_return_line_endings_are_preserved() {
    let edits = recipe("cronjob-controller-v2").edits;
    let [text, expected] =
        [KUBEADM, &edit(KUBEADM, &edits).unwrap()].map(|text| text.replace('\n', "\r"));
    assert_eq!(edit(&text, &edits).unwrap(), expected);
}
