//! Validates the commands, paths and URLs in configuration files. No shell interprets them.

use std::path::Path;

use crate::yaml::{flow_list, if_safe_to_show};

/// Commands run as root must not depend on `PATH`.
pub fn require_absolute(key: &str, command: Option<&Vec<String>>) -> Result<(), String> {
    match command.map(|argv| argv.first().is_some_and(|path| path.starts_with('/'))) {
        Some(false) => Err(format!("{key} must begin with an absolute path")),
        _ => Ok(()),
    }
}

/// Requires a program's path, then one item for each argument. A directory name may contain a
/// space.
pub fn require_command(key: &str, command: Option<&Vec<String>>) -> Result<(), String> {
    require_absolute(key, command)?;
    let Some((program, rest)) = command.and_then(|argv| argv.split_first()) else { return Ok(()) };
    let in_name = program.rsplit('/').next().is_some_and(|name| name.contains(char::is_whitespace));
    let is_argument = |word: &str| word.starts_with(['-', '/']) || word.contains("://");
    if !in_name && !program.split_whitespace().skip(1).any(is_argument) {
        return Ok(());
    }
    let words = program.split_whitespace().chain(rest.iter().map(String::as_str));
    let form =
        if_safe_to_show(flow_list(words)).unwrap_or_else(|| flow_list(["/PROGRAM", "ARGUMENT"]));
    Err(format!("{key} is not run by a shell, so each word is an item of its own; write {form}"))
}

/// The agent and the CLI have different working directories, and neither expands `~` or variables.
pub fn require_full_paths(
    key: &str,
    paths: impl IntoIterator<Item = impl AsRef<Path>>,
) -> Result<(), String> {
    let Some(path) = paths.into_iter().find(|path| !path.as_ref().is_absolute()) else {
        return Ok(());
    };
    let path = path.as_ref().to_string_lossy();
    let example = path.strip_prefix("~/").map(|rest| format!(", such as /root/{rest}"));
    Err(format!(
        "{key}: `{}` is not a full path; start it with `/`{}",
        path.escape_debug(),
        example.unwrap_or_default()
    ))
}

pub fn require_urls(key: &str, urls: &[String]) -> Result<(), String> {
    let each = urls.iter().flat_map(|url| url.split([',', ';', ' ']));
    if each.clone().count() > urls.len() {
        let form = flow_list(each.filter(|url| !url.is_empty()));
        return Err(format!("{key} takes one URL for each item; write {form}"));
    }
    match urls.iter().find(|url| !url.contains("://")) {
        Some(url) => Err(format!("{key}: `{url}` needs https:// or http://")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_command_line_in_one_item_is_refused_but_a_directory_with_a_space_is_not() {
        let check = |program: &str| require_command("command", Some(&vec![program.into()]));
        assert_eq!(check("/opt/my tools/run"), Ok(()));
        assert!(check("/bin/rm /tmp/x").is_err() && check("/bin/systemctl reboot").is_err());
        assert!(check("/usr/bin/curl https://example.com/ops").is_err());
        let message = check("/usr/bin/crictl rmi --prune").unwrap_err();
        assert!(message.ends_with(r#"write ["/usr/bin/crictl", "rmi", "--prune"]"#), "{message}");
    }
}
