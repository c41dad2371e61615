//! Lists what outside code can rely on in a set of crates, from rustdoc's JSON, and compares two
//! such lists.
//!
//! Items are listed by the paths through which they can be named. So an item may move or be renamed
//! as long as a re-export or a type alias keeps its old path.
//!
//! It sees a missing item, field, variant, method or trait implementation, a changed number of
//! parameters, and a new member that outside code would have to name. It does not compare the types
//! of parameters, results and fields, or generic parameters and their bounds.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use rustdoc_types::{
    Attribute, Crate, FORMAT_VERSION, Id, Item, ItemEnum, StructKind, Type, VariantKind,
};
use serde::Deserialize;

/// The compiler implements these by itself, and stable code cannot name them.
const UNSTABLE_TRAITS: [&str; 4] = ["Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"];

#[derive(Default)]
pub(super) struct Surface {
    /// One sentence for each thing that outside code can rely on, such as "a::B is a struct".
    facts: BTreeSet<String>,
    /// For each exhaustive type and each trait, the members that outside code has to name when it
    /// builds, matches or implements it.
    required: BTreeMap<String, BTreeSet<String>>,
}

impl Surface {
    pub(super) fn from_rustdoc(documents: &[String]) -> Result<Self> {
        let crates = documents.iter().map(|json| parse(json)).collect::<Result<Vec<_>>>()?;
        let mut walk = Walk { crates: &crates, ..Walk::default() };
        for home in &crates {
            let item = home.index.get(&home.root).context("rustdoc's output has no root module")?;
            walk.item(Found { home, item }, item.name.as_deref().unwrap_or_default());
        }
        let Walk { mut surface, trait_paths, implementations, .. } = walk;
        for (implementor, definition) in implementations {
            // A trait of another project goes by its bare name, because its module may be private.
            let bare = Vec::from_iter(definition.last().cloned());
            for name in trait_paths.get(definition).unwrap_or(&bare) {
                let is_ours = crates.iter().any(|home| name_of(home) == definition.first());
                if !is_ours || trait_paths.contains_key(definition) {
                    surface.facts.insert(format!("{implementor} implements {name}"));
                }
            }
        }
        Ok(surface)
    }

    pub(super) fn len(&self) -> usize {
        self.facts.len()
    }

    /// Describes each way in which `current` breaks code that was written against `self`.
    pub(super) fn breaks_in(&self, current: &Self) -> Vec<String> {
        let lost = self.facts.difference(&current.facts);
        let mut breaks = Vec::from_iter(lost.map(|fact| format!("no longer true: {fact}")));
        for (path, before) in &self.required {
            let added =
                current.required.get(path).into_iter().flat_map(|now| now.difference(before));
            breaks.extend(added.map(|member| format!("users of {path} must now name {member}")));
        }
        breaks
    }
}

fn parse(json: &str) -> Result<Crate> {
    #[derive(Deserialize)]
    struct Header {
        format_version: u32,
    }
    let Header { format_version } = serde_json::from_str(json)?;
    ensure!(
        format_version == FORMAT_VERSION,
        "this rustdoc writes JSON format {format_version}, not {FORMAT_VERSION}. Use the toolchain of \
         `rust-version`, or set rustdoc-types to 0.{format_version} in xtask/Cargo.toml"
    );
    Ok(serde_json::from_str(json)?)
}

fn name_of(home: &Crate) -> Option<&String> {
    home.index.get(&home.root)?.name.as_ref()
}

/// An item, with the crate in which its IDs have meaning.
#[derive(Clone, Copy)]
struct Found<'a> {
    home: &'a Crate,
    item: &'a Item,
}

/// The path at which an item is defined, which may lead through private modules.
type Definition<'a> = &'a [String];

#[derive(Default)]
struct Walk<'a> {
    crates: &'a [Crate],
    surface: Surface,
    /// The public paths of each trait.
    trait_paths: BTreeMap<Definition<'a>, Vec<String>>,
    /// A type's public path, and a trait that it implements.
    implementations: Vec<(String, Definition<'a>)>,
    /// The modules that are being listed. Re-exports can form a cycle.
    open_modules: Vec<&'a Item>,
}

