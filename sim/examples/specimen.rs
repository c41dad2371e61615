//! Small programs for the tests of `exec` and `cluster`. The first argument picks one.
#![allow(unsafe_code, clippy::unwrap_used)]

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn main() {
    let words = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["server", order] => linux::server(order == "reply-first"),
        ["adapter"] => linux::adapter(),
        ["add", host, member] => print!("{}", linux::ask(host, &format!("{member}\n")).unwrap()),
        ["group-commit", covers] => linux::group_commit(covers == "too-much"),
        ["transfer"] => linux::transfer(),
        ["rdrand"] => linux::rdrand(),
        ["rdrand-if-offered"] => {
            if std::is_x86_feature_detected!("rdrand") {
                linux::rdrand();
            }
        }
        ["spin"] => linux::spin(),
        ["poll"] => linux::poll(),
        ["call", number] => linux::call(number.parse().unwrap()),
        ["as-in-docker", ref command @ ..] => linux::as_in_docker(command),
        _ => panic!("there is no specimen {words:?}"),
    }
}

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
fn main() {}

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod linux {
    use std::collections::BTreeSet;
    use std::fs::{self, File};
    use std::io::{self, BufRead, BufReader, Write};
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsRawFd;
    use std::os::unix::process::CommandExt;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::sync::{Condvar, Mutex};
    use std::thread;
    use std::time::Duration;

    use serde_json::{Value, json};

    fn save(member: u64) -> io::Result<()> {
        File::create(format!("set/{member}"))?;
        File::open("set")?.sync_all()
    }

    /// Keeps a set as the names in a directory. Each request is a number to add or an empty line, and each answer
    /// is the whole set.
    pub fn server(replies_first: bool) {
        File::open("set").and_then(|dir| dir.sync_all()).unwrap();
        let names = fs::read_dir("set").unwrap().map(|entry| entry.unwrap().file_name());
        let mut set: BTreeSet<u64> =
            names.map(|name| name.to_str().unwrap().parse().unwrap()).collect();
        for stream in TcpListener::bind("0.0.0.0:7000").unwrap().incoming().flatten() {
            stream.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
            let mut line = String::new();
            _ = BufReader::new(&stream).read_line(&mut line);
            // A client whose request has not arrived would take the answer for an acknowledgement.
            let Some(request) = line.strip_suffix('\n') else { continue };
            let member = request.parse().ok();
            set.extend(member);
            member.filter(|_| !replies_first).map(save).transpose().unwrap();
            _ = (&stream).write_all(format!("{}\n", json!(set)).as_bytes());
            member.filter(|_| replies_first).map(save).transpose().unwrap();
        }
    }

    pub fn ask(host: &str, request: &str) -> io::Result<String> {
        let mut stream = TcpStream::connect((host, 7000))?;
        stream.set_read_timeout(Some(Duration::from_secs(1)))?;
        stream.write_all(request.as_bytes())?;
        let mut line = String::new();
        BufReader::new(stream).read_line(&mut line)?;
        if line.ends_with('\n') { Ok(line) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    pub fn adapter() {
        for line in io::stdin().lines() {
            let op: Value = serde_json::from_str(&line.unwrap()).unwrap();
            let request = op["value"].as_u64().map(|member| member.to_string()).unwrap_or_default();
            match ask(op["node"].as_str().unwrap(), &(request + "\n")) {
                Ok(set) => println!(r#"{{"outcome": "ok", "value": {}}}"#, set.trim()),
                Err(error) => {
                    println!("{}", json!({ "outcome": "unknown", "error": error.to_string() }))
                }
            }
        }
    }

    /// Three writers share the syncs of one thread. The faulty one also vouches for what came during a sync.
    pub fn group_commit(covers_too_much: bool) {
        let log = &File::options().append(true).open("log").unwrap();
        // These count the rows that are written, and those that are durable.
        let counts = &Mutex::new([0, 0]);
        let changed = &Condvar::new();
        thread::scope(|scope| {
            for writer in 0..3 {
                scope.spawn(move || {
                    thread::sleep(Duration::from_millis(writer));
                    let mut counts = counts.lock().unwrap();
                    { log }.write_all(b"row\n").unwrap();
                    counts[0] += 1;
                    let own = counts[0];
                    changed.notify_all();
                    drop(changed.wait_while(counts, |[_, durable]| *durable < own));
                    println!("ok");
                });
            }
            while counts.lock().unwrap()[1] < 3 {
                let before = changed
                    .wait_while(counts.lock().unwrap(), |[written, durable]| written == durable)
                    .unwrap()[0];
                log.sync_data().unwrap();
                let mut counts = counts.lock().unwrap();
                counts[1] = if covers_too_much { counts[0] } else { before };
                changed.notify_all();
            }
        });
    }

    /// Moves a mark between two bytes of the mapped file `f`, with no call between the two stores.
    pub fn transfer() {
        let file = File::options().read(true).write(true).open("f").unwrap();
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the file has two bytes, which nothing else changes.
        unsafe {
            let bytes =
                libc::mmap(std::ptr::null_mut(), 2, access, libc::MAP_SHARED, file.as_raw_fd(), 0);
            bytes.cast::<u8>().write_volatile(b'-');
            bytes.cast::<u8>().add(1).write_volatile(b'x');
            libc::msync(bytes, 2, libc::MS_SYNC);
        }
    }

    pub fn rdrand() {
        let mut number = 0;
        // SAFETY: the test runs this only where the processor has the instruction.
        unsafe { std::arch::x86_64::_rdrand64_step(&mut number) };
        println!("{number:020}");
    }

    /// Waits for another thread without a call.
    pub fn spin() {
        static IS_SET: AtomicBool = AtomicBool::new(false);
        thread::spawn(|| {
            thread::sleep(Duration::from_secs(1));
            IS_SET.store(true, Ordering::Release);
        });
        while !IS_SET.load(Ordering::Acquire) {
            std::hint::spin_loop();
        }
    }

    /// Waits for another thread twice, in a loop that takes a lock and counts its turns. Each turn takes one of two
    /// paths, as if by chance, and the count is printed.
    pub fn poll() {
        static ROUND_AND_TURNS: std::sync::Mutex<(u32, u64)> = std::sync::Mutex::new((0, 0));
        for round in 1..=2 {
            thread::spawn(move || {
                thread::sleep(Duration::from_millis(100));
                ROUND_AND_TURNS.lock().unwrap().0 = round;
            });
            while let mut shared = ROUND_AND_TURNS.lock().unwrap()
                && shared.0 < round
            {
                shared.1 += 1;
                if shared.1.wrapping_mul(0x9e37_79b9_7f4a_7c15).count_ones() > 32 {
                    std::hint::black_box(shared.1.to_string());
                }
            }
        }
        println!("{} turns", ROUND_AND_TURNS.lock().unwrap().1);
    }

    /// Ends with 0 if the call is said not to exist.
    pub fn call(number: libc::c_long) {
        // SAFETY: the tests name only calls that take no pointer.
        unsafe { libc::syscall(number, 0, 0) };
        assert_eq!(io::Error::last_os_error().raw_os_error(), Some(libc::ENOSYS));
    }

    /// Runs a command under a filter that refuses what Docker's default profile refuses of the supervisor's calls.
    pub fn as_in_docker(command: &[&str]) {
        let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let refused =
            [libc::SYS_pidfd_getfd, libc::SYS_personality, libc::SYS_unshare, libc::SYS_kcmp];
        let refuse = |call| {
            let denial = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;
            [step(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 1), step(libc::BPF_RET, denial, 0)]
        };
        let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
        steps.extend(refused.into_iter().flat_map(refuse));
        steps.push(step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
        let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        // SAFETY: the filter outlives the call that copies it.
        unsafe {
            assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64), 0);
            assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, 2_u64, &raw const filter), 0);
        }
        panic!("{}", std::process::Command::new(command[0]).args(&command[1..]).exec());
    }
}
