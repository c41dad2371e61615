//! Sets up the interception of the C library.

use std::env::{var, var_os};
use std::path::PathBuf;

/// madsim defines these two functions for the whole program. An assignment in a linker script is the one
/// way to put ours in their place, and a script that is named as a library reaches every dependent crate.
const LINKER_SCRIPT: &str =
    "clock_gettime = crashlab_clock_gettime;\npthread_attr_init = crashlab_pthread_attr_init;\n";

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(intercepts)");
    let has =
        |name: &str, value: &str| var(format!("CARGO_CFG_{name}")).is_ok_and(|set| set == value);
    if has("MADSIM", "")
        && has("TOKIO_UNSTABLE", "")
        && has("TARGET_OS", "linux")
        && has("TARGET_ENV", "gnu")
    {
        let folder = PathBuf::from(var_os("OUT_DIR").unwrap_or_default());
        std::fs::write(folder.join("crashlab.ld"), LINKER_SCRIPT)?;
        println!("cargo::rustc-cfg=intercepts");
        println!("cargo::rustc-link-search=native={}", folder.display());
        println!("cargo::rustc-link-lib=dylib:+verbatim=crashlab.ld");
    }
    Ok(())
}
