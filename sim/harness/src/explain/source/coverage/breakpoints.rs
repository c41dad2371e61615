//! Breakpoints that a process sets in its own code. Each fires once, until it is armed again.
//!
//! Writing to code and handling `SIGTRAP` take `unsafe`. Both happen only in a forked child, so a
//! wrong line table can at worst kill that child.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::child::Forked;

/// The one-byte instruction `int3`.
const TRAP: u8 = 0xcc;
const PAGE: usize = 4096;

static INSTALLED: OnceLock<Breakpoints> = OnceLock::new();

pub(super) struct Breakpoints {
    /// For each line, its addresses, each with the byte that belongs there.
    lines: Vec<Vec<(usize, u8)>>,
    /// Every address with its line, in order.
    by_address: Vec<(usize, usize)>,
    /// The lines that have been hit, in the first `hit_count` places. A signal handler may not allocate.
    hits: Vec<AtomicUsize>,
    hit_count: AtomicUsize,
}

impl Breakpoints {
    /// Prepares a breakpoint for each line, given the addresses that it has in the program's file.
    pub(super) fn install(_: Forked, lines: &[&[u64]]) -> Result<&'static Self, String> {
        let (offset, code) = program_code().ok_or("the program's code was not found")?;
        let start = code.start / PAGE * PAGE;
        let access = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
        // SAFETY: the range is mapped, and stays readable and executable.
        if unsafe { libc::mprotect(start as *mut _, code.end - start, access) } != 0 {
            return Err(format!("breakpoints cannot be set: {}", std::io::Error::last_os_error()));
        }
        let with_bytes = |addresses: &&[u64]| {
            // The linker leaves rows behind for the functions that it has discarded.
            let loaded = addresses.iter().map(|address| offset.wrapping_add(*address as usize));
            // SAFETY: the address is inside the program's code, which is readable.
            let bytes =
                loaded.filter(|at| code.contains(at)).map(|at| (at, unsafe { *(at as *const u8) }));
            Vec::from_iter(bytes.filter(|(_, byte)| *byte != TRAP))
        };
        let lines = Vec::from_iter(lines.iter().map(with_bytes));
        let addresses = lines
            .iter()
            .zip(0..)
            .flat_map(|(all, line)| all.iter().map(move |(at, _)| (*at, line)));
        let mut by_address = Vec::from_iter(addresses);
        by_address.sort_unstable();
        let hits = lines.iter().map(|_| AtomicUsize::new(0)).collect();
        let installed =
            INSTALLED.get_or_init(|| Self { lines, by_address, hits, hit_count: 0.into() });

        // SAFETY: zero is a valid `sigaction`, and the handler takes no lock and does not allocate.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            let handler: extern "C" fn(_, _, _) = on_trap;
            action.sa_sigaction = handler as usize;
            action.sa_flags = libc::SA_SIGINFO;
            libc::sigaction(libc::SIGTRAP, &action, std::ptr::null_mut());
        }
        Ok(installed)
    }

    pub(super) fn arm(&self, line: usize) {
        self.write(line, |_| TRAP);
    }

    fn write(&self, line: usize, byte_for: impl Fn(u8) -> u8) {
        for (address, original) in &self.lines[line] {
            // SAFETY: `install` made the code writable. An instruction starts at this address, and
            // the handler puts its first byte back before it runs.
            unsafe { (*address as *mut u8).write_volatile(byte_for(*original)) };
        }
    }

    /// The lines that have been hit since the last call.
    pub(super) fn take_hits(&self) -> Vec<usize> {
        let count = self.hit_count.swap(0, Ordering::Relaxed);
        self.hits.iter().take(count).map(|line| line.load(Ordering::Relaxed)).collect()
    }
}

extern "C" fn on_trap(_: libc::c_int, _: *mut libc::siginfo_t, context: *mut libc::c_void) {
    // SAFETY: with `SA_SIGINFO`, the third argument is the interrupted thread's context.
    let registers = unsafe { &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs };
    let address = registers[libc::REG_RIP as usize] as usize - 1;
    let Some(all) = INSTALLED.get() else { return };
    // Functions that the compiler has merged share their addresses.
    let first = all.by_address.partition_point(|(at, _)| *at < address);
    for (_, line) in all.by_address[first..].iter().take_while(|(at, _)| *at == address) {
        all.write(*line, |original| original);
        if let Some(slot) = all.hits.get(all.hit_count.fetch_add(1, Ordering::Relaxed)) {
            slot.store(*line, Ordering::Relaxed);
        }
        registers[libc::REG_RIP as usize] = address as i64;
    }
}

/// How far the program was moved when it was loaded, and where its code now is.
fn program_code() -> Option<(usize, Range<usize>)> {
    // SAFETY: the kernel has mapped that many program headers at that address, for good.
    let (address, headers) = unsafe {
        let address = libc::getauxval(libc::AT_PHDR);
        let count = libc::getauxval(libc::AT_PHNUM);
        (address, std::slice::from_raw_parts(address as *const libc::Elf64_Phdr, count as usize))
    };
    let offset = address - headers.iter().find(|header| header.p_type == libc::PT_PHDR)?.p_vaddr;
    let code = headers.iter().find(|h| h.p_type == libc::PT_LOAD && h.p_flags & libc::PF_X != 0)?;
    let start = (offset + code.p_vaddr) as usize;
    Some((offset as usize, start..start + code.p_memsz as usize))
}
