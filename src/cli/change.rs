//! Reading changes from files, a recipe or the command line.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::args::ChangeArgs;
use super::failure::Failure;
use super::output::{Exit, Report};
use crate::change::{self, Change, ChangeSet, Inline, MAX_CHANGES, ParameterSource, Recipe};
use crate::host::{Error, files};
use crate::ports::Fs;
use crate::ports::fs::Open;
use crate::{list, yaml};

fn usage(message: impl Into<String>) -> Failure {
    Failure::new(Exit::Usage, message)
}

pub fn load(fs: &dyn Fs, args: &ChangeArgs) -> Result<ChangeSet, Failure> {
    let change = match (&args.file[..], &args.recipe, args.component) {
        ([_, ..], ..) => return from_files(fs, args),
        (_, Some(name), _) => Recipe::named(name)
            .and_then(|recipe| recipe.change(&args.param, &|path| open_upload(fs, path))),
        (.., Some(component)) => {
            let inline = Inline {
                name: args.name.as_deref(),
                gates: &args.feature_gate,
                set: &args.set_flag,
                remove: &args.remove_flag,
                add_members: &args.add_member,
                remove_members: &args.remove_member,
                set_config: &args.set_config,
                remove_config: &args.remove_config,
                restart: args.restart,
            };
            inline.change(component)
        }
        _ => return Err(usage("name a change with -f, --recipe or --component")),
    };
    change.map(Into::into).map_err(Failure::input)
}

fn from_files(fs: &dyn Fs, args: &ChangeArgs) -> Result<ChangeSet, Failure> {
    args.name.as_deref().map_or(Ok(()), ChangeSet::check_name).map_err(Failure::input)?;
    let changes = read_all(fs, &args.file, ParameterSource::Pairs(&args.param))?;
    let own_name = args.name.clone().or_else(|| match &args.file[..] {
        [directory] if fs.is_dir(directory) => Some(
            fs.canonicalize(directory)
                .ok()?
                .file_name()?
                .to_string_lossy()
                .escape_debug()
                .to_string(),
        ),
        _ => None,
    });
    let is_named = own_name.is_some();
    let name = own_name.unwrap_or_else(|| match &changes[..] {
        [first, _, _, _, ..] => format!("{} and {} more", first.name, changes.len() - 1),
        few => list(few.iter().map(|change| &change.name)),
    });
    if args.prune && !is_named {
        return Err(usage("--prune needs the name of the set; give one directory, or --name NAME"));
    } else if changes.is_empty() && !args.prune {
        return Err(usage(format!(
            "there is no change in {}",
            list(args.file.iter().map(|it| it.display()))
        )));
    }
    Ok(ChangeSet { name, is_named, changes, is_declarative: true, ..ChangeSet::default() })
}

/// Reads changes in the order given, and a directory's files in name order. Fails if two changes
/// share a name or conflict.
pub fn read_all(
    fs: &dyn Fs,
    paths: &[PathBuf],
    given: ParameterSource,
) -> Result<Vec<Change>, Failure> {
    let mut texts = Vec::new();
    for path in paths {
        match fs.is_dir(path) {
            true => texts.extend(read_directory(fs, path)?),
            false => texts.push((path.clone(), read(fs, path)?)),
        }
    }
    from_texts(fs, &texts, given)
}

pub fn from_texts(
    fs: &dyn Fs,
    texts: &[(PathBuf, String)],
    given: ParameterSource,
) -> Result<Vec<Change>, Failure> {
    let documents = texts.iter().flat_map(|(path, text)| match change::documents(text) {
        several if several.len() > 1 || change::is_list(text) => {
            several.into_iter().map(|it| (path, it)).collect()
        }
        _ => vec![(path, text.clone())],
    });
    let documents: Vec<_> = documents.collect();
    if documents.len() > MAX_CHANGES {
        return Err(usage(format!("a set is limited to {MAX_CHANGES} changes")));
    }
    let mut changes: Vec<(&PathBuf, Change)> = Vec::new();
    for (path, text) in &documents {
        // A parameter that no change declares is passed to all, so the first one reports it.
        let is_for_it = |pair: &&String| {
            change::takes_parameter(text, pair)
                || !documents.iter().any(|(_, it)| change::takes_parameter(it, pair))
        };
        let own: Vec<_> = if let ParameterSource::Pairs(all) = given {
            all.iter().filter(is_for_it).cloned().collect()
        } else {
            Vec::new()
        };
        let given = if let ParameterSource::Pairs(_) = given {
            ParameterSource::Pairs(&own)
        } else {
            given
        };
        // A run may be resumed from any directory, so a relative `source` is resolved now.
        let absolute = std::path::absolute(path).map_err(Failure::input)?;
        let open = |path: &Path| open_upload(fs, path);
        let change =
            Change::read_with_uploads(text, given, absolute.parent().unwrap_or(&absolute), &open)
                .map_err(|error| Failure::input(Error::content(label(path))(error)))?;
        for (other_path, other) in &changes {
            let [first, second] = [other_path, path].map(|path| label(path).display());
            if other.name == change.name {
                return Err(usage(format!(
                    "{first} and {second} both declare {}; give each change a name of its own",
                    change.name
                )));
            } else if let Some(what) = other.conflict_with(&change) {
                return Err(usage(format!(
                    "{first} ({}) and {second} ({}) disagree about {what}",
                    other.name, change.name
                )));
            }
        }
        changes.push((path, change));
    }
    Ok(changes.into_iter().map(|(_, change)| change).collect())
}

