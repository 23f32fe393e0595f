//! The rules of `ARCHITECTURE.md` on what may depend on what: between crates, and between the modules of each.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use raylift_rig::checkout;
use syn::visit::{self, Visit};
use syn::{Item, UseTree};

use crate::tools::cargo;

const TERMINAL: [&str; 3] = ["clap", "console", "indicatif"];

/// Each package, the workspace's crates that it may use, and the others that it must not use at any depth.
const LAYERS: [(&str, &[&str], &[&str]); 8] = [
    (
        "core",
        &[],
        &[
            "tokio", "wasmtime", "reqwest", "hyper", "rusqlite", "rustix", "fastrand",
        ],
    ),
    ("sys", &["core"], &["wasmtime", "tonic", "axum"]),
    ("ray", &["core", "sys"], &["wasmtime", "axum"]),
    ("remote", &["core", "sys"], &["wasmtime", "tonic", "axum"]),
    ("plugin", &["core", "sys", "remote"], &["tonic", "axum"]),
    (
        "runtime",
        &["core", "sys", "ray", "remote", "plugin"],
        &["axum"],
    ),
    (
        "server",
        &["core", "sys", "ray", "remote", "plugin", "runtime"],
        &[],
    ),
    ("sdk", &[], &["wasmtime"]),
];

fn check_dependencies(package: &str, allowed: &[&str], banned: &[&str]) -> Result<()> {
    let tree = cargo()
        .args([
            "tree",
            "--edges",
            "normal",
            "--prefix",
            "none",
            "--package",
            package,
        ])
        .output()?;
    ensure!(
        tree.status.success(),
        "{}",
        String::from_utf8_lossy(&tree.stderr)
    );
    for name in String::from_utf8(tree.stdout)?
        .lines()
        .skip(1)
        .filter_map(|line| line.split(' ').next())
    {
        let is_allowed = match name.strip_prefix("raylift-") {
            Some(own) => allowed.contains(&own),
            None => !banned.contains(&name) && !TERMINAL.contains(&name),
        };
        ensure!(
            is_allowed,
            "`{package}` depends on `{name}`; see ARCHITECTURE.md"
        );
    }
    Ok(())
}

/// What the source of one crate says, outside its tests. Modules are named by their top-level one.
#[derive(Default)]
struct Modules {
    /// The path of the module that is being read.
    current: Vec<String>,
    /// For each name that the crate's root has, the module behind it.
    roots: BTreeMap<String, String>,
    /// A module, and a name in the root that it uses.
    uses: Vec<(String, String)>,
    /// A type, and a module that defines it or gives it methods.
    types: Vec<(String, String)>,
    methods: Vec<(String, String)>,
    /// The modules that are declared, and have files of their own.
    unread: Vec<Vec<String>>,
}

impl Modules {
    fn add_path(&mut self, path: &[String]) {
        let supers = path
            .iter()
            .take_while(|segment| *segment == "super")
            .count();
        let name = match path.first().map(String::as_str) {
            Some("crate") => path.get(1),
            _ if supers == self.current.len() => {
                path[supers..].iter().find(|segment| *segment != "self")
            }
            _ => None,
        };
        self.uses
            .extend(self.current.first().cloned().zip(name.cloned()));
    }

    fn add_use(&mut self, tree: &UseTree, mut path: Vec<String>) {
        let (last, alias) = match tree {
            UseTree::Path(tree) => {
                path.push(tree.ident.to_string());
                return self.add_use(&tree.tree, path);
            }
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|tree| self.add_use(tree, path.clone()));
            }
            UseTree::Name(name) => (&name.ident, &name.ident),
            UseTree::Rename(rename) => (&rename.ident, &rename.rename),
            UseTree::Glob(_) => return self.add_path(&path),
        };
        path.push(last.to_string());
        self.add_path(&path);
        let first = path
            .into_iter()
            .find(|segment| segment != "self" && segment != "crate");
        if let Some(module) = first.filter(|_| self.current.is_empty()) {
            self.roots.entry(alias.to_string()).or_insert(module);
        }
    }

    /// A list of modules that each depend on the next, and that ends where it starts.
    fn cycle(&self) -> Option<Vec<&str>> {
        let mut edges = BTreeMap::<&str, BTreeSet<&str>>::new();
        for (module, name) in &self.uses {
            edges
                .entry(module)
                .or_default()
                .extend(self.roots.get(name).map(String::as_str));
        }
        // Whoever has a value reaches all its methods, so a type's module depends on each module that adds some.
        for (name, module) in self
            .methods
            .iter()
            .filter(|method| !self.types.contains(method))
        {
            for (_, home) in self.types.iter().filter(|(other, _)| other == name) {
                edges.entry(home).or_default().insert(module);
            }
        }
        let mut paths: Vec<_> = edges.keys().map(|module| vec![*module]).collect();
        while let Some(path) = paths.pop() {
            let last = path[path.len() - 1];
            for &next in edges
                .get(last)
                .into_iter()
                .flatten()
                .filter(|next| **next != last)
            {
                let longer = [&path[..], &[next]].concat();
                if next == path[0] {
                    return Some(longer);
                }
                // Each cycle is found from its first module, in the order of names.
                paths.extend((next > path[0] && !path.contains(&next)).then_some(longer));
            }
        }
        None
    }
}

