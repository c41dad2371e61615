//! The `crashlab` program.

/// This allocator lets scenarios bound the memory of a node at rest.
#[cfg(feature = "scenarios")]
#[global_allocator]
static ALLOCATOR: crashlab_sim::CountingAllocator = crashlab_sim::CountingAllocator;

fn main() -> std::process::ExitCode {
    #[cfg(feature = "scenarios")]
    let suite = crashlab::suite();
    #[cfg(not(feature = "scenarios"))]
    let suite = crashlab_sim::Suite::new("crashlab", env!("CRASHLAB_BUILD"));
    suite.main()
}
