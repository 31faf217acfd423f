//! What holds for every style of manifest, as judged by a parser that the editor does not use.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::edit;
use super::tests::edits;

const WORDS: [&str; 5] = ["kube-apiserver", "--a=é", "--b", "x", "--c=1"];

#[derive(Clone, Debug)]
struct Style {
    layout: usize,
    quote: &'static str,
    indent: usize,
    comments: bool,
    crlf: bool,
    bom: bool,
    ending: &'static str,
}

fn styles() -> impl Strategy<Value = Style> {
    let quotes = prop::sample::select(vec!["", "'", "\""]);
    let endings = prop::sample::select(vec!["", "\n", "\n    # - --old\n    image: i\n"]);
    (0..7usize, quotes, 0..4usize, any::<[bool; 3]>(), endings).prop_map(
        |(layout, quote, indent, [comments, crlf, bom], ending)| Style {
            layout,
            quote,
            indent,
            comments,
            crlf,
            bom,
            ending,
        },
    )
}

fn manifest(style: &Style) -> String {
    let items = WORDS.map(|word| format!("{0}{word}{0}", style.quote));
    let note = if style.comments { " # naïve, [x]" } else { "" };
    let line = format!("\n    {}", " ".repeat(style.indent));
    let yaml = |list: String| {
        format!("# ü\nkind: Pod\nspec:\n  containers:\n  - name: c\n    command:{list}")
            + style.ending
    };
    let rows = items.join(&format!(",{note}{line} "));
    let json = serde_json::json!({"kind": "Pod", "spec": {"containers": [{"command": WORDS}]}});
    let text = match style.layout {
        0 => yaml(items.map(|item| format!("{line}- {item}{note}")).concat()),
        1 => yaml(format!(" [{}]{note}", items.join(", "))),
        2 => yaml(format!(" [{line} {rows}{note}{line} ]")),
        3 => yaml(format!(" [{line} {rows},{note}{line} ]")),
        4 => yaml(format!(" [{rows}]")),
        5 => json.to_string(),
        _ => format!("{json:#}").replace("  ", if style.comments { "\t" } else { "  " }),
    };
    let text = if style.crlf { text.replace('\n', "\r\n") } else { text };
    if style.bom { format!("\u{feff}{text}") } else { text }
}

fn command(text: &str) -> Vec<String> {
    let pod: serde_yaml::Value = serde_yaml::from_str(text.trim_start_matches('\u{feff}')).unwrap();
    let words = pod["spec"]["containers"][0]["command"].as_sequence().unwrap();
    words.iter().map(|word| word.as_str().unwrap().into()).collect()
}

const VALUES: &str = "[ -~]{0,8}|[:# ,'\"é😀\u{a0}\u{2028}]{1,4}|yes|null|0644|1e3|~";

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(120),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn adding_then_removing_a_flag_restores_the_bytes(style in styles(), value in VALUES) {
        let text = manifest(&style);
        let add = edits(&[&format!("new={value}")]);
        let added = edit(&text, &add).unwrap();
        prop_assert_eq!(command(&added), [command(&text), vec![format!("--new={value}")]].concat());
        prop_assert_eq!(&edit(&added, &add).unwrap(), &added);
        prop_assert_eq!(edit(&added, &edits(&["new"])).unwrap(), text);
    }

    #[test]
    fn setting_and_removing_give_the_intended_arguments(style in styles(), value in VALUES) {
        prop_assume!(!value.starts_with('-'));
        let wanted = edits(&["a", &format!("b={value}"), "c"]);
        let edited = edit(&manifest(&style), &wanted).unwrap();
        prop_assert_eq!(command(&edited), ["kube-apiserver", "--b", &value]);
        prop_assert_eq!(edit(&edited, &wanted).unwrap(), edited);
    }
}