/// Reads a directory's YAML and JSON files, except those that are clearly not changes. A doubtful
/// file is kept and fails later, because `--prune` would revert a change that was skipped.
fn read_directory(fs: &dyn Fs, directory: &Path) -> Result<Vec<(PathBuf, String)>, Failure> {
    let is_data = |path: &PathBuf| {
        let ending = path.extension().unwrap_or_default();
        !fs.is_dir(path) && ["yaml", "yml", "json"].iter().any(|it| ending.eq_ignore_ascii_case(it))
    };
    let (mut texts, mut named, mut changes) = (Vec::new(), Vec::new(), Vec::new());
    for path in files::list(fs, directory).map_err(Failure::input)?.into_iter().filter(is_data) {
        let text = read(fs, &path)?;
        let roots: Vec<_> =
            change::documents(&text).iter().map(|it| yaml::tree::parse(it)).collect();
        let is_other = |root: &yaml::tree::Node| {
            let kind = root.get("kind").and_then(yaml::tree::Node::text);
            kind.is_some_and(|kind| !kind.eq_ignore_ascii_case("change"))
                && root.get("edits").or(root.get("passes")).is_none()
        };
        let is_change = |root: &yaml::tree::Node| {
            root.get("kind").and_then(yaml::tree::Node::text) == Some("Change")
        };
        changes.extend(roots.iter().flatten().any(is_change).then(|| path.clone()));
        let nodes = roots.iter().flatten().flat_map(yaml::tree::Node::descendants);
        named.extend(
            nodes
                .filter_map(|node| node.get("upload").or(node.get("source"))?.text())
                .map(|it| directory.join(it)),
        );
        if roots.is_empty() || !roots.iter().all(|root| root.as_ref().is_ok_and(is_other)) {
            texts.push((path, text));
        }
    }
    texts.retain(|(path, _)| changes.contains(path) || !named.contains(path));
    Ok(texts)
}

/// Reads a file that the operator named, or standard input for `-`.
pub fn read(fs: &dyn Fs, path: &Path) -> Result<String, Failure> {
    let text = if is_stdin(path) {
        files::read_from(std::io::stdin(), label(path))
    } else {
        files::read(fs, path)
    };
    text.map_err(Failure::input)
}

pub fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

pub fn label(path: &Path) -> &Path {
    if is_stdin(path) { Path::new("standard input") } else { path }
}

/// `render`: prints the changes with their parameters and uploads inlined, for use in a pipe.
pub fn render(fs: &dyn Fs, args: &ChangeArgs) -> Result<Report, Failure> {
    let documents = Vec::from_iter(load(fs, args)?.changes.iter().map(Change::as_document));
    // A single JSON list, so that a truncated stream fails to parse instead of being a smaller set.
    let text =
        format!("{}\n", json!({"apiVersion": "quorate/v1", "kind": "List", "items": documents}));
    Ok(Report::new("Rendering", json!({"changes": documents}), text).verbatim())
}

pub fn as_yaml(documents: &[Value]) -> Result<String, Failure> {
    let texts: Result<Vec<_>, _> = documents.iter().map(serde_saphyr::to_string).collect();
    Ok(texts.map_err(|error| Failure::new(Exit::Error, error.to_string()))?.join("---\n"))
}

fn open_upload(fs: &dyn Fs, path: &Path) -> std::io::Result<Box<dyn std::io::Read>> {
    Ok(fs.open(path, Open::Read)?)
}
