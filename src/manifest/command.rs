//! Editing a component's arguments where they are: in `command`, in `args`, or in a script.

use super::Container;
use super::arguments::{self, Step};
use super::draft::{Draft, Path, Refusal};
use super::launch::{self, Launch};
use super::shell::Doubt;
use crate::change::Edit;

/// `at` leads to `container` in the draft.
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
        Launch::Script(..) | Launch::Doubtful(..) => return in_script(draft, at, container, edit),
        Launch::Unknown => {
            let reason = "a shell script or a program that is not in the manifest gives it its \
                          flags; edit that by hand";
            return Err(draft.refusal(&Word::find(draft, at, 0).path(at), reason));
        }
    };
    let steps = arguments::plan(&container.argv()[start..], edit).map_err(|refusal| {
        draft.refusal(&Word::find(draft, at, start + refusal.index).path(at), refusal.reason)
    })?;
    steps.iter().try_for_each(|step| match step {
        Step::Replace(index, new) => {
            draft.assign(&Word::find(draft, at, start + index).path(at), &new.as_str().into())
        }
        Step::Remove(index) => draft.remove(&Word::find(draft, at, start + index).path(at)),
        Step::Insert(index, new) => {
            let (list, index) = Word::place_for(draft, at, start + index);
            draft.insert(&[at, &[list]].concat(), index, &new.as_str().into())
        }
    })
}

fn in_script(
    draft: &mut Draft,
    at: Path,
    container: &Container,
    edit: &Edit,
) -> Result<(), Refusal> {
    let refuse = |draft: &Draft, word: usize, Doubt { at: byte, reason }| Refusal {
        line: draft.line_within(&Word::find(draft, at, word).path(at), byte),
        reason: format!("the shell script that starts it {reason}; edit it by hand"),
    };
    let (mut container, mut steps) = (container.clone(), None);
    // Each step moves the words behind it, so the script is read afresh.
    loop {
        let (word, invocation) = match launch::launch(&container) {
            Launch::Script(word, invocation) => (word, invocation),
            Launch::Doubtful(word, doubt) => return Err(refuse(draft, word, doubt)),
            _ => return Err(refuse(draft, 0, Doubt::new(0, "would no longer be clear"))),
        };
        let place = Word::find(draft, at, word);
        let path = place.path(at);
        if steps.is_none() {
            let planned =
                arguments::plan(&invocation.arguments(), edit).map_err(|refusal| Refusal {
                    line: draft.line_within(&path, invocation.position(refusal.index)),
                    reason: refusal.reason,
                });
            steps = Some(planned?.into_iter());
        }
        let Some(step) = steps.as_mut().and_then(Iterator::next) else { return Ok(()) };
        let (part, new) = invocation.splice(&step).map_err(|doubt| refuse(draft, word, doubt))?;
        draft.splice(&path, part.clone(), &new)?;
        let mut words = container.command.iter_mut().chain(&mut container.args);
        words.nth(word).into_iter().for_each(|script| script.replace_range(part.clone(), &new));
    }
}

/// A place in `command` followed by `args`.
pub struct Word {
    list: &'static str,
    index: String,
}

impl Word {
    pub fn find(draft: &Draft, container: Path, word: usize) -> Word {
        match word.checked_sub(command_length(draft, container)) {
            None => Word { list: "command", index: word.to_string() },
            Some(index) => Word { list: "args", index: index.to_string() },
        }
    }

    /// A new argument joins the list of the one before it.
    fn place_for(draft: &Draft, container: Path, word: usize) -> (&'static str, usize) {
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
