//! Checks that the public API of the released commit still holds in the working tree.
//!
//! There are two checks. Every item that rustdoc lists for the released libraries must still be
//! there, which covers items that nothing here uses. And the released scenarios, program and
//! examples must compile unchanged against today's libraries, which covers the types in the
//! signatures that they use.

mod surface;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use toml::{Table, Value};

use self::surface::Surface;
use crate::workspace::extract_commit;
use crate::{RELEASED, process, read, root, write};

/// The folders of the libraries that the released code is compiled against.
const LIBRARY_DIRS: [&str; 4] = ["env", "core", "sim", "real"];
/// The packages whose items are compared.
const PACKAGES: [&str; 5] =
    ["crashlab-env", "crashlab-core", "crashlab-sim", "crashlab-real", "crashlab"];
const EXAMPLE_WORKSPACES: [&str; 2] = ["examples", "examples/redb-4.2"];
const RUSTDOC_JSON_FLAGS: &str = "-Z unstable-options --output-format json --document-hidden-items";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The released commit
    #[arg(long, value_name = "COMMIT", default_value = RELEASED)]
    against: String,
    /// Include the etcd, Kafka and S3 clients, which need `protoc`
    #[arg(long)]
    all_features: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let work = root().join("target/api");
    let mut rev_parse = Command::new("git");
    rev_parse.args([
        "rev-parse",
        "--verify",
        "--end-of-options",
        &format!("{}^{{commit}}", args.against),
    ]);
    let commit = process::stdout(rev_parse.current_dir(root()))
        .with_context(|| format!("cannot find {}, which a shallow clone may lack", args.against))?;
    let commit = String::from_utf8(commit)?.trim().to_owned();
    let check = Check { args, commit, work };
    check.items_remain()?;
    check.users_compile()?;
    println!("the public API of {} holds", args.against);
    Ok(())
}

struct Check<'a> {
    args: &'a Args,
    commit: String,
    work: PathBuf,
}

impl Check<'_> {
    fn items_remain(&self) -> Result<()> {
        let tree = self.work.join("released");
        extract_commit(&self.commit, &tree, &["."])?;
        // Cargo tells a workspace's packages apart by their relative paths, and judges freshness by
        // time. In a shared target folder it would take one tree's build for the other's.
        let released = self.document(&tree, &self.work.join(format!("target-{}", self.commit)))?;
        let current = self.document(root(), &self.work.join("target"))?;
        let breaks = released.breaks_in(&current);
        ensure!(
            breaks.is_empty(),
            "the API of {} is broken:\n  {}",
            self.args.against,
            breaks.join("\n  ")
        );
        println!("all {} released items and properties are still there", released.len());
        Ok(())
    }

    fn document(&self, tree: &Path, target: &Path) -> Result<Surface> {
        let mut cargo = self.cargo("doc", tree, target);
        cargo
            .args(["--lib", "--no-deps", "--locked"])
            .args(PACKAGES.iter().flat_map(|name| ["-p", name]));
        cargo
            .env("RUSTDOCFLAGS", format!("--cfg madsim --cfg tokio_unstable {RUSTDOC_JSON_FLAGS}"));
        process::succeed(&mut cargo)?;
        let json = |name: &String| read(&target.join(format!("doc/{name}.json")));
        Surface::from_rustdoc(&crate_names().iter().map(json).collect::<Result<Vec<_>>>()?)
    }

    /// Only the dependency paths in the workspaces' root manifests are edited.
    fn users_compile(&self) -> Result<()> {
        // The packages sit one folder down, so that cargo does not take them for today's.
        let workspace = self.work.join("users");
        let released = workspace.join(&self.commit);
        extract_commit(&self.commit, &released, &["Cargo.toml", "scenarios", "cdc", "examples"])?;
        let mut manifest = redirect(&read(&released.join("Cargo.toml"))?, root())?;
        std::fs::remove_file(released.join("Cargo.toml"))?;
        let table = manifest.get_mut("workspace").and_then(Value::as_table_mut);
        let table = table.context("the released manifest has no workspace")?;
        let path = |dir| format!("{}/{dir}", self.commit);
        table.insert("members".to_owned(), vec![path("scenarios"), path("cdc")].into());
        table.insert("exclude".to_owned(), vec![path("examples")].into());
        write(&workspace.join("Cargo.toml"), manifest.to_string())?;
        write(&workspace.join("Cargo.lock"), read(&root().join("Cargo.lock"))?)?;

        let target = self.work.join("target");
        process::succeed(self.cargo("check", &workspace, &target).arg("--workspace"))
            .context("the released scenarios or program no longer compile")?;
        for dir in EXAMPLE_WORKSPACES {
            let manifest = released.join(dir).join("Cargo.toml");
            write(&manifest, redirect(&read(&manifest)?, root())?.to_string())?;
            let mut cargo = self.cargo("check", &released.join(dir), &target);
            process::succeed(cargo.args(["--workspace", "--all-targets"]))
                .with_context(|| format!("the released code in {dir} no longer compiles"))?;
        }
        Ok(())
    }

    fn cargo(&self, subcommand: &str, dir: &Path, target: &Path) -> Command {
        let mut cargo = Command::new("cargo");
        cargo.arg(subcommand).args(self.args.all_features.then_some("--all-features"));
        // Nothing here is run but macros and build scripts, which the released profile optimises.
        cargo.args(["--config", r#"profile.dev.package."*".opt-level=0"#]);
        // rustdoc's JSON is unstable, and this lets a stable toolchain write it for these crates.
        // Every command gets it, because some build scripts run again when it changes.
        cargo.env("RUSTC_BOOTSTRAP", crate_names().join(","));
        cargo.current_dir(dir).env("CARGO_TARGET_DIR", target);
        cargo
    }
}

fn crate_names() -> [String; PACKAGES.len()] {
    PACKAGES.map(|package| package.replace('-', "_"))
}

/// Points a manifest's dependencies on the libraries at those under `root`, whatever their version.
fn redirect(manifest: &str, root: &Path) -> Result<Table> {
    fn visit(table: &mut Table, root: &Path) -> usize {
        let mut redirected = 0;
        for (name, value) in table.iter_mut() {
            let Some(inner) = value.as_table_mut() else { continue };
            match name.strip_prefix("crashlab-").filter(|dir| LIBRARY_DIRS.contains(dir)) {
                Some(dir) if inner.contains_key("path") => {
                    inner.insert("path".to_owned(), root.join(dir).display().to_string().into());
                    inner.remove("version");
                    redirected += 1;
                }
                _ => redirected += visit(inner, root),
            }
        }
        redirected
    }
    let mut manifest: Table = manifest.parse()?;
    ensure!(visit(&mut manifest, root) > 0, "a released manifest names none of the libraries");
    Ok(manifest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_libraries_are_redirected() {
        let released = r#"
            workspace.dependencies.crashlab-env = { path = "env", version = "0.1.0" }
            dev-dependencies.crashlab-sim = { path = "../../sim", features = ["a"] }
            dev-dependencies.other = { path = "sim", version = "1" }"#;
        let expected = r#"
            workspace.dependencies.crashlab-env = { path = "/new/env" }
            dev-dependencies.crashlab-sim = { path = "/new/sim", features = ["a"] }
            dev-dependencies.other = { path = "sim", version = "1" }"#;
        assert_eq!(redirect(released, Path::new("/new")).unwrap(), expected.parse().unwrap());
        assert!(redirect("[dependencies]\nother = \"1\"", Path::new("/new")).is_err());
    }
}
