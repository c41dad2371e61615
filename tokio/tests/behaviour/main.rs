//! What tokio documents, as one suite that runs three times: on tokio itself, in a simulation, and through
//! this crate outside a simulation.
#![allow(clippy::unwrap_used, clippy::duplicate_mod)]

/// Makes a module that holds the whole suite, for one crate and one way of running a test.
macro_rules! suite {
    ($name:ident, $tokio:ident, $run:path) => {
        #[path = "."]
        mod $name {
            use ::$tokio as tokio;
            use $run as run;

            mod files;
            mod sockets;
            mod tasks;
            mod timers;
        }
    };
}

/// Makes a test of each async function. It is given an empty folder.
macro_rules! cases {
    ($(async fn $name:ident($($folder:ident)?) $body:block)*) => {$(
        #[test]
        fn $name() {
            super::run(|_folder| async move {
                $(let $folder = _folder;)?
                $body
            });
        }
    )*};
}

suite!(real, tokio, crate::for_real);
suite!(simulated, crashlab_tokio, crate::in_a_simulation);
suite!(outside, crashlab_tokio, crate::for_real);

use std::path::PathBuf;

fn for_real<F: Future<Output = ()>>(case: fn(PathBuf) -> F) {
    let folder = tempfile::tempdir().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(case(folder.path().to_owned()));
}

fn in_a_simulation<F: Future<Output = ()> + Send + 'static>(case: fn(PathBuf) -> F) {
    for seed in 0..24 {
        let script = crashlab_sim::Script::new(seed).tokio();
        let ended = script
            .run(move |world| async move { world.node("node").run(|_| case("/".into())).await });
        assert_eq!(ended, Ok(Ok(())), "with seed {seed}");
    }
}
