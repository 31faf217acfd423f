//! A service's command line and environment as systemd would build them, with the place of each
//! part in its files.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::syntax::{self, Text};
use crate::change::Component;
use crate::manifest::{self, Pod};
use crate::plan::service::{ServiceRestart, Writes};
use crate::plan::{Disk, read_text};
use crate::ports::units::UnitFiles;

/// What is known of a service before its files are read.
#[derive(Debug, Clone)]
pub struct UnitSource {
    pub component: Component,
    pub name: String,
    pub files: UnitFiles,
    pub hostname: String,
    /// The running process's program and arguments, for a unit that starts it through a script.
    pub running: Option<(PathBuf, Vec<String>)>,
}

/// A service's files, with the edits so far.
pub struct Unit<'a> {
    pub source: &'a UnitSource,
    disk: &'a dyn Disk,
    pub writes: Writes,
}

#[derive(Debug, Clone)]
pub struct Place {
    pub path: PathBuf,
    pub span: Range<usize>,
    /// What to delete to take it out, with the space or the line that it has.
    pub removal: Range<usize>,
    pub is_in_unit_file: bool,
}

#[derive(Debug, Clone)]
pub struct Argument {
    pub value: String,
    /// `None` if it comes out of a script or a substitution.
    pub place: Option<Place>,
}

#[derive(Debug, Clone)]
pub struct Variable {
    pub name: String,
    pub value: Text,
    /// In a unit file, the whole of `NAME=VALUE`. In an environment file, the value.
    pub place: Place,
}

pub struct Parsed {
    pub program: PathBuf,
    pub arguments: Vec<Argument>,
    /// Every assignment. The last one of a name wins.
    pub variables: Vec<Variable>,
    pub environment: BTreeMap<String, String>,
    pub environment_files: Vec<PathBuf>,
    /// The last word of `ExecStart`.
    pub command_end: Place,
    /// The variables whose words become arguments, in order. `None` if a script builds those.
    pub argument_variables: Option<Vec<String>>,
}

impl Place {
    /// A package upgrade would replace a unit file outside `/etc`.
    pub fn is_editable(&self) -> bool {
        !self.is_in_unit_file || self.path.starts_with("/etc")
    }
}

impl UnitSource {
    pub fn open<'a>(&'a self, disk: &'a dyn Disk) -> Unit<'a> {
        Unit { source: self, disk, writes: Writes::new() }
    }

    pub fn restart(&self, reloads_units: bool) -> Result<ServiceRestart, String> {
        if self.files.are_stale {
            return Err(format!(
                "the files of {} have changed since systemd read them; look them over, and run \
                 `systemctl daemon-reload`",
                self.name
            ));
        }
        Ok(ServiceRestart { unit: self.name.clone(), reloads_units, ..ServiceRestart::default() })
    }

    fn without_specifiers(&self, text: &str) -> String {
        let stem = self.name.trim_end_matches(".service");
        let (prefix, instance) = stem.split_once('@').unwrap_or((stem, ""));
        let known = [
            ("%n", &*self.name),
            ("%N", stem),
            ("%p", prefix),
            ("%i", instance),
            ("%H", &self.hostname),
        ];
        let fill =
            |part: &str| known.iter().fold(part.to_owned(), |it, (from, to)| it.replace(from, to));
        Vec::from_iter(text.split("%%").map(fill)).join("%")
    }
}

/// Each word, with its place.
fn placed_words(text: &Text, path: &Path, is_in_unit_file: bool) -> Vec<(Text, Place)> {
    let words = text.words();
    let place = |index: usize| {
        let span = words[index].span.clone();
        let removal = match (index.checked_sub(1), words.get(index + 1)) {
            (Some(before), _) => words[before].span.end..span.end,
            (None, next) => span.start..next.map_or(span.end, |next| next.span.start),
        };
        Place { path: path.into(), span, removal, is_in_unit_file }
    };
    (0..words.len()).map(|index| (words[index].clone(), place(index))).collect()
}

