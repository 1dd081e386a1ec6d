//! Which modules of `core` and `kernels` may use which.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use nilas_tests::{Result, Suite};
use syn::visit::Visit;

pub fn register(suite: &mut Suite) {
    suite.test(cores_modules_use_only_lower_layers_and_form_no_circle);
    suite.test(so_do_those_of_kernels);
}

fn cores_modules_use_only_lower_layers_and_form_no_circle() -> Result<()> {
    let layers = [
        "setters",
        "base",
        "files",
        "api",
        "report",
        "sharding",
        "recompute",
        "optim",
        "step",
        "persist",
        "hooks",
        "callbacks",
        "loops",
    ];
    check("core", &layers)
}

fn so_do_those_of_kernels() -> Result<()> {
    let layers = [
        "base", "sources", "cuda", "no_cuda", "route", "gpu", "autodiff", "cpu", "device",
        "compile", "doctor",
    ];
    check("kernels", &layers)
}

/// A path from the crate's root.
type ModulePath = Vec<String>;

#[derive(Default)]
struct Module {
    /// Every path that it names, as it is written.
    paths: Vec<ModulePath>,
    /// What it exports under another path than the item's own.
    exports: BTreeMap<String, ModulePath>,
}

fn flatten(tree: &syn::UseTree, mut path: ModulePath, all: &mut Vec<ModulePath>) {
    match tree {
        syn::UseTree::Path(inner) => {
            path.push(inner.ident.to_string());
            flatten(&inner.tree, path, all);
        }
        syn::UseTree::Name(syn::UseName { ident })
        | syn::UseTree::Rename(syn::UseRename { ident, .. }) => {
            path.push(ident.to_string());
            all.push(path);
        }
        syn::UseTree::Glob(_) => all.push(path),
        syn::UseTree::Group(group) => {
            group.items.iter().for_each(|item| flatten(item, path.clone(), all))
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        let mut paths = Vec::new();
        flatten(&item.tree, Vec::new(), &mut paths);
        for path in paths {
            match item.vis {
                syn::Visibility::Inherited => self.paths.push(path),
                _ => drop(self.exports.insert(path[path.len() - 1].clone(), path)),
            }
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        syn::visit::visit_path(self, path);
    }

    /// Those within a file are tests, or lists of exports.
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}

    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

fn read_modules(
    folder: &Path,
    path: &[String],
    all: &mut BTreeMap<ModulePath, Module>,
) -> Result<()> {
    for entry in std::fs::read_dir(folder)? {
        let file = entry?.path();
        let name = file.file_stem().unwrap().to_string_lossy().into_owned();
        let is_parent = name == "mod" || name == "lib";
        let own = if is_parent { path.to_vec() } else { [path, &[name]].concat() };
        if file.is_dir() {
            read_modules(&file, &own, all)?;
        } else if file.extension().is_some_and(|kind| kind == "rs") && !file.ends_with("tests.rs") {
            all.entry(own)
                .or_default()
                .visit_file(&syn::parse_file(&std::fs::read_to_string(&file)?)?);
        }
    }
    Ok(())
}

/// The module that defines what `from` calls `path`, if it is in this crate.
fn resolve(
    all: &BTreeMap<ModulePath, Module>,
    from: &[String],
    path: &[String],
) -> Option<ModulePath> {
    let mut at = from.to_vec();
    for (index, name) in path.iter().enumerate() {
        let child = [&at[..], std::slice::from_ref(name)].concat();
        match name.as_str() {
            "crate" => at.clear(),
            "super" => drop(at.pop()),
            "self" => {}
            _ if all.contains_key(&child) && (index > 0 || path.len() > 1) => at = child,
            _ if index == 0 => return None,
            _ => {
                return match all[&at].exports.get(name).filter(|export| export.len() > 1) {
                    Some(export) => resolve(all, &at, export),
                    None => Some(at),
                };
            }
        }
    }
    Some(at)
}

fn check(name: &str, layers: &[&str]) -> Result<()> {
    let mut all = BTreeMap::new();
    read_modules(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../crates/{name}/src")),
        &[],
        &mut all,
    )?;
    let layer = |module: &ModulePath| {
        layers
            .iter()
            .position(|layer| *layer == module[0])
            .unwrap_or_else(|| panic!("{} has no layer", module[0]))
    };
    let title = |module: &ModulePath| module.join("::");
    let mut uses: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    let mut faults = BTreeSet::new();
    for (from, module) in all.iter().filter(|(from, _)| !from.is_empty()) {
        // Exported macros are at the root.
        for to in module
            .paths
            .iter()
            .filter_map(|path| resolve(&all, from, path))
            .filter(|to| !to.is_empty())
        {
            if layer(&to) > layer(from) {
                faults.insert(format!(
                    "{} uses {}, which is above it",
                    from.join("::"),
                    to.join("::")
                ));
            }
            if title(from) != title(&to) {
                uses.entry(title(from)).or_default().insert(title(&to));
            }
        }
    }
    assert!(uses.len() > 20, "the modules weren't understood: {uses:?}");
    for start in uses.keys() {
        let mut reached = BTreeSet::new();
        let mut routes = std::collections::VecDeque::from([vec![start]]);
        while let Some(route) = routes.pop_front() {
            for next in uses.get(route[route.len() - 1]).into_iter().flatten() {
                if next == start {
                    faults.insert(format!("a circle: {route:?}"));
                } else if reached.insert(next) {
                    routes.push_back([&route[..], &[next]].concat());
                }
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
    Ok(())
}
