//! Carries edits out on a manifest's text, and proves that nothing else changed.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::arguments::{self, Step};
use super::list::List;
use super::{Container, Error, Pod, has_template_markup, launch};
use crate::change::flags::FEATURE_GATES;
use crate::change::{Component, Edit, Flags, Setting};
use crate::yaml::tree::{self, Kind, Node};
use crate::yaml::{self, split_bom};

/// Each step parses the text again, so this bounds the time that a degenerate file can take.
const MAX_STEPS: usize = 500;

/// Makes all of `edits` or none. Where they all hold already, the text comes back unchanged.
pub fn edit(text: &str, edits: &[Edit]) -> Result<String, Error> {
    let (bom, body) = split_bom(text);
    let mut body = body.to_string();
    let mut pod = Pod::parse(text)?;
    for edit in edits {
        (body, pod) = edit_component(body, pod, edit)?;
    }
    Ok(format!("{bom}{body}"))
}

fn edit_component(text: String, pod: Pod, edit: &Edit) -> Result<(String, Pod), Error> {
    let target = Target::find(&pod, edit.component)?;
    let root = tree::parse(&text)?;
    let container = &pod.containers[target.index];
    let refuse = |word: usize, reason: &str| target.refusal(target.line(&root, word), reason);

    if let Some(word) = unrendered_word(container, edit) {
        return Err(Error::Template { line: target.line(&root, word) });
    }
    let (Some(start), Some(before)) = (launch::first_argument(container), container.arguments())
    else {
        let reason = "a shell script or an unknown program starts it, so its flags are not in a \
                      list; edit that command by hand";
        return Err(refuse(0, reason));
    };
    let steps = arguments::plan(&before, edit)
        .map_err(|refusal| refuse(start + refusal.index, &refusal.reason))?;
    if steps.is_empty() {
        return Ok((text, pod));
    }
    if steps.len() > MAX_STEPS {
        return Err(refuse(0, &format!("more than {MAX_STEPS} of its arguments would change")));
    }

    let mut intended: Value = yaml::read(&text)?;
    let mut edited = text.clone();
    for step in &steps {
        edited = target.take_step(&edited, &mut intended, start, step)?;
    }
    let is_json = |text: &str| serde_json::from_str::<IgnoredAny>(text).is_ok();
    let as_intended = yaml::read::<Value>(&edited).is_ok_and(|actual| actual == intended)
        && (is_json(&edited) || !is_json(&text));
    let proven = Pod::parse(&edited).ok().filter(|pod| {
        let after = pod.container(edit.component).and_then(Container::arguments);
        as_intended && after.is_some_and(|after| only_edit_took_effect(edit, &before, &after))
    });
    match proven {
        Some(pod) => Ok((edited, pod)),
        None => Err(refuse(0, "the edited text would not read back as intended; edit it by hand")),
    }
}

/// Markup that the edit itself wrote does not count, or a second run would be refused.
fn unrendered_word(container: &Container, edit: &Edit) -> Option<usize> {
    let values = || edit.settings().filter_map(|(_, value)| value);
    let ours = |word: &str| values().any(|v| has_template_markup(v) && word.ends_with(v));
    container.argv().iter().position(|word| has_template_markup(word) && !ours(word))
}

/// Removing an argument can hand a stray word to the bare flag before it.
fn only_edit_took_effect(edit: &Edit, before: &[String], after: &[String]) -> bool {
    let (before, after) = (Flags::parse(before), Flags::parse(after));
    let touched = |name: &str| {
        edit.settings().any(|(setting, _)| match setting {
            Setting::Flag(flag) => flag == name,
            Setting::Gate(_) => name == FEATURE_GATES,
        })
    };
    let untouched = |flags: &Flags| -> Vec<_> {
        let rest = flags.all().iter().filter(|flag| !touched(&flag.name));
        rest.map(|flag| (flag.name.clone(), flag.value.clone())).collect()
    };
    edit.holds(&after) && untouched(&before) == untouched(&after)
}

/// The container being edited.
struct Target {
    component: Component,
    index: usize,
}

