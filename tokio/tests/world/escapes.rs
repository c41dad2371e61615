use std::hint::black_box;
use std::time::Duration;

use crate::on_a_node;

/// The code must be reported with these words, and with the line that it is written on.
macro_rules! assert_escapes {
    ($words:literal, $code:expr) => {{
        let violation = on_a_node(0, move || async move { _ = black_box(&$code) }).unwrap_err();
        let (message, line) = (&violation.message, format!("escapes.rs:{}:", line!()));
        assert_eq!(violation.invariant.name(), "simulated", "{message}");
        assert!(message.contains($words) && message.contains(&line), "{line} {message}");
    }};
}

#[test]
fn the_real_disk_is_reported_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path: &std::path::Path = Box::leak(folder.path().join("f").into());
    assert_escapes!("on the real disk", std::fs::write(path, "real"));
    assert_escapes!("Use `tokio::fs`", std::fs::create_dir(path));
    assert_escapes!("on the real disk", path.exists());
    assert!(!path.exists());
    std::fs::write(path, "real").unwrap();
    assert_escapes!("on the real disk", std::fs::read(path));
    assert_escapes!("on the real disk", std::fs::remove_file(path));
    assert!(path.exists());
}

#[test]
fn the_systems_own_files_may_be_read() {
    let read = on_a_node(0, || async {
        let backtrace = std::backtrace::Backtrace::force_capture().to_string();
        (std::fs::read("/proc/self/status").is_ok(), backtrace.contains("escapes.rs"))
    });
    assert_eq!(read, Ok((true, true)));
}

#[test]
fn sockets_threads_processes_and_runtimes_are_reported() {
    use tokio::runtime::{Builder, Handle, Runtime};
    assert_escapes!("a real socket", std::net::TcpListener::bind("127.0.0.1:0"));
    assert_escapes!("a real socket", tokio::net::UdpSocket::bind("127.0.0.1:0").await);
    assert_escapes!("real DNS", std::net::ToSocketAddrs::to_socket_addrs("localhost:80"));
    assert_escapes!("a thread", std::thread::spawn(|| ()));
    assert_escapes!("must depend on crashlab-tokio", tokio::fs::read("f").await);
    assert_escapes!("put to sleep", std::thread::sleep(Duration::from_secs(1)));
    assert_escapes!("another program", std::process::Command::new("true").status());
    assert_escapes!("a real runtime", Runtime::new());
    let without_io = || Builder::new_current_thread().build().unwrap();
    assert_escapes!("a real runtime", without_io().block_on(async {}));
    assert_escapes!("in place of `block_on`", Handle::current().block_on(async {}));
}

#[test]
fn a_run_that_has_not_asked_for_tokio_is_told_how() {
    let without = || crashlab_sim::Script::new(0);
    let slept = without().run(|_| async { tokio::time::sleep(Duration::from_secs(1)).await });
    let spawned = without().run(|_| async { crashlab_tokio::spawn(async {}).await.unwrap() });
    for violation in [slept.unwrap_err(), spawned.unwrap_err()] {
        assert!(
            violation.invariant.name() == "simulated"
                && violation.message.contains("Call `tokio()`"),
            "{violation}"
        );
    }
}

#[test]
fn code_on_env_may_read_a_fixture_but_not_write() {
    let on_env = |code: fn() -> bool| {
        let script = crashlab_sim::Script::new(0);
        script.run(move |world| async move {
            world.node("node").run(|_| async move { code() }).await.unwrap()
        })
    };
    assert_eq!(on_env(|| std::fs::read("Cargo.toml").is_ok()), Ok(true));
    let written = on_env(|| std::fs::File::options().append(true).open("Cargo.toml").is_ok());
    assert!(written.is_err_and(|violation| violation.message.contains("on the real disk")));
}

#[test]
fn waiting_for_a_signal_is_no_escape() {
    use crashlab_tokio::signal::{ctrl_c, unix};
    let waited = on_a_node(0, || async {
        let mut terminate = unix::signal(unix::SignalKind::terminate()).unwrap();
        tokio::time::timeout(Duration::from_secs(60), async {
            tokio::join!(ctrl_c(), terminate.recv())
        })
        .await
        .is_err()
    });
    assert_eq!(waited, Ok(true));
}
