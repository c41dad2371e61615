//! Rust code that uses the real file system.

use std::fs::{self, File};
use std::io::{IoSlice, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use crashlab_sim::exec::{Acks, Exec};
use crashlab_sim::explorer::{ExploreError, Finding, Verdict};
use rustix::fs::{
    AtFlags, CWD, FallocateFlags, Mode, OFlags, RenameFlags, ResolveFlags, fallocate, linkat,
    openat2, renameat_with,
};

fn finding(exec: Exec<'_>) -> Finding {
    let out = tempfile::tempdir().unwrap();
    match exec.out(out.path()).run() {
        Err(ExploreError::Failed(finding)) => *finding,
        other => panic!("{other:?}"),
    }
}

fn holds_last_ack(dir: &Path, acks: &[String]) -> Verdict {
    let found = fs::read(dir.join("f"))?;
    assert!(acks.last().is_none_or(|last| found.starts_with(last.as_bytes())));
    Ok(())
}

fn with_a_file<'a>(workload: impl Fn(&Path, &Acks<'_>) -> Verdict + Sync + 'a) -> Exec<'a> {
    Exec::new("test", workload, holds_last_ack)
        .setup(|dir| Ok(fs::write(dir.join("f"), [b'o'; 8192])?))
}

#[test]
fn a_cause_names_the_line_of_the_lost_write() {
    let line = line!() + 2;
    let found = finding(with_a_file(|dir, acks| {
        File::options().write(true).open(dir.join("f"))?.write_all(b"new")?;
        Ok(acks.send("new")?)
    }));
    assert!(found.cause.contains(&format!("tests/exec/functions.rs:{line},")), "{found}");
    assert!(
        found.violation.message.starts_with("panicked at") && found.others.is_empty(),
        "{found}"
    );
}

#[allow(unsafe_code)]
#[test]
fn a_write_through_a_mapping_needs_its_msync() {
    let through_a_mapping = |syncs: bool| {
        with_a_file(move |dir, acks| {
            let file = File::options().read(true).write(true).open(dir.join("f"))?;
            // SAFETY: the mapping is as long as the file, and only its first bytes are written.
            unsafe {
                let page = libc::mmap(
                    std::ptr::null_mut(),
                    8192,
                    libc::PROT_READ,
                    libc::MAP_SHARED,
                    file.as_raw_fd(),
                    0,
                );
                assert_eq!(libc::mprotect(page, 8192, libc::PROT_WRITE), 0);
                page.cast::<[u8; 3]>().write_volatile(*b"new");
                // The second page holds nothing new.
                assert_eq!(
                    libc::msync(page.add(if syncs { 0 } else { 4096 }), 4096, libc::MS_SYNC),
                    0
                );
            }
            Ok(acks.send("new")?)
        })
    };
    through_a_mapping(true).run().unwrap();
    assert!(finding(through_a_mapping(false)).cause.contains("0..512 of f was lost"));
}

/// A recording is refused unless it accounts for every byte and name, so it is enough that this passes.
#[test]
fn threads_and_rarer_calls_are_followed() {
    let workload = |dir: &Path, _: &Acks<'_>| -> Verdict {
        let at = |name: &str| dir.join(name);
        let log = File::options().append(true).create(true).open(at("log"))?;
        std::thread::scope(|scope| {
            for thread in 0..4_u8 {
                let mut log = &log;
                scope.spawn(move || {
                    (0..50).try_for_each(|n| {
                        log.write_vectored(&[IoSlice::new(&[thread]), IoSlice::new(&[n])]).map(drop)
                    })
                });
            }
        });
        log.write_all_at(b"at the end, whatever the offset", 0)?;
        fs::copy(at("log"), at("copy"))?;
        let unnamed = File::options().write(true).custom_flags(libc::O_TMPFILE).open(dir)?;
        unnamed.write_all_at(&[1; 20_000], 3)?;
        linkat(
            CWD,
            format!("/proc/self/fd/{}", unnamed.as_raw_fd()),
            CWD,
            at("named"),
            AtFlags::SYMLINK_FOLLOW,
        )?;
        fallocate(&unnamed, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 100, 9_000)?;
        fallocate(&unnamed, FallocateFlags::empty(), 0, 30_000)?;
        fs::create_dir(at("dir"))?;
        renameat_with(CWD, at("dir"), CWD, at("named"), RenameFlags::EXCHANGE)?;
        std::os::unix::fs::symlink(at("named/through"), at("link"))?;
        fs::write(at("link"), "through a dangling link")?;
        fs::remove_file(at("log"))?;
        (&log).write_all(b"to a file that has no name")?;
        Ok(std::os::unix::net::UnixListener::bind(at("socket"))
            .and_then(|_| fs::remove_file(at("socket")))?)
    };
    let explored = with_a_file(workload).crash_recovery(false).run().unwrap();
    assert!(explored.calls > 210, "{explored:?}");
}

