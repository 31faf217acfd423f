//! Which component a container runs, and where that component's own arguments begin.

pub mod script;

use script::{Invocation, ScriptArguments};

use super::Container;
use super::shell::{self, UnsupportedScript};
use crate::change::Component;
use crate::change::flags::is_value;

/// Programs that run the rest of their command line unchanged.
const WRAPPERS: [&str; 12] = [
    "nohup",
    "timeout",
    "go-runner",
    "kube-log-runner",
    "env",
    "nice",
    "ionice",
    "chrt",
    "taskset",
    "setpriv",
    "tini",
    "dumb-init",
];
const SHELLS: [&str; 5] = ["sh", "bash", "ash", "dash", "zsh"];

/// Sets `component` on each container that runs one.
pub fn identify(containers: &mut [Container]) {
    for container in containers.iter_mut() {
        let argv = container.argv();
        container.component =
            by_binary(&argv).map(|(component, _)| component).or_else(|| by_script(&argv));
    }
    // Sidecars often use the component's image and part of its name, so stronger evidence in any
    // container of the pod wins.
    for guess in [|container: &Container| Component::named(&container.name), by_image] {
        let taken: Vec<_> = Component::ALL.into_iter().filter(|c| runs(containers, *c)).collect();
        for container in containers.iter_mut().filter(|container| container.component.is_none()) {
            container.component = guess(container).filter(|guessed| !taken.contains(guessed));
        }
    }
}

fn runs(containers: &[Container], component: Component) -> bool {
    containers.iter().any(|container| container.component == Some(component))
}

/// Where a component's own arguments are. Indices count through `command` and then `args`.
pub enum Launch {
    /// The arguments start at this index.
    List(usize),
    Script(usize, Invocation),
    /// The word at this index is a script that cannot be interpreted.
    Unsupported(usize, UnsupportedScript),
    Unknown,
}

pub fn launch(container: &Container) -> Launch {
    let (Some(component), argv) = (container.component, container.argv()) else {
        return Launch::Unknown;
    };
    if let Some((_, start)) = by_binary(&argv) {
        return Launch::List(start);
    }
    let Some(shell) = argv.iter().position(|word| is_shell(word)) else {
        return unwrapped(container, component, &argv).map_or(Launch::Unknown, Launch::List);
    };
    let Some(word) = script_word(&argv, shell) else { return Launch::Unknown };
    match script::find(&argv[word], component) {
        Ok(ScriptArguments::Inline(invocation)) => Launch::Script(word, invocation),
        // The word after a script is its `$0`.
        Ok(ScriptArguments::Forwarded) if word + 2 <= argv.len() => Launch::List(word + 2),
        Ok(ScriptArguments::Forwarded) => Launch::Unknown,
        Err(doubt) => Launch::Unsupported(word, doubt),
    }
}

/// The index of the first word after the shell's options, if `-c` is among them.
fn script_word(argv: &[String], shell: usize) -> Option<usize> {
    let has = |word: &str, letter| {
        word.starts_with(['-', '+']) && !word.starts_with("--") && word.contains(letter)
    };
    let is_option = |at: &usize| argv[*at].starts_with(['-', '+']) || has(&argv[at - 1], 'o');
    let word = (shell + 1..argv.len()).find(|at| !is_option(at))?;
    let inline = argv[shell..word].iter().any(|option| has(option, 'c'));
    (inline && !argv[shell].ends_with(".sh")).then_some(word)
}

/// The index of the first argument, for a container that uses neither a known wrapper nor a shell.
fn unwrapped(container: &Container, component: Component, argv: &[String]) -> Option<usize> {
    // An unknown wrapper is accepted if the container is named after the component that it runs.
    if let Some((_, start)) = find_binary(argv).filter(|(found, _)| *found == component) {
        return Some(start);
    }
    if !container.command.is_empty() {
        return None;
    }
    // The image's entrypoint is the binary, or is hyperkube and takes the server's name first.
    match argv.first() {
        Some(word) if component.name().strip_prefix("kube-") == Some(word) => Some(1),
        Some(word) if word == "-c" || is_value(word) => None,
        _ => Some(0),
    }
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn is_shell(word: &str) -> bool {
    !word.starts_with('-') && (SHELLS.contains(&base_name(word)) || word.ends_with(".sh"))
}

pub fn by_binary(argv: &[String]) -> Option<(Component, usize)> {
    let wrapped = WRAPPERS.contains(&base_name(argv.first()?));
    (wrapped || Component::launched_by(argv).is_some()).then(|| find_binary(argv)).flatten()
}

fn find_binary(argv: &[String]) -> Option<(Component, usize)> {
    (0..argv.len())
        .take_while(|at| !is_shell(&argv[*at]))
        // go-runner's log file may be named after the component.
        .filter(|at| *at == 0 || !argv[at - 1].ends_with("-log-file"))
        .find_map(|at| Component::launched_by(&argv[at..]))
        .map(|(component, arguments)| (component, argv.len() - arguments.len()))
}

fn by_script(argv: &[String]) -> Option<Component> {
    let program = argv.iter().position(|word| is_shell(word))?;
    let script = argv[program + 1..].join("\n").replace("\\\n", " ");
    script.split(['\n', ';', '&', '|', '(']).find_map(|statement| {
        let words = statement.split_whitespace();
        let command = words.skip_while(|word| shell::is_keyword(word) || word.contains('='));
        by_binary(&command.map(String::from).collect::<Vec<_>>()).map(|(component, _)| component)
    })
}

fn by_image(container: &Container) -> Option<Component> {
    // With a command of its own, this is some other tool from the same image, such as etcdctl.
    if !container.command.is_empty() {
        return None;
    }
    let repository = base_name(&container.image).split([':', '@']).next()?;
    let architectures = ["-amd64", "-arm64", "-arm", "-ppc64le", "-s390x"];
    let name = architectures.iter().find_map(|suffix| repository.strip_suffix(suffix));
    let argv = [&[name.unwrap_or(repository).to_string()], &container.args[..]].concat();
    Component::launched_by(&argv).map(|(component, _)| component)
}
