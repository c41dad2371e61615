//! Records the compiler's version, which saved cases carry.

fn main() {
    let rustc = std::env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    let output = std::process::Command::new(rustc).arg("--version").output();
    let version = output.ok().and_then(|output| String::from_utf8(output.stdout).ok());
    let version = version.as_deref().map_or("unknown", str::trim);
    println!("cargo::rustc-env=CRASHLAB_TOOLCHAIN={version}");
    println!("cargo::rerun-if-changed=build.rs");
}
