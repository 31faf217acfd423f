//! Reading a change from a file, a recipe or the command line.

use std::path::Path;

use super::args::ChangeArgs;
use super::failure::{Exit, Failure};
use crate::change::{self, Change};
use crate::host::{Error, files};

pub fn load(args: &ChangeArgs) -> Result<Change, Failure> {
    match (&args.file, &args.recipe, args.component) {
        (Some(path), ..) => {
            Change::parse(&read(path)?).map_err(|e| Failure::input(Error::content(label(path))(e)))
        }
        (_, Some(name), _) => change::recipe(name).map_err(Failure::input),
        (.., Some(component)) => Change::inline(
            args.name.clone(),
            component,
            &args.feature_gate,
            &args.set_flag,
            &args.remove_flag,
        )
        .map_err(Failure::input),
        _ => Err(Failure::new(Exit::Usage, "name a change with -f, --recipe or --component")),
    }
}

/// A file that the operator named, or standard input for `-`.
pub fn read(path: &Path) -> Result<String, Failure> {
    let text = if is_stdin(path) {
        files::read_from(std::io::stdin(), label(path))
    } else {
        files::read(path)
    };
    text.map_err(Failure::input)
}

pub fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

pub fn label(path: &Path) -> &Path {
    if is_stdin(path) { Path::new("standard input") } else { path }
}
