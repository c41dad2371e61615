//! The `crashlab` program, as a user runs it.
#![allow(clippy::unwrap_used)]

mod campaigns;
mod cases;
mod explanations;
mod input;
mod output;
mod search;

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

const PROGRAM: &str = env!("CARGO_BIN_EXE_crashlab");

/// An empty working directory.
struct Shell(TempDir);

struct Ran {
    status: i32,
    out: String,
    errors: String,
}

impl Shell {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn dir(&self) -> &Path {
        self.0.path()
    }

    /// Runs a shell line, with the program on its path as `crashlab`.
    fn line(&self, line: &str) -> Ran {
        let path = format!(
            "{}:{}",
            Path::new(PROGRAM).parent().unwrap().display(),
            std::env::var("PATH").unwrap()
        );
        let mut shell = Command::new("sh");
        let output = shell
            .args(["-c", line])
            .current_dir(self.dir())
            .env("PATH", path)
            .env_remove("CARGO")
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran {
            status: output.status.code().unwrap(),
            out: text(output.stdout),
            errors: text(output.stderr),
        }
    }

    fn run(&self, arguments: &str) -> Ran {
        self.line(&format!("crashlab {arguments}"))
    }

    /// The JSON output of a command that must exit with `status`.
    fn json(&self, status: i32, arguments: &str) -> Value {
        let ran = self.run(&format!("{arguments} --json"));
        assert_eq!(ran.status, status, "{arguments}: {}{}", ran.out, ran.errors);
        serde_json::from_str(&ran.out).unwrap()
    }

    /// Asserts that a command exits with 2 and names the cause.
    fn refuses(&self, arguments: &str, cause: &str) {
        let ran = self.run(arguments);
        assert_eq!((ran.status, &*ran.out), (2, ""), "{arguments}: {}", ran.errors);
        assert!(ran.errors.contains(cause), "{arguments}: {}", ran.errors);
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// A file of the workspace.
fn workspace(path: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}
