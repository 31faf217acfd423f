//! The source keeps the layout that `docs/developers/architecture.md` describes.

#![allow(clippy::disallowed_methods)]
#![cfg(test)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Attribute, Item, ItemMod, ItemUse, UseTree};

/// Each folder may import only from those after it. `text` and the crate's root are open to all.
const FOLDERS: [&str; 20] = [
    "cli",
    "agent",
    "operations",
    "engine",
    "checks",
    "targets",
    "observe",
    "journal",
    "cluster",
    "host",
    "adapters",
    "ports",
    "protocol",
    "plan",
    "manifest",
    "profile",
    "change",
    "yaml",
    "spelling",
    "cause",
];

/// A module's path, without `crate`.
type Module = Vec<String>;

/// The paths that one file names, outside its tests.
#[derive(Default)]
struct Names {
    paths: Vec<Vec<String>>,
    children: Vec<String>,
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    let mut lists = attributes.iter().filter_map(|it| it.meta.require_list().ok());
    lists.any(|list| list.path.is_ident("cfg") && list.tokens.to_string() == "test")
}

fn flatten(tree: &UseTree, prefix: &[String]) -> Vec<Vec<String>> {
    let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
    match tree {
        UseTree::Path(path) => flatten(&path.tree, &with(&path.ident)),
        UseTree::Name(name) => vec![with(&name.ident)],
        UseTree::Rename(rename) => vec![with(&rename.ident)],
        UseTree::Glob(_) => vec![prefix.to_vec()],
        UseTree::Group(group) => group.items.iter().flat_map(|it| flatten(it, prefix)).collect(),
    }
}

impl Visit<'_> for Names {
    fn visit_item_use(&mut self, item: &ItemUse) {
        if !is_test_only(&item.attrs) {
            self.paths.extend(flatten(&item.tree, &[]));
        }
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        if !is_test_only(&item.attrs) && item.content.is_none() {
            self.children.push(item.ident.to_string());
        }
    }

    fn visit_item(&mut self, item: &Item) {
        if !matches!(item, Item::Impl(it) if is_test_only(&it.attrs)) {
            visit::visit_item(self, item);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.push(path.segments.iter().map(|it| it.ident.to_string()).collect());
        visit::visit_path(self, path);
    }
}

fn read(module: Module, all: &mut BTreeMap<Module, Names>) {
    let base = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(module.join("/"));
    let files = [base.with_extension("rs"), base.join("mod.rs"), base.join("lib.rs")];
    let text = files.iter().find_map(|file| fs::read_to_string(file).ok()).unwrap();
    let mut names = Names::default();
    names.visit_file(&syn::parse_file(&text).unwrap());
    for child in &names.children {
        read([&module[..], std::slice::from_ref(child)].concat(), all);
    }
    all.insert(module, names);
}

/// Every pair of a module and another that it imports.
fn imports() -> BTreeSet<(Module, Module)> {
    let mut all = BTreeMap::new();
    read(Vec::new(), &mut all);
    let resolve = |from: &Module, path: &[String]| {
        let up = path.iter().take_while(|it| *it == "super").count();
        let mut full = match path[0].as_str() {
            "crate" => path[1..].to_vec(),
            "super" => [&from[..from.len() - up], &path[up..]].concat(),
            child if all[from].children.iter().any(|it| it == child) => [from, path].concat(),
            _ => return None,
        };
        while !all.contains_key(&full) {
            full.pop();
        }
        Some((from.clone(), full))
    };
    let paths = all.iter().flat_map(|(from, names)| names.paths.iter().map(move |it| (from, it)));
    let imports: BTreeSet<_> = paths.filter_map(|(from, path)| resolve(from, path)).collect();
    assert!(imports.len() > 1000, "only {} imports were found", imports.len());
    imports
}

#[track_caller]
fn forbid(is_wrong: impl Fn(&Module, &Module, &BTreeSet<(Module, Module)>) -> bool) {
    let all = imports();
    let wrong = all.iter().filter(|(from, to)| is_wrong(from, to, &all));
    let lines = wrong.map(|(from, to)| format!("{} imports {}", from.join("/"), to.join("/")));
    assert_eq!(Vec::from_iter(lines), [""; 0]);
}

#[test]
fn a_folder_imports_only_from_those_below_it() {
    let rank = |module: &Module| match module.first().map(String::as_str) {
        None | Some("text") => None,
        Some(name) => Some(FOLDERS.iter().position(|it| *it == name).expect(name)),
    };
    forbid(|from, to, _| rank(from).zip(rank(to)).is_some_and(|(from, to)| to < from));
}

#[test]
fn no_two_files_import_each_other_unless_one_is_inside_the_other() {
    forbid(|from, to, all| {
        !from.starts_with(to) && !to.starts_with(from) && all.contains(&(to.clone(), from.clone()))
    });
}

#[test]
fn only_the_entry_point_names_an_adapter() {
    let is_adapter = |module: &Module| module.first().is_some_and(|it| it == "adapters");
    forbid(|from, to, _| is_adapter(to) && !is_adapter(from) && !from.is_empty());
}
