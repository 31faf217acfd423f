//! A component's command line within the script that `sh -c` runs.

use std::ops::Range;

use crate::change::Component;
use crate::manifest::arguments::Step;
use crate::manifest::launch;
use crate::manifest::shell::{self, EXPANSION, UnsupportedScript, Word};
use crate::manifest::text::Splice;

/// How a script gives the component its arguments.
pub enum ScriptArguments {
    /// As `"$@"`, and in no other way.
    Forwarded,
    Inline(Invocation),
}

pub struct Invocation {
    script: String,
    /// The last word of the program's name, then the arguments.
    words: Vec<Word>,
}

pub fn find(script: &str, component: Component) -> Result<ScriptArguments, UnsupportedScript> {
    let commands = shell::commands(script)?;
    let mut launches = commands.iter().filter_map(|words| {
        let prefix = |word: &&Word| shell::is_keyword(&word.value) || word.value.contains('=');
        let words = &words[words.iter().take_while(prefix).count()..];
        let argv: Vec<_> = words.iter().map(|word| word.value.clone()).collect();
        let (_, first) = launch::by_binary(&argv).filter(|(found, _)| *found == component)?;
        let only_prints = argv[first..].iter().any(|word| word == "--version" || word == "--help");
        (!only_prints).then(|| &words[first - 1..])
    });
    let words =
        launches.next().ok_or_else(|| UnsupportedScript::new(0, "does not run it directly"))?;
    if let Some(second) = launches.next() {
        return Err(UnsupportedScript::new(second[0].span.start, "runs it in more than one place"));
    }
    let source = |word: &Word| &script[word.span.clone()];
    let moves_arguments = |words: &Vec<Word>| {
        let has = |text: &str| words.iter().any(|word| word.value == text);
        let options = |word: &Word| word.value.starts_with(['-', '+']) || word.value == "pipefail";
        has("shift") || has("set") && (has("--") || !words[1..].iter().all(options))
    };
    if let [_, only] = words
        && matches!(source(only), "\"$@\"" | "\"${@}\"")
        && !commands.iter().any(moves_arguments)
    {
        return Ok(ScriptArguments::Forwarded);
    }
    // An expansion is allowed only as a flag's value: after `--name=`, or as one quoted word after
    // `--name`. Anywhere else it could produce more flags.
    let may_add_flags = |[previous, word]: &&[Word; 2]| {
        let quoted = source(word).starts_with('"')
            && source(word).ends_with('"')
            && !source(word).contains('@');
        let second = quoted && previous.value.starts_with("--") && !previous.value.contains('=');
        let head = word.value.split_once(EXPANSION).map(|(head, _)| head);
        head.is_some_and(|head| !(second || head.starts_with('-') && head.contains('=')))
    };
    if let Some([_, word]) = words.array_windows().find(may_add_flags) {
        let reason = format!("passes it {}, which could expand to any flags", source(word));
        return Err(UnsupportedScript::new(word.span.start, reason));
    }
    Ok(ScriptArguments::Inline(Invocation { script: script.into(), words: words.to_vec() }))
}

impl Invocation {
    pub fn arguments(&self) -> Vec<String> {
        self.words[1..].iter().map(|word| word.value.clone()).collect()
    }

    /// The byte offset of an argument in the script.
    pub fn position(&self, index: usize) -> usize {
        self.words.get(index + 1).unwrap_or(&self.words[0]).span.start
    }

    /// The part of the script to replace, and its new text.
    pub fn splice(&self, step: &Step) -> Result<Splice, UnsupportedScript> {
        let filled_in = |index| {
            UnsupportedScript::new(self.position(index), "expands part of this value at run time")
        };
        match step {
            Step::Replace(index, new) if new.contains(EXPANSION) => Err(filled_in(*index)),
            Step::Insert(index, new) if new.concat().contains(EXPANSION) => Err(filled_in(*index)),
            Step::Replace(index, new) => {
                Ok((self.words[index + 1].span.clone(), shell::quote(new)))
            }
            Step::Insert(index, new) => {
                let (at, gap) = (self.words[*index].span.end, self.gap_before(*index));
                let gap = gap.map_or(" ", |gap| &self.script[gap]);
                Ok((
                    at..at,
                    new.iter().map(|word| format!("{gap}{}", shell::quote(word))).collect(),
                ))
            }
            Step::Remove(index) => {
                let span = &self.words[index + 1].span;
                let start = self.gap_before(index + 1).map_or(span.start, |gap| gap.start);
                Ok((start..span.end, String::new()))
            }
        }
    }

    /// The whitespace and line continuations before a word, or `None` if there is a redirection.
    fn gap_before(&self, word: usize) -> Option<Range<usize>> {
        let gap = self.words[word.checked_sub(1)?].span.end..self.words[word].span.start;
        self.script[gap.clone()].chars().all(|c| " \t\\\n".contains(c)).then_some(gap)
    }
}
