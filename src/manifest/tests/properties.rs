//! Property tests over all manifest styles, checked with a parser that the editor does not use.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::{edit, edits, written};

#[derive(Clone, Debug)]
struct Style {
    /// Collections this deep, and deeper, are in flow style. At 0 the file is JSON.
    flow_from: usize,
    /// The layout of flow members: one line, a line each, the same with a final comma, or wrapped.
    rows: usize,
    quote: &'static str,
    unit: usize,
    offset: usize,
    comments: bool,
    crlf: bool,
    bom: bool,
    ending: &'static str,
}

fn styles() -> impl Strategy<Value = Style> {
    let quotes = prop::sample::select(vec!["", "'", "\""]);
    let endings = prop::sample::select(vec!["", "\n", "\n# - --old\n"]);
    ((0..8usize, 0..4usize, 1..5usize, 0..4usize), quotes, any::<[bool; 3]>(), endings).prop_map(
        |((flow_from, rows, unit, offset), quote, [comments, crlf, bom], ending)| Style {
            flow_from,
            rows,
            quote,
            unit,
            offset,
            comments,
            crlf,
            bom,
            ending,
        },
    )
}

impl Style {
    fn write(&self, pod: &Value) -> String {
        let text = match (self.flow_from, self.rows) {
            (0, 0) => pod.to_string(),
            (0, _) => format!("{pod:#}").replace("  ", if self.comments { "\t" } else { "  " }),
            _ => format!("# ü{}{}", self.block(pod, 0, 0), self.ending),
        };
        let text = if self.crlf { text.replace('\n', "\r\n") } else { text };
        if self.bom { format!("\u{feff}{text}") } else { text }
    }

    fn note(&self) -> &str {
        if self.comments { " # naïve, [x]" } else { "" }
    }

    /// What follows a colon or a dash, with its members at `column`.
    fn block(&self, value: &Value, depth: usize, column: usize) -> String {
        let line = format!("\n{:column$}", "");
        match value {
            Value::Object(entries) if depth < self.flow_from => {
                let entry = |(key, value): (&String, &Value)| {
                    let step = if value.is_array() { self.offset } else { self.unit };
                    format!("{line}{key}:{}", self.block(value, depth + 1, column + step))
                };
                entries.iter().map(entry).collect()
            }
            Value::Array(items) if depth < self.flow_from => {
                let item = |item| self.block(item, depth + 1, column + 2);
                items.iter().map(|it| format!("{line}- {}", item(it).trim_start())).collect()
            }
            _ => format!(" {}{}", self.flow(value, column + 1), self.note()),
        }
    }

    fn flow(&self, value: &Value, column: usize) -> String {
        let inner = |value| self.flow(value, column + 1);
        let (open, members, close): (_, Vec<_>, _) = match value {
            Value::String(text) => return format!("{0}{text}{0}", self.quote),
            Value::Array(items) => ('[', items.iter().map(inner).collect(), ']'),
            Value::Object(entries) => (
                '{',
                entries.iter().map(|(key, value)| format!("{key}: {}", inner(value))).collect(),
                '}',
            ),
            other => return other.to_string(),
        };
        let line = format!("{}\n{:column$}", self.note(), "");
        let rows = members.join(&format!(",{line}"));
        match self.rows {
            0 => format!("{open}{}{close}", members.join(", ")),
            1 => format!("{open}{line}{rows}{line}{close}"),
            2 => format!("{open}{line}{rows},{line}{close}"),
            _ => format!("{open}{rows}{close}"),
        }
    }
}

fn pod() -> Value {
    json!({"kind": "Pod", "metadata": {"name": "p", "labels": {"tier": "top", "kept": "too"}}, "spec": {
        "volumes": [{"name": "old", "hostPath": {"path": "/old"}}],
        "containers": [{
            "env": [{"name": "A", "value": "x"}, {"name": "B", "value": "z"}],
            "image": "i",
            "livenessProbe": {"httpGet": {"port": 1}, "periodSeconds": 3},
            "resources": {"requests": {"cpu": "250m"}},
            "volumeMounts": [{"mountPath": "/old", "name": "old"}],
            "command": ["kube-apiserver", "--a=é", "--b", "x", "--c=1"],
        }],
    }})
}

fn read(text: &str) -> Value {
    serde_yaml::from_str(text.trim_start_matches('\u{feff}')).unwrap()
}

