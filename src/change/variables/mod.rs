//! `${params.NAME}`, filled in when a change is read, and `${node.NAME}`, filled in on each master.
//! Any other `${...}` is plain text, since side files may be scripts.

pub mod typed;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex_lite::Regex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::file::{ChangeFile, EditFile, Parameter, Text, Unit};
use super::{Change, Error, each, quantity, under};
use crate::{change, pattern, spelling, yaml};

static VARIABLE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\$\{(params|node)\.([^{}]*)\}"));

static MISTYPED: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\$\{(\s*(param|parameters?|nodes)|\s+(params|node))\.[^{}]*\}"));

/// What `${node.name}` and `${node.address}` stand for, where that is known.
#[derive(Debug, Clone, Default)]
pub struct NodeValues {
    pub name: Option<String>,
    pub address: Option<std::net::IpAddr>,
}

/// Where the values of parameters come from.
#[derive(Clone, Copy)]
pub enum ParameterSource<'a> {
    /// `NAME=VALUE` pairs.
    Pairs(&'a [String]),
    /// Use each parameter's example, to validate a file without applying it.
    Examples,
}

/// Looks up a variable, given its name and the text before it. `None` means an optional parameter
/// that is not set.
type Lookup<'a> = &'a dyn Fn(&str, &str) -> Result<Option<String>, Error>;

impl Change {
    /// Fills in one master's node values. Digests are computed from the change before this step.
    pub fn for_node(&self, node: &NodeValues) -> Result<Change, Error> {
        let mut file = (*self.written).clone();
        let edits = fill_part(&file.edits, "node", &|name, before| node.get(name, before));
        file.edits = under("edits", edits)?;
        file.try_into()
    }
}

impl NodeValues {
    /// Replaces this master's name and address in `text` with `${node.*}` variables. Only whole
    /// words are replaced: `192.0.2.1` does not match in `192.0.2.11`.
    pub fn replace_with_variables(&self, text: &str) -> String {
        let address = self.address.iter().flat_map(|it| [format!("://[{it}]"), it.to_string()]);
        let address = address.zip(["://${node.address}", "${node.address}"]);
        let name = self.name.clone().map(|name| (name, "${node.name}"));
        address.chain(name).fold(text.into(), |text, (own, variable)| {
            crate::spelling::replace_word(&text, &own, variable)
        })
    }

    pub fn fill(&self, text: &str) -> Result<String, Error> {
        Ok(fill_text(text, "node", &|name, before| self.get(name, before))?.unwrap_or_default())
    }

    fn example() -> Self {
        Self { name: Some("node".into()), address: Some([192, 0, 2, 1].into()) }
    }

    fn get(&self, name: &str, before: &str) -> Result<Option<String>, Error> {
        let value = match name {
            "name" => self.name.clone(),
            "address" => self.address.map(|address| match address.is_ipv6() {
                true if before.ends_with("://") => format!("[{address}]"),
                _ => address.to_string(),
            }),
            _ => {
                return Err(Error::Invalid(spelling::unknown(
                    "node value",
                    name,
                    &["name", "address"],
                )));
            }
        };
        value.map(Some).ok_or_else(|| Error::NoNodeValue(name.into()))
    }
}

/// Fills in example node values, so that the format of `text` can be validated.
pub fn with_example_node(text: &str) -> String {
    let filled = fill_text(text, "node", &|name, before| NodeValues::example().get(name, before));
    filled.ok().flatten().unwrap_or_else(|| text.into())
}

pub fn check_node_values(edit: &EditFile) -> Result<(), Error> {
    fill(json!(edit), "node", &|name, before| NodeValues::example().get(name, before)).map(drop)
}

/// Every declared parameter's value, and which of them the user gave.
pub struct Values {
    /// `None` is an optional parameter that is not set.
    values: BTreeMap<String, Option<String>>,
    passed: BTreeMap<String, String>,
    /// The parameters with a made-up value, because the file being validated gives no example.
    pub guessed: BTreeSet<String>,
}

