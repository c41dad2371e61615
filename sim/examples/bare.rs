//! The command line with no scenario. That leaves `exec` and `replay`, and builds in a fraction of the
//! time, with no compiler flag.

fn main() -> std::process::ExitCode {
    crashlab_sim::Suite::new("crashlab", env!("CARGO_PKG_VERSION")).main()
}