impl Target {
    fn find(pod: &Pod, component: Component) -> Result<Target, Error> {
        let containers = pod.containers.iter().enumerate();
        let found: Vec<_> = containers.filter(|(_, c)| c.component == Some(component)).collect();
        match found[..] {
            [(index, _)] => Ok(Target { component, index }),
            [] => {
                let describe = |container: &Container| match container.component {
                    Some(component) => component.to_string(),
                    None => format!("container {:?}", container.name),
                };
                let present: Vec<_> = pod.containers.iter().map(describe).collect();
                Err(Error::Absent { component, present: present.join(", ") })
            }
            _ => {
                let names: Vec<_> = found.iter().map(|(_, c)| format!("{:?}", c.name)).collect();
                Err(Error::Ambiguous { component, containers: names.join(", ") })
            }
        }
    }

    fn refusal(&self, line: usize, reason: &str) -> Error {
        Error::Unsafe { line, component: self.component, reason: reason.into() }
    }

    /// The nodes from the root to the container, as far as they are written out.
    fn path<'a>(&self, root: &'a Node) -> [Option<&'a Node>; 4] {
        let spec = root.get("spec");
        let containers = spec.and_then(|spec| spec.get("containers"));
        [Some(root), spec, containers, containers.and_then(|list| list.children.get(self.index))]
    }

    /// The line of a word of the command line, or of the nearest thing to it.
    fn line(&self, root: &Node, word: usize) -> usize {
        let nearest = self.path(root).into_iter().flatten().last().unwrap_or(root);
        let lists = ["command", "args"].into_iter().filter_map(|key| nearest.get(key));
        lists.flat_map(|list| &list.children).nth(word).unwrap_or(nearest).line
    }

    fn refuse_shared<'a>(&self, nodes: impl IntoIterator<Item = &'a Node>) -> Result<(), Error> {
        for node in nodes {
            let (line, what) = match node.entry("<<") {
                Some((key, _)) => (key.line, "a merge key"),
                None if node.kind == Kind::Alias => (node.line, "an alias"),
                None if node.anchored => (node.line, "an anchor"),
                None if node.tagged => (node.line, "a tag"),
                None => continue,
            };
            let reason = format!(
                "{what} is on the way to its flags, so an edit could mean more than it says; \
                 write that part out plainly"
            );
            return Err(self.refusal(line, &reason));
        }
        Ok(())
    }

    /// Takes one step in the text, and the same step in the `intended` document.
    fn take_step(
        &self,
        text: &str,
        intended: &mut Value,
        start: usize,
        step: &Step,
    ) -> Result<String, Error> {
        let root = tree::parse(text)
            .map_err(|_| self.refusal(1, "the edited text would not parse; edit it by hand"))?;
        let path = self.path(&root);
        self.refuse_shared(path.into_iter().flatten())?;
        let container = path[3].unwrap_or(&root);
        let lists = ["command", "args"].map(|key| container.get(key));
        self.refuse_shared(lists.into_iter().flatten().filter(|list| list.kind == Kind::Alias))?;

        let (Step::Replace(index, _) | Step::Insert(index, _) | Step::Remove(index)) = step;
        let word = start + index;
        let in_command = lists[0].map_or(0, |list| list.children.len());
        // A new argument joins the list of the one before it.
        let extends_command = matches!(step, Step::Insert(..)) && word == in_command && word > 0;
        let (name, at) = if word < in_command || extends_command {
            ("command", word)
        } else {
            ("args", word - in_command)
        };
        let no_list = || self.refusal(container.line, "it has no `command` or `args` list");
        let (key, node) = container.entry(name).ok_or_else(no_list)?;
        self.refuse_shared([node].into_iter().chain(&node.children))?;
        let list = List::new(text, key, node).ok_or_else(no_list)?;
        let values = intended
            .pointer_mut(&format!("/spec/containers/{}/{name}", self.index))
            .and_then(Value::as_array_mut)
            .filter(|values| values.len() == node.children.len());

        let spliced = values.and_then(|values| match step {
            Step::Replace(_, new) => list.replace(at, new).inspect(|_| values[at] = (**new).into()),
            Step::Insert(_, new) => {
                list.insert(at, new).inspect(|_| values.insert(at, (**new).into()))
            }
            Step::Remove(_) => list.remove(at).inspect(|_| _ = values.remove(at)),
        });
        spliced.ok_or_else(|| {
            self.refusal(self.line(&root, word), "the list's layout is unusual; edit it by hand")
        })
    }
}
