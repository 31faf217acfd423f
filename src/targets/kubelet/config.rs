//! The kubelet's configuration: its main file, then its drop-ins, then its flags. Each field is
//! edited in the layer where it wins.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::flags::{field_of, field_value, flag_value};
use super::traps;
use crate::change::field_path::Step;
use crate::change::{Edit, FieldPath, Flags, WantedField};
use crate::manifest::document;
use crate::plan::Disk;
use crate::plan::service::{Definition, Launch, ServiceRestart, Writes};
use crate::targets::systemd_service::{Unit, UnitSource};
use crate::yaml;

const OWN_DROP_IN: &str = "99-quorate.conf";
const DROP_IN_HEAD: &str =
    "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";
/// Starts the drop-in if the flag is not the operator's.
const OWN_FLAG_NOTE: &str =
    "# quorate added --config-dir for this file, and removes both together.\n";
const DROP_IN_FLAG: &str = "config-dir";

pub struct KubeletFiles {
    pub unit: UnitSource,
    /// If an installer rewrites the main file, the directory of drop-ins to use instead, unless
    /// the kubelet has one already.
    pub drop_ins: Option<PathBuf>,
}

struct Layer {
    path: PathBuf,
    text: String,
    fields: Value,
}

struct Editor<'a> {
    files: &'a KubeletFiles,
    unit: Unit<'a>,
    disk: &'a dyn Disk,
}

impl Definition for KubeletFiles {
    fn read(&self, disk: &dyn Disk) -> Result<Launch, String> {
        let editor = Editor { files: self, unit: self.unit.open(disk), disk };
        let (mut launch, layers) = (editor.unit.launch()?, editor.layers()?);
        (launch.config_files, launch.config) = (merged(&layers), editor.config()?);
        launch.files.extend(layers.iter().map(|layer| layer.path.clone()));
        launch.config_layers = layers.into_iter().map(|layer| (layer.path, layer.text)).collect();
        Ok(launch)
    }

    fn edit(&self, disk: &dyn Disk, edit: &Edit) -> Result<Writes, String> {
        let mut editor = Editor { files: self, unit: self.unit.open(disk), disk };
        editor.unit.edit(edit)?;
        for (field, values) in edit.config_fields().filter(|(it, _)| it.is_in_main_config()) {
            editor.set(&field.wanted(values))?;
        }
        Ok(editor.unit.writes)
    }

    fn restart(
        &self,
        disk: &dyn Disk,
        [old, new]: [&Launch; 2],
        is_running: bool,
    ) -> Result<ServiceRestart, String> {
        traps::refuse_unsafe(disk, old, new, is_running)?;
        let restart = self.unit.restart(old.unit_files != new.unit_files)?;
        Ok(traps::with_state_files(restart, disk, old, new))
    }
}

