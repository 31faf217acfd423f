//! Tests of how many parses an edit takes, and of edits at the size limit.

use serde_json::{Value, json};

use super::*;
use crate::yaml::tree::PARSES;

const MANY: usize = 256;

fn each(item: impl Fn(usize) -> String) -> Vec<String> {
    (0..MANY).map(item).collect()
}

/// One pod as a block, as JSON with a line for each member, and as JSON on one line.
fn styles(container: Value) -> [String; 3] {
    let pod =
        json!({"kind": "Pod", "metadata": {"name": "p"}, "spec": {"containers": [container]}});
    [serde_yaml::to_string(&pod).unwrap(), format!("{pod:#}"), pod.to_string()]
}

#[test]
fn hundreds_of_edits_need_only_a_few_parses() {
    let [flags, names] = [each(|n| format!("--old{n}=1")), each(|n| format!("OLD{n}"))];
    let env: Vec<_> = names.iter().map(|name| json!({"name": name, "value": "a"})).collect();
    let listed = json!({"command": (["kube-apiserver".into()].iter().chain(&flags).collect::<Vec<_>>()), "env": env});
    let script = json!({"command": ["sh", "-c", format!("kube-apiserver {}", flags.join(" "))]});
    let body = |form: &str, item: &str| {
        form.replace('*', &each(|n| item.replace('#', &n.to_string())).join(", "))
    };
    let of_flags = [
        body("flags: {set: {*}}", "new#: 2"),
        body("flags: {set: {*}}", "old#: 2"),
        body("flags: {remove: [*]}", "old#"),
    ];
    let of_fields = [
        body("env: {*}", "NEW#: b"),
        body("env: {*}", "OLD#: b"),
        body("env: {*}", "OLD#: null"),
        body("labels: {*}", "l#: b"),
    ];
    let in_lists = of_flags.iter().chain(&of_fields).map(|body| (&listed, body));
    for (container, body) in in_lists.chain(of_flags.iter().map(|body| (&script, body))) {
        let edits = written(body);
        for text in styles(container.clone()) {
            let before = PARSES.get();
            let edited = edit(&text, &edits).unwrap();
            let parses = PARSES.get() - before;
            assert!(parses <= 20, "{parses} parses for {}", &body[..20]);
            let pod = Pod::parse(&edited).unwrap();
            assert!(edits[0].arguments_match(&pod.flags(Component::Apiserver)));
            assert!(fields_match(&pod, &edits[0]));
        }
    }
}

#[test]
fn batched_edits_give_the_same_bytes_as_edits_made_one_by_one() {
    let flags: Vec<_> =
        ["kube-apiserver".into()].into_iter().chain((0..8).map(|n| format!("--f{n}=1"))).collect();
    let steps = ["n0=1", "n1=1", "n2=1", "n3=1", "f0", "f1", "f2=2", "f3", "f5=2", "f6", "f7"];
    let [block, rows, line] = styles(json!({"command": flags}));
    for text in [block.replace("=1\n", "=1 # why\n    # - --old\n"), block, rows, line] {
        let one_by_one =
            steps.iter().fold(text.clone(), |text, step| edit(&text, &edits(&[step])).unwrap());
        assert_eq!(edit(&text, &edits(&steps)).unwrap(), one_by_one);
    }
}

#[test]
fn an_edit_that_would_exceed_the_size_limit_is_refused_naming_the_limit() {
    for bom in ["", "\u{feff}"] {
        let pod = format!("{bom}{HEAD}args: [--v=1]\n#");
        let full = pod.clone() + &"x".repeat(crate::yaml::MAX_BYTES - pod.len());
        let error = edit(&full, &edits(&["v=22"])).unwrap_err();
        assert!(
            error.is_refusal() && error.to_string().contains("size limit of 10 MiB"),
            "{error}"
        );
    }
}
