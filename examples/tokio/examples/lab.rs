//! The test's simulation with crashlab's command line, for long searches on all cores.

#[path = "../tests/simulation.rs"]
mod test;

fn main() -> std::process::ExitCode {
    test::simulation().suite().main()
}
