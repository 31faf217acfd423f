//! Edits arbitrary manifests. A panic is a failure, and so is an edit that `serde_yaml` reads as
//! anything but what was asked for.

#![no_main]
#![allow(dead_code, unused_imports, reason = "only the editor is used of these modules")]

#[path = "../../src/cause.rs"]
mod cause;
#[path = "../../src/change/mod.rs"]
mod change;
#[path = "../../src/manifest/mod.rs"]
mod manifest;
#[path = "../../src/spelling.rs"]
mod spelling;
#[path = "../../src/text.rs"]
mod text;
#[path = "../../src/yaml/mod.rs"]
mod yaml;

use std::path::Path;
use std::sync::LazyLock;

use change::{Change, Component, Edit, ParameterSource};
use serde_json::{Value, json};
use text::{group_by_text, list, pattern, sha256, word};

/// An edit, the one place that it may touch (`*` is its container), and what must then be there.
const CASES: [(&str, &str, &str); 14] = [
    ("flags: {set: {v: '7', new: 'a: b #c'}}", "", ""),
    ("flags: {remove: [v, leader-elect, data-dir]}", "", ""),
    ("featureGates: {A: true, B: null}", "", ""),
    ("flags: {addMembers: {v: [x]}, keys: {runtime-config: {a: b}}}", "", ""),
    ("flags: {repeat: {v: [x, '2', z]}}", "", ""),
    ("image: i:2", "*/image", r#""i:2""#),
    ("env: {NEW: 'yes'}", "*/env", r#"{"name": "NEW", "value": "yes"}"#),
    ("resources: {limits: {memory: 9Ti}}", "*/resources/limits/memory", r#""9Ti""#),
    ("resources: {requests: {cpu: null}}", "*/resources/requests/cpu", "null"),
    ("probes: {liveness: {periodSeconds: 7}}", "*/livenessProbe/periodSeconds", "7"),
    ("probes: {liveness: null}", "*/livenessProbe", "null"),
    ("labels: {new: '1'}", "/metadata/labels/new", r#""1""#),
    ("annotations: {new: \"a\\nb\"}", "/metadata/annotations/new", r#""a\nb""#),
    (
        "volumes: [{name: new, hostPath: /new}]",
        "*/volumeMounts",
        r#"{"name": "new", "mountPath": "/new"}"#,
    ),
];

static EDITS: LazyLock<Vec<Edit>> = LazyLock::new(|| {
    let head = "apiVersion: quorate/v1\nkind: Change\nname: f\nedits";
    let text = |body| format!("{head}: [{{component: etcd, {body}}}]");
    let read = |body| {
        Change::read_with_uploads(
            &text(body),
            ParameterSource::Examples,
            Path::new("/"),
            &|_| unreachable!(),
        )
        .unwrap()
    };
    CASES.iter().map(|(body, ..)| read(body).edits.remove(0)).collect()
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(pod) = manifest::Pod::parse(text) else { return };
    // From the text, so that a plain manifest is a seed and each mutation tries another edit.
    let choice = text.bytes().map(usize::from).sum::<usize>();
    let runs = |(index, c): (usize, &manifest::Container)| Some((index, c.component?));
    let components: Vec<_> = pod.containers.iter().enumerate().filter_map(runs).collect();
    if let Some(&(index, component)) =
        components.get(choice / CASES.len() % components.len().max(1))
    {
        check(text, choice % CASES.len(), index, component);
    }
});

fn check(text: &str, case: usize, index: usize, component: Component) {
    let edits = [Edit { component, ..EDITS[case].clone() }];
    let Ok(edited) = manifest::edit(text, &edits) else { return };
    assert_eq!(manifest::edit(&edited, &edits).unwrap(), edited, "a second edit changed it");

    // Where the two parsers differ on the input, the second is no judge of the output.
    let ours = yaml::read::<Value>(text).ok();
    let Some(mut before) =
        read(text).filter(|theirs| Some(theirs) == ours.as_ref() && edited != text)
    else {
        return;
    };
    let mut after = read(&edited).expect("the edited text no longer parses");
    let (container, (_, place, wanted)) = (format!("/spec/containers/{index}"), CASES[case]);
    let mut take_both = |place: &str| {
        let place = place.replace('*', &container);
        [&mut before, &mut after]
            .map(|pod| pod.pointer_mut(&place).map(Value::take).unwrap_or_default())
    };
    if place.is_empty() {
        let [_, command] = take_both("*/command");
        let [_, args] = take_both("*/args");
        let written =
            [command, args].map(|list| list.as_array().cloned().unwrap_or_default()).concat();
        let pod = manifest::Pod::parse(&edited).unwrap();
        let ours = pod.containers[index].command.iter().chain(&pod.containers[index].args);
        assert_eq!(written.len(), ours.clone().count());
        assert!(
            written
                .iter()
                .zip(ours)
                .all(|(theirs, ours)| theirs.as_str().is_none_or(|t| t == ours))
        );
        assert!(edits[0].arguments_match(&pod.flags(component)));
    } else {
        let wanted: Value = serde_json::from_str(wanted).unwrap();
        match take_both(place) {
            [old, Value::Array(new)] => {
                let others = |items: &[Value]| -> Vec<_> {
                    items.iter().filter(|item| item["name"] != wanted["name"]).cloned().collect()
                };
                assert_eq!(others(&new), others(old.as_array().map_or(&[], |items| items)));
                assert!(new.contains(&wanted) || old == json!(new));
            }
            [_, new] => assert_eq!(new, wanted),
        }
        if place.ends_with("Mounts") {
            let [_, volumes] = take_both("/spec/volumes");
            assert!(volumes.as_array().unwrap().iter().any(|volume| volume["name"] == "new"));
        }
    }
    assert_eq!(pruned(before), pruned(after), "something else changed");
}

fn read(text: &str) -> Option<Value> {
    serde_yaml::from_str(text.trim_start_matches('\u{feff}')).ok()
}

/// Without keys that hold nothing, which an edit may open or leave behind.
fn pruned(value: Value) -> Value {
    match value {
        Value::Object(entries) => {
            let entries = entries.into_iter().map(|(key, value)| (key, pruned(value)));
            entries
                .filter(|(_, value)| ![json!(null), json!({}), json!([])].contains(value))
                .collect()
        }
        Value::Array(items) => items.into_iter().map(pruned).collect(),
        other => other,
    }
}
