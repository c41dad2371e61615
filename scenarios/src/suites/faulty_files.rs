//! Where each planted bug is. Only `score` reads this, to grade the suspects.

use crashlab_core::wal::{OLD_WRITER_NOT_FENCED, broker, local};
use crashlab_core::{binlog, capture, redo, region, scheduler, sink};
use crashlab_env::Bug;

pub const FAULTY_FILES: &[(Bug, &str)] = &[
    (local::ACK_BEFORE_SYNC, "core/src/wal/local/group.rs"),
    (local::DIR_SYNC_MISSING, "core/src/wal/local/segments.rs"),
    (local::NO_CHECKSUM, "core/src/wal/local/recovery.rs"),
    (local::NO_CHECKSUM, "core/src/wal/local/scan.rs"),
    (local::APPEND_AFTER_TORN_TAIL, "core/src/wal/local/recovery.rs"),
    (local::RETRY_AFTER_FAILED_SYNC, "core/src/wal/local/writer.rs"),
    (broker::PRUNE_BY_UNSAVED_MARK, "core/src/wal/broker/topic.rs"),
    (OLD_WRITER_NOT_FENCED, "core/src/wal/object/uploader.rs"),
    (OLD_WRITER_NOT_FENCED, "core/src/wal/broker/mod.rs"),
    (region::BARRIER_SKIPPED, "core/src/region/open_region.rs"),
    (region::MARK_COVERS_UNAPPLIED_WRITE, "core/src/region/open_region.rs"),
    (region::MANIFEST_RENAMED_UNSYNCED, "core/src/region/directory.rs"),
    (region::HISTORY_CHECK_SKIPPED, "core/src/region/open_region.rs"),
    (region::HISTORY_CHECK_SKIPPED, "core/src/region/lifecycle.rs"),
    (redo::ROTATE_ERROR_SWALLOWED, "core/src/redo/writer.rs"),
    (redo::DIR_SYNC_MISSING, "core/src/redo/writer.rs"),
    (redo::SEALED_NAME_TOO_LOW, "core/src/redo/writer.rs"),
    (redo::FLUSH_OVERTAKES_ROWS, "core/src/redo/log.rs"),
    (redo::CANCELLED_FLUSH_SUCCEEDS, "core/src/redo/log.rs"),
    (sink::DEFRAGMENTER_BYPASSED, "core/src/sink/pipeline.rs"),
    (sink::UPLOAD_HAS_NO_DEADLINE, "core/src/sink/worker.rs"),
    (sink::OVERWRITES_DATA_FILE, "core/src/sink/worker.rs"),
    (sink::DROPPED_ROWS_ADVANCE_CHECKPOINT, "core/src/sink/table.rs"),
    (sink::CLOSE_WAITS_ON_DEAD_BACKEND, "core/src/sink/table.rs"),
    (scheduler::UNKNOWN_MOVE_BLOCKS_QUEUE, "core/src/scheduler/mod.rs"),
    (scheduler::WATERMARK_IGNORES_UNPLACED_TABLE, "core/src/scheduler/mod.rs"),
    (scheduler::CLEANUP_OF_VANISHED_CAPTURE, "core/src/scheduler/patch.rs"),
    (capture::SINK_AHEAD_OF_META, "core/src/capture/owner.rs"),
    (capture::REMOVAL_CONFIRMED_BEFORE_DRAIN, "core/src/capture/processor.rs"),
    (capture::ZOMBIE_OWNER, "core/src/capture/session.rs"),
    (binlog::NODES_WITHOUT_TASK, "core/src/binlog/reader/mod.rs"),
    (binlog::NODE_LIST_CACHED, "core/src/binlog/reader/task.rs"),
    (binlog::CONFIRMS_BEFORE_DURABLE, "core/src/binlog/reader/task.rs"),
];
