//! The promises that the scenarios check.

use crashlab_sim::Invariant;

pub(crate) const ACKED_DURABLE: Invariant =
    Invariant::new("acked-durable", "What was acknowledged as durable is there after any crash");
pub(crate) const NO_PHANTOM: Invariant = Invariant::new(
    "no-phantom",
    "Only whole transactions that were written are read; damage is an error, never wrong data",
);
pub(crate) const RECOVERABLE: Invariant =
    Invariant::new("recoverable", "After crashes alone, everything opens again");
pub(crate) const DURABILITY_BARRIER: Invariant = Invariant::new(
    "durability-barrier",
    "A manifest's watermark never names an entry that a crash could take from the log",
);
pub(crate) const IDS_INCREASE: Invariant =
    Invariant::new("ids-increase", "A durable entry id is never issued again");
pub(crate) const WATERMARK_MONOTONIC: Invariant =
    Invariant::new("watermark-monotonic", "No published watermark goes back");
