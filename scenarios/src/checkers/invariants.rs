//! The name and the promise of each invariant.

use crate::prelude::*;

pub const ACKED_DURABLE: Invariant =
    Invariant::new("acked-durable", "What was acknowledged as durable is there after any crash");
pub const NO_PHANTOM: Invariant = Invariant::new(
    "no-phantom",
    "Only whole transactions that were written are read; damage is an error, never wrong data",
);
pub const RECOVERABLE: Invariant =
    Invariant::new("recoverable", "After crashes alone, everything opens again");
pub const DURABILITY_BARRIER: Invariant = Invariant::new(
    "durability-barrier",
    "A manifest's watermark never names an entry that a crash could take from the log",
);
pub const IDS_INCREASE: Invariant =
    Invariant::new("ids-increase", "A durable entry id is never issued again");
pub const WATERMARK_MONOTONIC: Invariant =
    Invariant::new("watermark-monotonic", "No published watermark goes back");
pub const WATERMARK_ORDER: Invariant =
    Invariant::new("watermark-order", "checkpoint <= resolved <= the source's resolved ts");
pub const CHECKPOINT_COVERED: Invariant = Invariant::new(
    "checkpoint-covered",
    "Every row at or below the checkpoint is in the sink's storage",
);
pub const REDO_COVERS_WATERMARK: Invariant = Invariant::new(
    "redo-covers-watermark",
    "Every row in (checkpoint, resolved] is in durable redo, and applying it gives the source at resolved",
);
pub const TABLE_ORDER: Invariant = Invariant::new(
    "table-order",
    "A consumer sees each table's changes in commit order, without a gap",
);
pub const FILES_IMMUTABLE: Invariant =
    Invariant::new("files-immutable", "A data object never changes once it is visible");
pub const SINGLE_WRITER: Invariant = Invariant::new(
    "single-writer",
    "No two captures with live leases write one table at once, and only the owner changes the schedule",
);
pub const SLOT_SAFE: Invariant = Invariant::new(
    "slot-safe",
    "The source never drops a record that an unexpired slot needs, and a slot never passes an undelivered one",
);
pub const DAMAGE_NOTICED: Invariant = Invariant::new(
    "damage-noticed",
    "State that is missing, older, cut short or another installation's gives an error or the right rows",
);
pub const HISTORY_INTACT: Invariant =
    Invariant::new("history-intact", "A region refuses to open on a log that lost its history");