impl Values {
    fn new(declared: &BTreeMap<String, Parameter>, given: ParameterSource) -> Result<Self, Error> {
        let values = declared.keys().map(|name| (name.clone(), None)).collect();
        let mut all = Self { values, passed: BTreeMap::new(), guessed: BTreeSet::new() };
        for pair in if let ParameterSource::Pairs(pairs) = given { pairs } else { &[] } {
            let malformed = || Error::malformed("--param", pair, "write NAME=VALUE");
            let (name, value) = pair.split_once('=').ok_or_else(malformed)?;
            all.get(name)?;
            if all.passed.insert(name.into(), value.into()).is_some_and(|earlier| earlier != value)
            {
                return Err(Error::Invalid(format!("--param {name} is given twice")));
            }
        }
        for (name, parameter) in declared {
            let shape = change::full_match_regex(parameter.pattern.as_deref().unwrap_or(".*"));
            let shape = under("parameters", under(name, under("pattern", shape)))?;
            if let (ParameterSource::Examples, None, None) =
                (given, &parameter.default, &parameter.example)
            {
                all.guessed.insert(name.clone());
            }
            let passed = all.passed.get(name).map(String::as_str);
            all.values.insert(name.clone(), parameter.value(name, passed, given, &shape)?);
        }
        Ok(all)
    }

    pub fn get(&self, name: &str) -> Result<Option<String>, Error> {
        self.values.get(name).cloned().ok_or_else(|| {
            let names: Vec<_> = self.values.keys().map(String::as_str).collect();
            Error::Invalid(match names.len() {
                0 => format!("there is no parameter `{name}`; this change declares none"),
                _ => spelling::unknown("parameter", name, &names),
            })
        })
    }

    /// Takes `NAME` or `NAME=VALUE`.
    pub fn was_given(&self, pair: &str) -> Result<bool, Error> {
        let (name, wanted) = pair.split_once('=').map_or((pair, None), |(n, v)| (n, Some(v)));
        self.get(name)?;
        Ok(self.passed.get(name).is_some_and(|value| wanted.is_none_or(|wanted| wanted == value)))
    }

    pub fn fill<T: Serialize + DeserializeOwned>(&self, part: &T) -> Result<T, Error> {
        fill_part(part, "params", &|name, _| self.get(name))
    }

    fn bind(&self, edits: &mut Vec<EditFile>) -> Result<(), Error> {
        let settle = |_: &usize, edit: &mut EditFile| edit.resolve_parameter_conditions(self);
        each("edits", edits.iter_mut().enumerate(), settle)?;
        under("edits", self.fill(edits)).map(|filled| *edits = filled)
    }
}

/// Fills in the parameters that are used as a boolean, a number or an enum value.
pub fn fill_typed(text: &str, given: ParameterSource) -> Result<String, Error> {
    #[derive(Deserialize)]
    struct Declarations {
        #[serde(default, deserialize_with = "yaml::or_default")]
        parameters: BTreeMap<String, Parameter>,
    }
    if !text.contains("${params.") {
        return Ok(text.into());
    }
    let root = yaml::parse_input(text)?;
    let uses = typed::uses(&root);
    if uses.is_empty() {
        return Ok(text.into());
    }
    let values = Values::new(&yaml::read_input::<Declarations>(text)?.parameters, given);
    typed::fill(text, &uses, &values.map_err(|error| change::locate(text, &root, error))?)
}

/// Fills in the file's parameters, and removes their declarations.
pub fn bind(mut file: ChangeFile, given: ParameterSource) -> Result<ChangeFile, Error> {
    let values = Values::new(&std::mem::take(&mut file.parameters), given)?;
    values.bind(&mut file.edits)?;
    each("passes", file.passes.iter_mut().enumerate(), |_, pass| values.bind(&mut pass.edits))?;
    file.distribute = under("distribute", values.fill(&file.distribute))?;
    file.when = under("when", values.fill(&file.when))?;
    // An outcome whose optional parameter is left out comes back empty.
    let outcomes = under("verify", values.fill(&json!(file.verify)))?;
    let outcomes = outcomes.as_array().into_iter().flatten();
    file.verify = outcomes.filter_map(|outcome| Deserialize::deserialize(outcome).ok()).collect();
    Ok(file)
}

