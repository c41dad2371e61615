//! What a simulation adds to tokio: faults, a random order, reports of escapes, and the short form.
#![allow(clippy::unwrap_used)]

mod escapes;
mod faults;
mod short_form;

use crashlab_sim::{Script, Violation, World};

fn script<F>(
    seed: u32,
    body: impl FnOnce(World) -> F + Send + 'static,
) -> Result<F::Output, Violation>
where
    F: Future<Output: Send> + Send + 'static,
{
    Script::new(seed).tokio().run(body)
}

/// Runs `main` on a node.
fn on_a_node<F>(
    seed: u32,
    main: impl FnOnce() -> F + Send + 'static,
) -> Result<F::Output, Violation>
where
    F: Future<Output: Send> + Send + 'static,
{
    script(seed, |world| async move { world.node("node").run(|_| main()).await.unwrap() })
}
