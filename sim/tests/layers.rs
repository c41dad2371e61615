//! The top-level modules of both harness crates form layers: none imports one that imports it.
#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// The code of a file, or of every file in a folder, without its comments.
fn code(path: &Path) -> String {
    match path.read_dir() {
        Ok(entries) => entries.map(|entry| code(&entry.unwrap().path())).collect(),
        Err(_) => {
            let text = std::fs::read_to_string(path).unwrap();
            text.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//")).collect()
        }
    }
}

/// The first name of each path that follows `prefix`, whether alone or in braces.
fn names_after<'a>(code: &'a str, prefix: &str) -> BTreeSet<&'a str> {
    let first =
        |path: &'a str| path.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next();
    let paths = code.split(prefix).skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group.split(';').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths.filter_map(first).collect()
}

/// The modules that are left once those that import no other have been taken away, again and again.
fn tangled(source: &Path) -> Vec<String> {
    let root = code(&source.join("lib.rs"));
    let paths = source.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut modules: BTreeMap<String, String> = paths
        .map(|path| (path.file_stem().unwrap().to_str().unwrap().into(), code(&path)))
        .collect();
    modules.retain(|name, _| name != "lib" && name != "main");
    assert!(modules.len() >= 5, "{modules:?}");
    let imports = |code: &str, module: &str| {
        let (used, exported) =
            (names_after(code, "crate::"), names_after(&root, &format!("{module}::")));
        used.contains(module) || !used.is_disjoint(&exported)
    };
    while let Some(lowest) = (modules.iter())
        .find(|(name, code)| modules.keys().all(|other| other == *name || !imports(code, other)))
        .map(|(name, _)| name.clone())
    {
        modules.remove(&lowest);
    }
    modules.into_keys().collect()
}

#[test]
fn no_two_modules_import_each_other() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    for source in ["sim/src", "scenarios/src"] {
        assert_eq!(tangled(&workspace.join(source)), [""; 0], "in {source}");
    }
}

#[test]
fn a_cycle_through_a_re_export_is_noticed() {
    let dir = tempfile::tempdir().unwrap();
    let files = [
        ("lib", "pub use a::{Other, Thing};"),
        ("a", "use crate::b::X;"),
        ("b", "use crate::{Thing};"),
    ];
    for (name, text) in files.into_iter().chain([("c", ""), ("d", ""), ("e", "use crate::d;")]) {
        std::fs::write(dir.path().join(format!("{name}.rs")), text).unwrap();
    }
    assert_eq!(tangled(dir.path()), ["a", "b"]);
}
