//! What a run can be told to do at one of its events.

use crashlab_disk::random::{Rng, mix};
use crashlab_harness::record::Stack;
use crashlab_harness::run::Intervention;

use crate::{State, World};

/// A new schedule skips up to this many of the executor's random numbers.
const SKIPPED_MAX: u64 = 61;

impl World {
    /// Acts if the latest event is the one that the run's options name.
    pub(crate) fn intervene_if_asked(&self, state: &mut State) {
        match self.0.setup.options.at_event {
            Some((number, intervention)) if number == state.record.count => {
                self.intervene(state, intervention)
            }
            _ => {}
        }
    }

    #[cold]
    fn intervene(&self, state: &mut State, intervention: Intervention) {
        match intervention {
            Intervention::Stop => {
                if let Some(event) = state.record.events.last_mut() {
                    event.origin = event.origin.clone().with(Some(Stack::capture()));
                }
                state.snapshot = Some(self.describe(state));
                self.end();
            }
            // SAFETY: the call takes only an integer.
            #[allow(unsafe_code, reason = "only a signal stops a debugger")]
            Intervention::Break => _ = unsafe { libc::raise(libc::SIGTRAP) },
            Intervention::Reschedule(salt) => {
                for node in &mut state.nodes {
                    node.seed = mix(node.seed, salt);
                    node.rng = Rng::new(node.seed);
                    if let Some(process) = &node.process {
                        *process.rng.lock() = Rng::new(mix(node.seed, node.boots));
                    }
                }
                self.0.engine.skip_random(1 + salt % SKIPPED_MAX);
            }
        }
    }
}
