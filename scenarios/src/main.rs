//! The `crashlab` program.

fn main() -> std::process::ExitCode {
    crashlab::suite().main()
}
