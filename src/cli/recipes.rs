//! `recipes` and `schema`: print the bundled changes and the JSON Schema of change files.

use serde_json::{Value, json};

use super::failure::Failure;
use super::output::{Report, table};
use crate::change::Recipe;
use crate::change::file::{self, ChangeFile, Parameter};

pub fn recipes(name: Option<&str>) -> Result<Report, Failure> {
    if let Some(name) = name {
        let recipe = Recipe::named(name).map_err(Failure::input)?;
        let mut json = describe(&recipe.written().map_err(Failure::input)?);
        json["text"] = recipe.text.into();
        return Ok(Report::new("Recipe", json, recipe.text.into()).verbatim());
    }
    let written = Recipe::ALL.iter().map(|recipe| recipe.written());
    let written: Vec<_> = written.collect::<Result<_, _>>().map_err(Failure::input)?;
    let row = |file: &ChangeFile| {
        let description = file.description.as_deref().unwrap_or_default();
        let range = file.when.kubernetes.as_ref().map_or("any", |range| &range.0);
        let first = description.split_inclusive(". ").next().unwrap_or_default();
        [file.name.clone(), range.into(), first.trim_end().into()]
    };
    let text = table(["NAME", "KUBERNETES", "DOES"], &written.iter().map(row).collect::<Vec<_>>())
        + "\n`quorate recipes NAME` shows one in full, with what it takes as --param NAME=VALUE.\n";
    Ok(Report::new(
        "Recipes",
        json!({"recipes": written.iter().map(describe).collect::<Value>()}),
        text,
    ))
}

fn describe(file: &ChangeFile) -> Value {
    let parameter = |(name, parameter): (&String, &Parameter)| {
        let Parameter { description, default, optional, pattern, example, unit } = parameter;
        json!({
            "name": name, "description": description, "required": default.is_none() && !optional,
            "default": default, "pattern": pattern, "example": example, "unit": unit,
        })
    };
    json!({
        "name": file.name,
        "description": file.description,
        "kubernetes": file.when.kubernetes,
        "parameters": file.parameters.iter().map(parameter).collect::<Value>(),
    })
}

pub fn schema() -> Report {
    let schema = json!(file::schema());
    Report::new("Schema", json!({"schema": schema}), format!("{schema:#}\n")).verbatim()
}
