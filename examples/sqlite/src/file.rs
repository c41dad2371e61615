//! SQLite's calls on one open file.

use std::ffi::{c_int, c_void};
use std::io;

use crashlab_sim::disk::{DiskFile, Mount, SECTOR};
use rusqlite::ffi;

type Slot = *mut ffi::sqlite3_file;

#[repr(C)]
pub(crate) struct File {
    base: ffi::sqlite3_file,
    file: DiskFile,
    /// Its disk, until the directory that holds it has been synced.
    unsynced_name: Option<Mount>,
}

impl File {
    pub(crate) fn new(file: DiskFile, unsynced_name: Option<Mount>) -> Self {
        Self { base: ffi::sqlite3_file { pMethods: &METHODS }, file, unsynced_name }
    }
}

static METHODS: ffi::sqlite3_io_methods = ffi::sqlite3_io_methods {
    iVersion: 1,
    xClose: Some(close),
    xRead: Some(read),
    xWrite: Some(write),
    xTruncate: Some(truncate),
    xSync: Some(sync),
    xFileSize: Some(size),
    xLock: Some(lock),
    xUnlock: Some(lock),
    xCheckReservedLock: Some(is_reserved),
    xFileControl: Some(control),
    xSectorSize: Some(sector_size),
    xDeviceCharacteristics: Some(characteristics),
    xShmMap: None,
    xShmLock: None,
    xShmBarrier: None,
    xShmUnmap: None,
    xFetch: None,
    xUnfetch: None,
};

/// # Safety
///
/// SQLite passes each method a slot that `open` has filled, and one call at a time.
unsafe fn opened<'a>(slot: Slot) -> &'a mut File {
    unsafe { &mut *slot.cast() }
}

fn code(result: io::Result<()>, failure: c_int) -> c_int {
    if result.is_ok() { ffi::SQLITE_OK } else { failure }
}

unsafe extern "C" fn close(slot: Slot) -> c_int {
    // SAFETY: SQLite does not use the slot again.
    unsafe { slot.cast::<File>().drop_in_place() };
    ffi::SQLITE_OK
}

unsafe extern "C" fn read(slot: Slot, out: *mut c_void, len: c_int, offset: i64) -> c_int {
    // SAFETY: `out` has `len` bytes, and no more than that were read.
    unsafe {
        let Ok(bytes) = opened(slot).file.read_at(offset as u64, len as usize) else {
            return ffi::SQLITE_IOERR_READ;
        };
        out.write_bytes(0, len as usize);
        out.copy_from_nonoverlapping(bytes.as_ptr().cast(), bytes.len());
        if bytes.len() < len as usize { ffi::SQLITE_IOERR_SHORT_READ } else { ffi::SQLITE_OK }
    }
}

unsafe extern "C" fn write(slot: Slot, data: *const c_void, len: c_int, offset: i64) -> c_int {
    // SAFETY: `data` has `len` bytes.
    let (open, data) =
        unsafe { (opened(slot), std::slice::from_raw_parts(data.cast(), len as usize)) };
    code(open.file.write_all_at(offset as u64, data), ffi::SQLITE_IOERR_WRITE)
}

unsafe extern "C" fn truncate(slot: Slot, len: i64) -> c_int {
    code(unsafe { opened(slot) }.file.set_len(len as u64), ffi::SQLITE_IOERR_TRUNCATE)
}

unsafe extern "C" fn sync(slot: Slot, _: c_int) -> c_int {
    let File { file, unsynced_name, .. } = unsafe { opened(slot) };
    let name = |()| unsynced_name.take().map_or(Ok(()), |disk| disk.sync_dir("/"));
    code(file.sync().and_then(name), ffi::SQLITE_IOERR_FSYNC)
}

unsafe extern "C" fn size(slot: Slot, out: *mut i64) -> c_int {
    // SAFETY: `out` is writable.
    unsafe {
        code(opened(slot).file.size().map(|size| *out = size as i64), ffi::SQLITE_IOERR_FSTAT)
    }
}

unsafe extern "C" fn lock(_: Slot, _: c_int) -> c_int {
    ffi::SQLITE_OK
}

unsafe extern "C" fn is_reserved(_: Slot, out: *mut c_int) -> c_int {
    // SAFETY: `out` is writable.
    unsafe { *out = 0 };
    ffi::SQLITE_OK
}

unsafe extern "C" fn control(_: Slot, _: c_int, _: *mut c_void) -> c_int {
    ffi::SQLITE_NOTFOUND
}

unsafe extern "C" fn sector_size(_: Slot) -> c_int {
    SECTOR as c_int
}

/// A write harms no byte outside it, which is what SQLite assumes by default.
unsafe extern "C" fn characteristics(_: Slot) -> c_int {
    ffi::SQLITE_IOCAP_POWERSAFE_OVERWRITE
}
