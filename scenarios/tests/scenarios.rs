//! Each scenario's saved cases, a fixed range of its seeds, and its planted bugs.

#[global_allocator]
static ALLOCATOR: crashlab_sim::CountingAllocator = crashlab_sim::CountingAllocator;

#[test]
fn wal() {
    crashlab::suite().test("wal");
}

#[test]
fn redo() {
    crashlab::suite().test("redo");
}

#[test]
fn sink() {
    crashlab::suite().test("sink");
}

#[test]
fn scheduler() {
    crashlab::suite().test("scheduler");
}

#[test]
fn binlog() {
    crashlab::suite().test("binlog");
}

#[test]
fn pipeline() {
    crashlab::suite().test("pipeline");
}

#[test]
fn local() {
    crashlab::suite().test("local");
}

#[test]
fn wal_shared() {
    crashlab::suite().test("wal-shared");
}