impl<'a> Walk<'a> {
    /// Finds an item of `home`, or of another of the listed crates.
    fn find(&self, home: &'a Crate, id: &Id) -> Option<Found<'a>> {
        if let Some(item) = home.index.get(id).filter(|item| item.crate_id == 0) {
            return Some(Found { home, item });
        }
        let wanted = home.paths.get(id)?;
        let home = self.crates.iter().find(|other| name_of(other) == wanted.path.first())?;
        let (id, _) = home
            .paths
            .iter()
            .find(|(_, other)| other.path == wanted.path && other.kind == wanted.kind)?;
        Some(Found { home, item: home.index.get(id)? })
    }

    fn state(&mut self, path: &str, fact: &str) {
        self.surface.facts.insert(format!("{path} {fact}"));
    }

    fn item(&mut self, found @ Found { home, item }: Found<'a>, path: &str) {
        match &item.inner {
            ItemEnum::Module(_) => {
                self.state(path, "is a module");
                self.contents(found, path);
            }
            ItemEnum::Struct(definition) => {
                self.state(path, "is a struct");
                match &definition.kind {
                    StructKind::Unit => self.closed_members(found, path, &[], false),
                    StructKind::Tuple(fields) => self.tuple_fields(found, path, fields),
                    StructKind::Plain { fields, has_stripped_fields } => {
                        self.closed_members(found, path, fields, *has_stripped_fields);
                    }
                }
                self.impls(home, path, &definition.impls);
            }
            ItemEnum::Enum(definition) => {
                self.state(path, "is an enum");
                self.closed_members(
                    found,
                    path,
                    &definition.variants,
                    definition.has_stripped_variants,
                );
                self.impls(home, path, &definition.impls);
            }
            ItemEnum::Variant(variant) => {
                self.state(path, "is a variant");
                match &variant.kind {
                    VariantKind::Plain => self.closed_members(found, path, &[], false),
                    VariantKind::Tuple(fields) => self.tuple_fields(found, path, fields),
                    VariantKind::Struct { fields, has_stripped_fields } => {
                        self.closed_members(found, path, fields, *has_stripped_fields);
                    }
                }
            }
            ItemEnum::Trait(definition) => {
                self.state(path, "is a trait");
                if definition.is_dyn_compatible {
                    self.state(path, "is dyn-compatible");
                }
                let members = self.members(home, path, &definition.items);
                let required = members.into_iter().filter(|member| lacks_default(member));
                self.surface.required.insert(
                    path.to_owned(),
                    required.filter_map(|member| member.name.clone()).collect(),
                );
                if let Some(summary) = home.paths.get(&item.id) {
                    self.trait_paths.entry(&summary.path).or_default().push(path.to_owned());
                }
            }
            ItemEnum::TypeAlias(alias) => match &alias.type_ {
                Type::ResolvedPath(target) if let Some(target) = self.find(home, &target.id) => {
                    self.item(target, path)
                }
                _ => self.state(path, "is a type"),
            },
            ItemEnum::Function(function) => {
                self.state(path, &format!("is a function of arity {}", function.sig.inputs.len()));
                if function.header.is_const {
                    self.state(path, "is const");
                }
            }
            ItemEnum::StructField(_) => self.state(path, "is a field"),
            ItemEnum::Constant { .. } | ItemEnum::AssocConst { .. } => {
                self.state(path, "is a constant")
            }
            _ => self.state(path, "exists"),
        }
    }

    /// Lists the names that a module, or a glob import of a module or an enum, puts under `path`.
    fn contents(&mut self, Found { home, item }: Found<'a>, path: &str) {
        let ids = match &item.inner {
            ItemEnum::Module(module) => &module.items,
            ItemEnum::Enum(definition) => &definition.variants,
            _ => return,
        };
        if self.open_modules.iter().any(|open| std::ptr::eq(*open, item)) {
            return;
        }
        self.open_modules.push(item);
        for child in self.members(home, path, ids) {
            let ItemEnum::Use(import) = &child.inner else { continue };
            let name = format!("{path}::{}", import.name);
            match import.id.and_then(|id| self.find(home, &id)) {
                Some(target) if import.is_glob => self.contents(target, path),
                Some(target) => self.item(target, &name),
                None => self.state(&name, "is re-exported from another project"),
            }
        }
        self.open_modules.pop();
    }

    /// Lists the named items among `ids` under `path`, and returns all of them.
    fn members(&mut self, home: &'a Crate, path: &str, ids: &[Id]) -> Vec<&'a Item> {
        let items = Vec::from_iter(ids.iter().filter_map(|id| home.index.get(id)));
        for &item in &items {
            if let Some(name) = &item.name {
                self.item(Found { home, item }, &format!("{path}::{name}"));
            }
        }
        items
    }

    /// Lists fields or variants. If outside code can name them all, then no more may be added.
    fn closed_members(
        &mut self,
        Found { home, item }: Found<'a>,
        path: &str,
        ids: &[Id],
        has_private: bool,
    ) {
        let members = self.members(home, path, ids);
        if !has_private && !item.attrs.contains(&Attribute::NonExhaustive) {
            self.state(path, "is exhaustive");
            let names = members.iter().filter_map(|member| member.name.clone());
            self.surface.required.insert(path.to_owned(), names.collect());
        }
    }

    fn tuple_fields(&mut self, found: Found<'a>, path: &str, fields: &[Option<Id>]) {
        let public = Vec::from_iter(fields.iter().flatten().copied());
        self.closed_members(found, path, &public, public.len() < fields.len());
    }

    fn impls(&mut self, home: &'a Crate, path: &str, ids: &[Id]) {
        for item in ids.iter().filter_map(|id| home.index.get(id)) {
            let ItemEnum::Impl(block) = &item.inner else { continue };
            let Some(implemented) = &block.trait_ else {
                self.members(home, path, &block.items);
                continue;
            };
            if block.blanket_impl.is_none()
                && !block.is_negative
                && let Some(summary) = home.paths.get(&implemented.id)
                && !summary.path.last().is_some_and(|name| UNSTABLE_TRAITS.contains(&name.as_str()))
            {
                self.implementations.push((path.to_owned(), &summary.path));
            }
        }
    }
}

fn lacks_default(member: &Item) -> bool {
    match &member.inner {
        ItemEnum::Function(function) => !function.has_body,
        ItemEnum::AssocConst { value, .. } => value.is_none(),
        ItemEnum::AssocType { type_, .. } => type_.is_none(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::api::RUSTDOC_JSON_FLAGS;

    const RELEASED: &str = "
        mod inner {
            #[derive(Clone)]
            pub struct Disk { pub size: u8 }
            impl Disk { pub fn sync(&self) {} }
        }
        pub use inner::Disk;
        pub enum Fault { Torn(u8), Lost }
        pub trait Check { fn check(&self); }
        pub trait Device {}
        impl Device for Disk {}";

    fn surface(source: &str) -> Surface {
        let scratch = tempfile::tempdir().unwrap();
        std::fs::write(scratch.path().join("a.rs"), source).unwrap();
        let mut rustdoc = Command::new("rustdoc");
        rustdoc.args(["a.rs", "--edition=2024", "-o", "-"]).args(RUSTDOC_JSON_FLAGS.split(' '));
        rustdoc.current_dir(scratch.path()).env("RUSTC_BOOTSTRAP", "1");
        let json = String::from_utf8(crate::process::stdout(&mut rustdoc).unwrap()).unwrap();
        Surface::from_rustdoc(&[json]).unwrap()
    }

    #[test]
    #[ignore = "it needs the rustdoc of `rust-version`, so `.ci/full api` runs it"]
    fn each_kind_of_break_is_named() {
        let released = surface(RELEASED);
        for (from, to, expected) in [
            ("pub use", "use", "no longer true: a::Disk is a struct"),
            ("pub fn sync", "fn sync", "no longer true: a::Disk::sync is a function of arity 1"),
            (
                "sync(&self",
                "sync(&self, _: u8",
                "no longer true: a::Disk::sync is a function of arity 1",
            ),
            ("pub size", "size", "no longer true: a::Disk::size is a field"),
            ("size: u8", "size: u8, used: u8", "no longer true: a::Disk is exhaustive"),
            ("size: u8", "size: *const u8", "no longer true: a::Disk implements Send"),
            ("#[derive(Clone)]", "", "no longer true: a::Disk implements Clone"),
            ("Device for Disk", "Device for u8", "no longer true: a::Disk implements a::Device"),
            (", Lost", "", "no longer true: a::Fault::Lost is a variant"),
            (", Lost", ", Lost, Late", "users of a::Fault must now name Late"),
            (
                "check(&self);",
                "check(&self); fn end(&self);",
                "users of a::Check must now name end",
            ),
        ] {
            let breaks = released.breaks_in(&surface(&RELEASED.replace(from, to)));
            assert!(
                breaks.iter().any(|found| found == expected),
                "{expected} is not in {breaks:?}"
            );
        }
    }

    #[test]
    #[ignore = "it needs the rustdoc of `rust-version`, so `.ci/full api` runs it"]
    fn additions_and_renames_that_keep_the_old_path_pass() {
        let renamed = RELEASED
            .replace("Disk", "Drive")
            .replace("Device", "Medium")
            .replace("check(&self);", "check(&self); fn end(&self) {}");
        let current = format!(
            "pub mod moved {{ {renamed} }}
            pub use moved::{{Medium as Device, *}};
            #[doc(hidden)] pub type Disk = Drive;"
        );
        assert_eq!(surface(RELEASED).breaks_in(&surface(&current)), [""; 0]);
    }
}
