//! The `crashlab` program.

/// It lets scenarios bound the memory of a node at rest.
#[global_allocator]
static ALLOCATOR: crashlab_sim::CountingAllocator = crashlab_sim::CountingAllocator;

fn main() -> std::process::ExitCode {
    crashlab::suite().main()
}