#[allow(unsafe_code)]
#[test]
fn a_process_that_hides_its_descriptors_is_never_passed() {
    let exec = with_a_file(|dir, acks| {
        // SAFETY: it takes no pointer.
        unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0_u64) };
        fs::write(dir.join("f"), "new")?;
        Ok(acks.send("new")?)
    });
    let out = tempfile::tempdir().unwrap();
    // Only root can read it, and then finds the bug.
    let result = exec.out(out.path()).run();
    assert!(
        matches!(result, Err(ExploreError::CannotTell(_) | ExploreError::Failed(_))),
        "{result:?}"
    );
}

#[test]
fn a_full_disk_and_a_failed_close_are_tried() {
    let frees_room_carelessly = with_a_file(|dir, _| match fs::write(dir.join("new"), "x") {
        Err(error) if error.kind() == std::io::ErrorKind::StorageFull => {
            Ok(fs::remove_file(dir.join("f"))?)
        }
        other => Ok(other?),
    });
    let found = finding(frees_room_carelessly.fail_calls(true));
    assert!(found.steps[0].contains("finds the disk full"), "{found}");

    let gives_up_at_a_failed_close = with_a_file(|dir, _| {
        let fd = std::os::fd::IntoRawFd::into_raw_fd(File::create(dir.join("new"))?);
        // SAFETY: nothing else owns the descriptor.
        #[allow(unsafe_code)]
        let has_failed = unsafe { libc::close(fd) } != 0;
        Ok(if has_failed { fs::remove_file(dir.join("f")) } else { Ok(()) }?)
    });
    let found = finding(gives_up_at_a_failed_close.fail_calls(true));
    assert!(found.steps[0].contains("close new"), "{found}");
}

#[test]
fn a_truncation_under_a_root_of_its_own_is_seen() {
    let found = finding(
        Exec::new(
            "test",
            |dir, _| {
                let flags = OFlags::WRONLY | OFlags::TRUNC;
                let file =
                    openat2(File::open(dir)?, "/f", flags, Mode::empty(), ResolveFlags::IN_ROOT)?;
                Ok(File::from(file).write_all(b"new")?)
            },
            |dir, _| {
                assert_eq!(fs::read(dir.join("f"))?.len(), 3);
                Ok(())
            },
        )
        .setup(|dir| Ok(fs::write(dir.join("f"), "old")?)),
    );
    assert!(found.cause.contains("the truncation of f"), "{found}");
}

/// A recording is refused unless it accounts for every byte, so it is enough that this passes.
#[allow(unsafe_code)]
#[test]
fn rarer_flags_and_mapped_calls_are_followed() {
    let workload = |dir: &Path, _: &Acks<'_>| -> Verdict {
        let file = File::options().read(true).append(true).open(dir.join("f"))?;
        let mut bytes = *b"new";
        let piece = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        // SAFETY: the piece is valid, and the mapping is as long as the file. Older kernels refuse some of these calls.
        unsafe {
            libc::pwritev2(file.as_raw_fd(), &raw const piece, 1, 0, libc::RWF_NOAPPEND);
            let page = libc::mmap(
                std::ptr::null_mut(),
                8192,
                libc::PROT_READ,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                0,
            );
            if libc::syscall(libc::SYS_pkey_mprotect, page, 8192, libc::PROT_WRITE, -1) == 0 {
                page.cast::<u8>().write_volatile(b'x');
                libc::madvise(page.add(4096), 4096, libc::MADV_REMOVE);
            }
        }
        Ok(fs::write(dir.join("g"), "")?)
    };
    with_a_file(workload).run().unwrap();
}
