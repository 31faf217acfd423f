//! Editing a component's arguments where they are: in `command`, in `args`, or in a script.

use super::Container;
use super::arguments::{self, Step};
use super::draft::{Draft, Path, Refusal};
use super::launch::script::Invocation;
use super::launch::{self, Launch};
use super::shell::UnsupportedScript;
use crate::change::Edit;

/// `at` is the path of `container` in the draft.
pub fn edit(
    draft: &mut Draft,
    at: Path,
    container: &Container,
    edit: &Edit,
) -> Result<(), Refusal> {
    if edit.arguments().next().is_none() {
        return Ok(());
    }
    let start = match launch::launch(container) {
        Launch::List(start) => start,
        Launch::Script(word, invocation) => {
            let script = ArgumentPosition::find(draft, at, word);
            return in_script(draft, &script.path(at), &invocation, edit);
        }
        Launch::Unsupported(word, doubt) => {
            return Err(script_refusal(
                draft,
                &ArgumentPosition::find(draft, at, word).path(at),
                doubt,
            ));
        }
        Launch::Unknown => {
            let reason = "a shell script or a program outside the manifest sets its \
                          flags; edit that by hand";
            return Err(draft.refusal(&ArgumentPosition::find(draft, at, 0).path(at), reason));
        }
    };
    let steps = arguments::plan(&container.argv()[start..], edit).map_err(|refusal| {
        draft.refusal(
            &ArgumentPosition::find(draft, at, start + refusal.index).path(at),
            refusal.reason,
        )
    })?;
    steps.iter().try_for_each(|step| match step {
        Step::Replace(index, new) => draft.assign(
            &ArgumentPosition::find(draft, at, start + index).path(at),
            &new.as_str().into(),
        ),
        Step::Remove(index) => {
            draft.remove(&ArgumentPosition::find(draft, at, start + index).path(at))
        }
        Step::Insert(index, words) => (start + index..).zip(words).try_for_each(|(index, new)| {
            let (list, index) = ArgumentPosition::insertion_point(draft, at, index);
            draft.insert(&[at, &[list]].concat(), index, &new.as_str().into())
        }),
    })
}

fn in_script(
    draft: &mut Draft,
    path: Path,
    invocation: &Invocation,
    edit: &Edit,
) -> Result<(), Refusal> {
    let steps = arguments::plan(&invocation.arguments(), edit).map_err(|refusal| Refusal {
        line: draft.line_within(path, invocation.position(refusal.index)),
        reason: refusal.reason,
    })?;
    let parts: Result<Vec<_>, _> = steps.iter().rev().map(|step| invocation.splice(step)).collect();
    let parts = parts.map_err(|doubt| script_refusal(draft, path, doubt))?;
    if parts.is_empty() { Ok(()) } else { draft.splice(path, &parts) }
}

fn script_refusal(
    draft: &Draft,
    script: Path,
    UnsupportedScript { at, reason }: UnsupportedScript,
) -> Refusal {
    Refusal {
        line: draft.line_within(script, at),
        reason: format!("the shell script that starts it {reason}; edit it by hand"),
    }
}

/// The position of an argument in `command` or `args`.
pub struct ArgumentPosition {
    list: &'static str,
    index: String,
}

impl ArgumentPosition {
    pub fn find(draft: &Draft, container: Path, word: usize) -> ArgumentPosition {
        match word.checked_sub(command_length(draft, container)) {
            None => ArgumentPosition { list: "command", index: word.to_string() },
            Some(index) => ArgumentPosition { list: "args", index: index.to_string() },
        }
    }

    /// A new argument joins the list of the one before it.
    fn insertion_point(draft: &Draft, container: Path, word: usize) -> (&'static str, usize) {
        let length = command_length(draft, container);
        if word <= length && word > 0 { ("command", word) } else { ("args", word - length) }
    }

    pub fn path<'a>(&'a self, container: Path<'a>) -> Vec<&'a str> {
        [container, &[self.list, &self.index]].concat()
    }
}

fn command_length(draft: &Draft, container: Path) -> usize {
    let command = draft.get(&[container, &["command"]].concat());
    command.and_then(|command| command.as_array()).map_or(0, Vec::len)
}