impl Editor<'_> {
    fn flags(&self) -> Result<Flags, String> {
        Ok(Flags::parse(&self.unit.arguments()?))
    }

    /// The files in the order in which the kubelet merges them. Empty if it has no main file.
    fn layers(&self) -> Result<Vec<Layer>, String> {
        let flags = self.flags()?;
        let Some(main) = flags.last("config").filter(|it| !it.is_empty()) else {
            return Ok(vec![]);
        };
        let mut drop_ins = Vec::new();
        if let Some(directory) = flags.last(DROP_IN_FLAG).filter(|it| !it.is_empty()) {
            self.find_drop_ins(directory.as_ref(), &mut drop_ins);
            drop_ins.push(Path::new(directory).join(OWN_DROP_IN));
        }
        drop_ins.sort();
        drop_ins.dedup();
        let mut layers = Vec::new();
        for path in [PathBuf::from(main)].into_iter().chain(drop_ins) {
            let Some(text) = self.unit.text(&path)? else {
                if layers.is_empty() {
                    return Err(format!("{main}, which its --config names, does not exist"));
                }
                continue;
            };
            let fields =
                yaml::read(&text).map_err(|error| format!("{}: {error}", path.display()))?;
            layers.push(Layer { path, text, fields });
        }
        Ok(layers)
    }

    fn find_drop_ins(&self, directory: &Path, found: &mut Vec<PathBuf>) {
        for path in self.disk.children(directory) {
            if path.extension().is_some_and(|end| end == "conf") {
                found.push(path);
            } else if !self.disk.is_link(&path) {
                self.find_drop_ins(&path, found);
            }
        }
    }

    fn config(&self) -> Result<Value, String> {
        let (mut config, flags) = (merged(&self.layers()?), self.flags()?);
        for (flag, field) in flags.names().filter_map(|flag| Some((flag, field_of(flag)?))) {
            // Gates merge by name. Any other flag replaces its whole field.
            if flag != "feature-gates" {
                merge(&mut config, &patch(&field, Value::Null));
            }
            merge(&mut config, &patch(&field, field_value(&flags, flag)));
        }
        Ok(config)
    }

    fn set(&mut self, wanted: &WantedField) -> Result<(), String> {
        let config = self.config()?;
        if wanted.path.get(&config) == wanted.value.as_ref() {
            return Ok(());
        }
        // Layers replace whole lists, so an edit within one is made to all of it.
        let keys = wanted.path.0.iter().take_while(|step| matches!(step, Step::Key(_)));
        let path = FieldPath(keys.cloned().collect());
        let edited = document::edit(&config.to_string(), std::slice::from_ref(wanted));
        let edited = edited.map_err(|reason| reason.trim_start_matches("line 1: ").to_owned())?;
        let edited: Value = serde_json::from_str(&edited.unwrap_or_default()).unwrap_or_default();

        let flags = self.flags()?;
        for (flag, field) in flags.names().filter_map(|flag| Some((flag, field_of(flag)?))) {
            if !path.starts_with(&field) && !field.starts_with(&path) {
                continue;
            }
            let mut value = field.get(&edited).cloned();
            if let ("feature-gates", Some(Value::Object(gates))) = (flag, &mut value) {
                let named = field_value(&flags, flag);
                gates.retain(|gate, _| named.get(gate).is_some());
            }
            let text = value.map(|value| flag_value(flag, &value)).filter(|text| !text.is_empty());
            if text.as_deref() != flags.last(flag) {
                self.unit.set_flag(flag, &Vec::from_iter(text))?;
            }
        }
        if wanted.path.get(&self.config()?) != wanted.value.as_ref() {
            self.set_in_files(&path, path.get(&edited))?;
        }
        match wanted.path.get(&self.config()?) == wanted.value.as_ref() {
            true => Ok(()),
            false => {
                Err(format!("another of its files would override {}; edit it by hand", wanted.path))
            }
        }
    }

    fn set_in_files(&mut self, path: &FieldPath, value: Option<&Value>) -> Result<(), String> {
        let layers = self.layers()?;
        let main = layers.first().ok_or("it has no --config; set its flags instead")?;
        let is_own = |layer: &&Layer| layer.path.ends_with(OWN_DROP_IN);
        for layer in
            layers[1..].iter().rev().filter(|it| !is_own(it) && path.get(&it.fields).is_some())
        {
            self.write(&layer.path, &layer.text, path, value)?;
            if value.is_some() {
                return Ok(());
            }
        }
        let flags = self.flags()?;
        let (named, own) =
            (flags.last(DROP_IN_FLAG).map(PathBuf::from), layers.iter().find(is_own));
        let is_needed = self.files.drop_ins.is_some() || own.is_some();
        let Some(directory) = named.clone().or_else(|| self.new_drop_ins()).filter(|_| is_needed)
        else {
            return self.set_in_main_file(main, path, value);
        };

        // The drop-in holds only what differs from the other files. In it, null removes a field.
        let others = merged(self.layers()?.iter().filter(|layer| !is_own(layer)));
        let value = (path.get(&others) != value).then(|| value.cloned().unwrap_or_default());
        let file = directory.join(OWN_DROP_IN);
        let is_own_flag = own.map_or(named.is_none(), |it| it.text.starts_with(OWN_FLAG_NOTE));
        let empty = [if is_own_flag { OWN_FLAG_NOTE } else { "" }, DROP_IN_HEAD].concat();
        self.write(&file, own.map_or(&empty, |it| &it.text), path, value.as_ref())?;
        if self.unit.text(&file)? != Some(empty) {
            let directory = directory.to_string_lossy().into();
            return if named.is_some() {
                Ok(())
            } else {
                self.unit.set_flag(DROP_IN_FLAG, &[directory])
            };
        }
        self.unit.writes.insert(file.clone(), None);
        let is_empty = self.disk.children(&directory).iter().all(|child| *child == file);
        if is_empty && named.is_some() && is_own_flag {
            self.unit.set_flag(DROP_IN_FLAG, &[])?;
            self.unit.writes.insert(directory, None);
        }
        Ok(())
    }

    /// `None` also if the kubelet cannot be given the flag, as when a script starts it.
    fn new_drop_ins(&self) -> Option<PathBuf> {
        let (directory, mut trial) =
            (self.files.drop_ins.clone()?, self.files.unit.open(self.disk));
        trial.writes.clone_from(&self.unit.writes);
        trial.set_flag(DROP_IN_FLAG, &[directory.to_string_lossy().into()]).ok().map(|()| directory)
    }

    /// One eviction signal in the main file turns off all the others, so they are written with it.
    fn set_in_main_file(
        &mut self,
        main: &Layer,
        path: &FieldPath,
        value: Option<&Value>,
    ) -> Result<(), String> {
        let map = FieldPath::dotted("evictionHard");
        if !path.starts_with(&map) {
            return self.write(&main.path, &main.text, path, value);
        }
        let mut fields = merged([main]);
        merge(&mut fields, &patch(path, value.cloned().unwrap_or_default()));
        let signals = map.get(&fields).filter(|it| **it != default_eviction());
        self.write(&main.path, &main.text, &map, signals)
    }

    fn write(
        &mut self,
        file: &Path,
        text: &str,
        path: &FieldPath,
        value: Option<&Value>,
    ) -> Result<(), String> {
        let edited =
            document::edit(text, &[WantedField { path, value: value.cloned(), position: None }]);
        let edited = edited.map_err(|reason| format!("{}, {reason}", file.display()))?;
        self.unit.writes.insert(file.into(), edited);
        Ok(())
    }
}

fn default_eviction() -> Value {
    json!({
        "memory.available": "100Mi",
        "nodefs.available": "10%",
        "nodefs.inodesFree": "5%",
        "imagefs.available": "15%",
        "imagefs.inodesFree": "5%",
    })
}

fn merged<'a>(layers: impl IntoIterator<Item = &'a Layer>) -> Value {
    let mut config = Value::Null;
    for (index, layer) in layers.into_iter().enumerate() {
        merge(&mut config, &layer.fields);
        if index == 0 && config.is_object() && config["evictionHard"].is_null() {
            config["evictionHard"] = default_eviction();
        }
    }
    config
}

/// A merge patch that sets one field.
fn patch(path: &FieldPath, value: Value) -> Value {
    path.0.iter().rev().fold(value, |inner, step| match step {
        Step::Key(key) => json!({key: inner}),
        Step::Entry { .. } => inner,
    })
}

/// Applies a JSON merge patch.
fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(entries) = patch else { return target.clone_from(patch) };
    if !target.is_object() {
        *target = json!({});
    }
    for (key, value) in entries {
        match (value, target.as_object_mut()) {
            (Value::Null, Some(fields)) => drop(fields.shift_remove(key)),
            _ => merge(&mut target[key], value),
        }
    }
}
