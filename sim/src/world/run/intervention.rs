//! What a run can be told to do at one of its events.

use super::Intervention;
use crate::random::{Rng, mix};
use crate::world::record::Stack;
use crate::world::{State, World};

/// A new schedule skips up to this many of the executor's random numbers.
const SKIPPED_MAX: u64 = 61;

impl World {
    /// Acts if the latest event is the one that the run's options name.
    pub(in crate::world) fn intervene_if_asked(&self, state: &mut State) {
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
                state.snapshot = Some(state.describe(self.now()));
                self.end();
            }
            // The signal is a valid one, so this cannot fail.
            // Only the command line asks for this.
            Intervention::Break => {
                #[cfg(feature = "cli")]
                drop(signal_hook::low_level::raise(libc::SIGTRAP));
            }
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