impl<'a> Visit<'a> for Modules {
    fn visit_item(&mut self, item: &'a Item) {
        let module = self.current.first().cloned().unwrap_or_default();
        match item {
            Item::Use(item) => self.add_use(&item.tree, Vec::new()),
            Item::Struct(syn::ItemStruct { ident, .. })
            | Item::Enum(syn::ItemEnum { ident, .. }) => {
                self.types.push((ident.to_string(), module.clone()));
                if self.current.is_empty() {
                    self.roots.insert(ident.to_string(), module);
                }
            }
            Item::Impl(syn::ItemImpl {
                trait_: None,
                self_ty,
                ..
            }) => {
                if let syn::Type::Path(name) = &**self_ty {
                    self.methods.extend(
                        name.path
                            .segments
                            .last()
                            .map(|last| (last.ident.to_string(), module)),
                    );
                }
            }
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_item_mod(&mut self, item: &'a syn::ItemMod) {
        let is_test = |attribute: &syn::Attribute| {
            attribute
                .parse_args()
                .is_ok_and(|word: syn::Ident| word == "test")
        };
        if item.attrs.iter().any(is_test) {
            return;
        }
        if self.current.is_empty() {
            self.roots
                .insert(item.ident.to_string(), item.ident.to_string());
        }
        self.current.push(item.ident.to_string());
        self.unread
            .extend(item.content.is_none().then(|| self.current.clone()));
        visit::visit_item_mod(self, item);
        self.current.pop();
    }

    fn visit_path(&mut self, path: &'a syn::Path) {
        self.add_path(&Vec::from_iter(
            path.segments
                .iter()
                .map(|segment| segment.ident.to_string()),
        ));
        visit::visit_path(self, path);
    }
}

fn check_modules(source: &Path) -> Result<()> {
    let mut modules = Modules {
        unread: vec![Vec::new()],
        ..Modules::default()
    };
    while let Some(module) = modules.unread.pop() {
        let base = source.join(module.join("/"));
        let files = [
            base.with_extension("rs"),
            base.join("mod.rs"),
            base.join("lib.rs"),
            base.join("main.rs"),
        ];
        let Some(file) = files.iter().find(|file| file.is_file()) else {
            bail!("`{}` has no file", base.display())
        };
        modules.current = module;
        modules.visit_file(&syn::parse_file(&fs_err::read_to_string(file)?)?);
    }
    match modules.cycle() {
        Some(cycle) => bail!(
            "modules of `{}` form a cycle: {}",
            source.display(),
            cycle.join(" -> ")
        ),
        None => Ok(()),
    }
}

pub(crate) fn check() -> Result<()> {
    for (name, allowed, banned) in LAYERS {
        check_dependencies(&format!("raylift-{name}"), allowed, banned)?;
    }
    let mut crates = vec![
        checkout().join("sdk"),
        checkout().join("xtask"),
        checkout().join("tests/rig"),
    ];
    for directory in ["host", "plugins"] {
        for entry in fs_err::read_dir(checkout().join(directory))?.flatten() {
            if directory == "plugins" {
                check_dependencies(
                    &format!("raylift-plugin-{}", entry.file_name().display()),
                    &["sdk"],
                    &["wasmtime"],
                )?;
            }
            crates.push(entry.path());
        }
    }
    let problems: Vec<_> = crates
        .iter()
        .filter_map(|path| check_modules(&path.join("src")).err())
        .collect();
    ensure!(
        problems.is_empty(),
        "{}",
        Vec::from_iter(problems.iter().map(ToString::to_string)).join("\n")
    );
    Ok(())
}

#[test]
fn a_cycle_is_found_however_it_is_written() {
    let cycle = |source: &str| {
        let mut modules = Modules::default();
        modules.visit_file(&syn::parse_str(source).unwrap());
        modules.cycle().map(|cycle| cycle.join(" "))
    };
    let uses_b = "mod a { use crate::b::B; struct A; } use a::A;";
    for b in [
        "use crate::{a::A, x};",
        "use crate::A;",
        "fn f(_: super::a::A) {}",
        "mod c { use super::super::A; }",
    ] {
        assert_eq!(
            cycle(&format!("{uses_b} mod b {{ {b} }}")).as_deref(),
            Some("a b a"),
            "{b}"
        );
    }
    assert_eq!(
        cycle(&format!(
            "{uses_b} mod b {{ #[cfg(test)] mod tests {{ use crate::A; }} }}"
        )),
        None
    );
    assert_eq!(
        cycle("mod a { struct A; } mod b { use crate::a::A; impl A {} }").as_deref(),
        Some("a b a")
    );
}