impl Parameter {
    fn value(
        &self,
        name: &str,
        passed: Option<&str>,
        given: ParameterSource,
        shape: &Regex,
    ) -> Result<Option<String>, Error> {
        let [default, example] =
            [&self.default, &self.example].map(|text| text.as_ref().map(|Text(text)| &**text));
        let about = self.description.as_ref().map(|text| format!("\n{text}")).unwrap_or_default();
        let invalid = |rule: &str| Error::Invalid(format!("parameter {name} must {rule}{about}"));
        let plain = |value: &str| match self.unit {
            Some(Unit::Bytes) => bytes(value)
                .ok_or_else(|| invalid("be a number of bytes, such as 8Gi, 500M or 8589934592")),
            None => Ok(value.to_owned()),
        };
        match (passed.or(default).map(plain).transpose()?, given) {
            (Some(value), _) if shape.is_match(&value) => Ok(Some(value)),
            (Some(_), _) => {
                Err(invalid(&format!("match {}", self.pattern.as_deref().unwrap_or("one line"))))
            }
            (None, ParameterSource::Examples) => {
                plain(example.unwrap_or(self.unit.map_or("example", |_| "1"))).map(Some)
            }
            (None, _) if self.optional => Ok(None),
            (None, _) => Err(Error::Invalid(format!(
                "this change needs --param {name}={}{about}",
                example.unwrap_or("VALUE")
            ))),
        }
    }
}

/// To Kubernetes `500m` is half a byte, which nobody means.
fn bytes(text: &str) -> Option<String> {
    let thousandths = quantity(text).filter(|_| !text.ends_with('m'))?;
    i64::try_from(thousandths.div_ceil(1000)).ok().map(|bytes| bytes.to_string())
}

fn fill_part<T>(part: &T, scope: &str, lookup: Lookup) -> Result<T, Error>
where
    T: Serialize + DeserializeOwned,
{
    let filled = fill(json!(part), scope, lookup)?.unwrap_or_default();
    serde_json::from_value(filled).map_err(|error| Error::Invalid(error.to_string()))
}

/// `None` drops the entry.
fn fill(value: Value, scope: &str, lookup: Lookup) -> Result<Option<Value>, Error> {
    Ok(Some(match value {
        Value::String(text) => return Ok(fill_text(&text, scope, lookup)?.map(Value::String)),
        Value::Array(items) => {
            let item = |(index, item)| under(index, fill(item, scope, lookup)).transpose();
            items.into_iter().enumerate().filter_map(item).collect::<Result<_, _>>()?
        }
        Value::Object(entries) => {
            let entry = |(key, value): (String, Value)| {
                let filled = under(&key, fill(value, scope, lookup)).transpose()?;
                let name = under(&key, fill_text(&key, scope, lookup)).transpose()?;
                Some(name.and_then(|name| Ok((name, filled?))))
            };
            Value::Object(entries.into_iter().filter_map(entry).collect::<Result<_, _>>()?)
        }
        other => other,
    }))
}

fn fill_text(text: &str, scope: &str, lookup: Lookup) -> Result<Option<String>, Error> {
    let (mut filled, mut done) = (String::new(), 0);
    if !text.contains("${") {
        return Ok(Some(text.into()));
    }
    if let Some(found) = MISTYPED.find(text).filter(|_| scope == "params") {
        return Err(Error::malformed(
            "variable",
            found.as_str(),
            "write ${params.NAME} or ${node.NAME}",
        ));
    }
    for found in VARIABLE.captures_iter(text).filter(|found| &found[1] == scope) {
        let Some(whole) = found.get(0) else { continue };
        filled.push_str(&text[done..whole.start()]);
        match lookup(&found[2], &filled)? {
            Some(value) => filled.push_str(&value),
            None if whole.len() == text.len() => return Ok(None),
            None => return Err(Error::Invalid(format!("this needs --param {}=VALUE", &found[2]))),
        }
        done = whole.end();
        if filled.len() > yaml::MAX_BYTES {
            return Err(yaml::Error::TooLarge.into());
        }
    }
    Ok(Some(filled + &text[done..]))
}