impl Unit<'_> {
    /// `None` if the file does not exist.
    pub fn text(&self, path: &Path) -> Result<Option<String>, String> {
        let read =
            || read_text(self.disk, path).map_err(|why| format!("{}: {why}", path.display()));
        self.writes.get(path).cloned().map_or_else(read, Ok)
    }

    pub fn unit_files(&self) -> Result<Vec<(PathBuf, String)>, String> {
        let read = |path: &PathBuf| Ok((path.clone(), self.text(path)?.unwrap_or_default()));
        self.source.files.paths.iter().map(read).collect()
    }

    /// The file and the line, for a message.
    pub fn locate(&self, place: &Place) -> String {
        let text = self.text(&place.path).ok().flatten().unwrap_or_default();
        let line = 1 + text.get(..place.span.start).unwrap_or_default().matches('\n').count();
        format!("{}, line {line}", place.path.display())
    }

    pub fn parse(&self) -> Result<Parsed, String> {
        let (mut command, mut variables, mut environment_files) = (vec![], vec![], vec![]);
        for (path, text) in self.unit_files()? {
            for setting in syntax::service_settings(&text) {
                let words = placed_words(&setting.value, &path, true);
                match (&*setting.name, words.len()) {
                    ("ExecStart", _) => command = words,
                    ("Environment", 0) => variables.clear(),
                    ("Environment", count) => {
                        variables.extend(words.into_iter().filter_map(|(word, place)| {
                            let (name, value) = word.split_name()?;
                            let removal =
                                if count == 1 { setting.lines.clone() } else { place.removal };
                            Some(Variable { name, value, place: Place { removal, ..place } })
                        }))
                    }
                    ("EnvironmentFile", 0) => environment_files.clear(),
                    ("EnvironmentFile", _) => {
                        let named = self.source.without_specifiers(setting.value.string().trim());
                        environment_files.push(PathBuf::from(named.trim_start_matches('-')));
                    }
                    _ => {}
                }
            }
        }
        for path in &environment_files {
            if path.to_string_lossy().contains(['*', '?', '[', '%']) {
                return Err(format!("its EnvironmentFile, {}, is a pattern", path.display()));
            }
            let found = syntax::variables(&self.text(path)?.unwrap_or_default());
            variables.extend(found.into_iter().map(|it| {
                let (path, span) = (path.clone(), it.value.span.clone());
                let place = Place { path, span, removal: it.lines, is_in_unit_file: false };
                Variable { name: it.name, value: it.value, place }
            }));
        }
        let environment =
            variables.iter().map(|it| (it.name.clone(), self.string(&it.value, &it.place)));
        let no_command = || format!("{} has no ExecStart", self.source.name);
        let mut parsed = Parsed {
            program: PathBuf::new(),
            arguments: Vec::new(),
            environment: environment.collect(),
            variables,
            environment_files,
            command_end: command.last().ok_or_else(no_command)?.1.clone(),
            argument_variables: None,
        };
        self.add_command(&mut parsed, command)?;
        Ok(parsed)
    }

    fn string(&self, text: &Text, place: &Place) -> String {
        match place.is_in_unit_file {
            true => self.source.without_specifiers(&text.string()),
            false => text.string(),
        }
    }

    fn add_command(&self, parsed: &mut Parsed, command: Vec<(Text, Place)>) -> Result<(), String> {
        let (mut words, mut names) = (Vec::new(), Vec::new());
        for (word, place) in command {
            let word = self.string(&word, &place);
            match word.strip_prefix('$').filter(|name| !name.starts_with(['{', '$'])) {
                Some(name) => {
                    if let Some(Variable { value, place, .. }) = parsed.variable(name) {
                        let own = placed_words(value, &place.path, place.is_in_unit_file);
                        words.extend(own.into_iter().map(|(word, place)| Argument {
                            value: self.string(&word, &place),
                            place: Some(place),
                        }));
                    }
                    names.push(name.to_owned());
                }
                None => words.push(Argument {
                    value: substituted(&word, &parsed.environment),
                    place: Some(place).filter(|_| !word.contains("${")),
                }),
            }
        }
        let mut argv = Vec::from_iter(words.iter().map(|word| word.value.clone()));
        argv.iter_mut().take(1).for_each(|it| *it = it.trim_start_matches(['-', '+', '!']).into());
        let component = self.source.component;
        if let Some((_, start)) = manifest::find_component(&argv).filter(|it| it.0 == component) {
            (parsed.program, parsed.arguments) =
                (argv[start - 1].clone().into(), words.split_off(start));
            parsed.argument_variables = Some(names);
            if let Some((running, _)) =
                self.source.running.as_ref().filter(|_| !parsed.program.is_absolute())
            {
                parsed.program = running.clone();
            }
            return Ok(());
        }
        let in_script = Pod::of_service(component, &argv, []).ok().and_then(|pod| {
            let mut words = argv.iter().flat_map(|word| word.split_whitespace());
            let program =
                words.find(|it| it.starts_with('/') && it.ends_with(&format!("/{component}")));
            Some((program?.into(), pod.container(component)?.arguments()?))
        });
        let unknown = || {
            format!(
                "{}: a script starts it, and it is not running",
                self.locate(&parsed.command_end)
            )
        };
        let (program, arguments) = in_script.or(self.source.running.clone()).ok_or_else(unknown)?;
        parsed.program = program;
        parsed.arguments =
            arguments.into_iter().map(|value| Argument { value, place: None }).collect();
        Ok(())
    }
}

impl Parsed {
    /// The assignment that wins.
    pub fn variable(&self, name: &str) -> Option<&Variable> {
        self.variables.iter().rfind(|variable| variable.name == name)
    }

    pub fn argument_values(&self) -> Vec<String> {
        self.arguments.iter().map(|argument| argument.value.clone()).collect()
    }
}

/// A word of a command with each `${NAME}` filled in.
fn substituted(word: &str, environment: &BTreeMap<String, String>) -> String {
    let fill = |part: &str| {
        let mut pieces = part.split("${");
        let first = pieces.next().unwrap_or_default().to_owned();
        pieces.fold(first, |filled, piece| match piece.split_once('}') {
            Some((name, rest)) => filled + environment.get(name).map_or("", |it| it) + rest,
            None => filled + "${" + piece,
        })
    };
    Vec::from_iter(word.split("$$").map(fill)).join("$")
}