/// A change of every kind, and the pod that it should give.
fn everything(value: &str) -> (String, Value) {
    let text: String = value.chars().map(|c| format!("\\U{:08x}", u32::from(c))).collect();
    let change = format!(
        "flags: {{addMembers: {{c: [2]}}, repeat: {{a: [0, é]}}, keys: {{k: {{x: 1}}}}}}, image: j, \
         env: {{A: null, B: \"{text}\", C: 1}}, labels: {{tier: null}}, annotations: {{a.b/c: \"{text}\"}}, \
         resources: {{requests: {{cpu: 1}}, limits: {{memory: 2Gi}}}}, \
         probes: {{liveness: {{tcpSocket: {{port: 2}}}}, startup: {{exec: {{command: [a]}}}}}}, \
         volumes: [{{name: old, absent: true}}, {{name: new, hostPath: /new, readOnly: true}}]"
    );
    let pod = json!({"kind": "Pod", "metadata": {"name": "p", "labels": {"kept": "too"}, "annotations": {"a.b/c": value}}, "spec": {
        "volumes": [{"name": "new", "hostPath": {"path": "/new"}}],
        "containers": [{
            "env": [{"name": "B", "value": value}, {"name": "C", "value": "1"}],
            "image": "j",
            "livenessProbe": {"tcpSocket": {"port": 2}, "periodSeconds": 3},
            "startupProbe": {"exec": {"command": ["a"]}},
            "resources": {"requests": {"cpu": "1"}, "limits": {"memory": "2Gi"}},
            "volumeMounts": [{"mountPath": "/new", "name": "new", "readOnly": true}],
            "command": ["kube-apiserver", "--a=0", "--a=é", "--b", "x", "--c=1,2", "--k=x=1"],
        }],
    }});
    (change, pod)
}

const VALUES: &str = "[ -~]{0,8}|[:# ,'\"é😀\u{a0}\u{2028}]{1,4}|yes|null|0644|1e3|~";
const COMMAND: &str = "/spec/containers/0/command";

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 256,
        rng_seed: RngSeed::Fixed(120),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn adding_then_removing_a_flag_restores_the_bytes(style in styles(), value in VALUES) {
        let (text, mut intended) = (style.write(&pod()), pod());
        intended.pointer_mut(COMMAND).unwrap().as_array_mut().unwrap().push(format!("--new={value}").into());
        let add = edits(&[&format!("new={value}")]);
        let added = edit(&text, &add).unwrap();
        prop_assert_eq!(read(&added), intended);
        prop_assert_eq!(&edit(&added, &add).unwrap(), &added);
        prop_assert_eq!(edit(&added, &edits(&["new"])).unwrap(), text);
    }

    #[test]
    fn adding_then_removing_any_other_part_restores_the_bytes(style in styles()) {
        let text = style.write(&pod());
        let add = "env: {N: 1}, labels: {a: b}, annotations: {a: b}, resources: {limits: {cpu: 1}}, \
                   probes: {startup: {tcpSocket: {port: 1}}}, volumes: [{name: v, hostPath: /v}]";
        let remove = "env: {N: ~}, labels: {a: ~}, annotations: {a: ~}, resources: {limits: {cpu: ~}}, \
                      probes: {startup: ~}, volumes: [{name: v, absent: true}]";
        let added = edit(&text, &written(add)).unwrap();
        prop_assert_ne!(&added, &text);
        prop_assert_eq!(edit(&added, &written(remove)).unwrap(), text);
    }

    #[test]
    fn setting_and_removing_give_the_intended_arguments(style in styles(), value in VALUES) {
        prop_assume!(!value.starts_with('-'));
        let wanted = edits(&["a", &format!("b={value}"), "c"]);
        let edited = edit(&style.write(&pod()), &wanted).unwrap();
        prop_assert_eq!(read(&edited).pointer(COMMAND).cloned(), Some(json!(["kube-apiserver", "--b", &value])));
        prop_assert_eq!(edit(&edited, &wanted).unwrap(), edited);
    }

    #[test]
    fn every_kind_of_edit_gives_the_intended_pod_and_is_idempotent(style in styles(), value in VALUES) {
        let (change, intended) = everything(&value);
        let edited = edit(&style.write(&pod()), &written(&change)).unwrap();
        prop_assert_eq!(read(&edited), intended);
        prop_assert!(!style.crlf || !edited.replace("\r\n", "").contains('\n'));
        prop_assert_eq!(edit(&edited, &written(&change)).unwrap(), edited);
    }
}
