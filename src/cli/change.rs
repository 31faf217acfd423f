//! Reading a change from a file, a recipe or the command line.

use std::path::Path;

use super::args::ChangeArgs;
use super::failure::{Exit, Failure};
use crate::change::{Change, Given, Inline, Recipe};
use crate::host::{Error, files};

pub fn load(args: &ChangeArgs) -> Result<Change, Failure> {
    match (&args.file, &args.recipe, args.component) {
        (Some(path), ..) => {
            // A run is carried on from anywhere, so a relative `source` is settled here.
            let whole = std::path::absolute(path).map_err(Failure::input)?;
            let directory = whole.parent().unwrap_or(&whole);
            Change::read(&read(path)?, Given::Pairs(&args.param), directory)
                .map_err(|error| Failure::input(Error::content(label(path))(error)))
        }
        (_, Some(name), _) => Recipe::named(name)
            .and_then(|recipe| recipe.change(&args.param))
            .map_err(Failure::input),
        (.., Some(component)) => {
            let inline = Inline {
                name: args.name.as_deref(),
                gates: &args.feature_gate,
                set: &args.set_flag,
                remove: &args.remove_flag,
                add_members: &args.add_member,
                remove_members: &args.remove_member,
                restart: args.restart,
            };
            inline.change(component).map_err(Failure::input)
        }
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
