use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant, SystemTime};

use crashlab_sim::history::Register;
use crashlab_sim::history::register::{Answer, Call};
use crashlab_sim::simulation::{NotApplied, Result};
use crashlab_sim::{Simulation, World};
use crashlab_tokio::io::{AsyncReadExt, AsyncWriteExt};
use crashlab_tokio::net::{TcpListener, TcpStream};
use crashlab_tokio::{fs, time};

/// What the test says as it fails. The reports that it writes are removed.
fn failure(name: &str, simulation: Simulation) -> String {
    let panic = catch_unwind(AssertUnwindSafe(|| simulation.test())).unwrap_err();
    let reports =
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../reports")).into_iter().flatten();
    for report in reports
        .map(|entry| entry.unwrap())
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(name))
    {
        std::fs::remove_dir_all(report.path()).unwrap();
    }
    let text = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied());
    Vec::from_iter(text.unwrap().split_whitespace()).join(" ")
}

/// Keeps one number in a file. A request of 0 reads it.
async fn serve(syncs_folder: bool) -> Result {
    let listener = TcpListener::bind("0.0.0.0:1").await?;
    loop {
        let (mut stream, _) = listener.accept().await?;
        let Ok(Ok(request)) = time::timeout(Duration::from_secs(1), stream.read_u64()).await else {
            continue;
        };
        if request != 0 {
            let mut file = fs::File::create(format!("new-{request}")).await?;
            file.write_u64(request).await?;
            file.flush().await?;
            file.sync_all().await?;
            fs::rename(format!("new-{request}"), "value").await?;
        }
        if syncs_folder {
            fs::File::open(".").await?.sync_all().await?;
        }
        let stored = fs::read("value").await.unwrap_or(vec![0; 8]);
        _ = stream.write_all(&stored).await;
    }
}

async fn call(call: Call) -> Result<Answer> {
    let request = match call {
        Call::Read => 0,
        Call::Write(value) if value > 0 => value,
        _ => Err(NotApplied)?,
    };
    let mut stream = TcpStream::connect("server:1").await?;
    stream.write_u64(request).await?;
    let stored = stream.read_u64().await?;
    Ok(if request == 0 {
        Answer::Value(Some(stored).filter(|value| *value > 0))
    } else {
        Answer::Written
    })
}

fn register(name: &'static str, syncs_folder: bool) -> Simulation {
    Simulation::new(name)
        .host("server", move || serve(syncs_folder))
        .linearizable(Register::default(), call)
}

#[test]
fn a_sound_service_passes() {
    register("sound-register", true).seeds(200).test();
}

#[test]
fn a_missing_sync_is_shrunk_and_traced_to_its_line() {
    let text = failure("lossy-register", register("lossy-register", false));
    for words in [
        "linearizable",
        "no order of these calls",
        "shrunk from",
        "the root directory was not synced",
        "at tokio/tests/world/short_form.rs:",
    ] {
        assert!(text.contains(words), "{words}: {text}");
    }
}

#[test]
fn the_clocks_of_std_follow_the_nodes_through_its_faults() {
    let watch = |name, is_disturbed: fn(Duration, Duration, SystemTime) -> bool| {
        let main = move || async move {
            let world = World::current().unwrap();
            let (true_start, start, date) = (world.now(), Instant::now(), SystemTime::now());
            loop {
                let before = tokio::time::Instant::now();
                time::sleep(Duration::from_millis(20)).await;
                assert!(before.elapsed() >= Duration::from_millis(20));
                assert_eq!(SystemTime::now(), world.node("server").wall_clock());
                assert!(
                    !is_disturbed(world.now() - true_start, start.elapsed(), date),
                    "the clock was disturbed"
                );
            }
        };
        failure(name, Simulation::new(name).host("server", main).client(async |_| Ok(())))
    };
    let drifted = watch("drift", |truly, monotonic, _| truly != monotonic);
    assert!(drifted.contains("was disturbed") && drifted.contains("clock drift"), "{drifted}");
    let jumped = watch("jump", |_, monotonic, date| date + monotonic != SystemTime::now());
    assert!(jumped.contains("was disturbed") && jumped.contains("clock jump"), "{jumped}");
}

#[test]
fn a_service_that_never_answers_does_not_pass() {
    let deaf = Simulation::new("deaf").host("server", async || Err("no configuration".into()));
    let text =
        failure("deaf", deaf.client(async |_| Ok(TcpStream::connect("server:1").await.map(drop)?)));
    assert!(text.contains("converges") && text.contains("Connection refused"), "{text}");
}

#[test]
fn a_check_runs_at_the_end_and_mistakes_in_the_test_are_named() {
    let idle =
        |name| Simulation::new(name).host("server", std::future::pending).client(async |_| Ok(()));
    let check =
        async || if World::current().unwrap().is_healed() { Err("too few".into()) } else { Ok(()) };
    assert!(failure("checked", idle("checked").check(check)).contains("check too few"));
    assert!(
        failure("twice", idle("twice").host("Server", std::future::pending))
            .contains("\"Server\" is taken")
    );
    assert!(failure("alone", Simulation::new("alone")).contains("has no client"));
}

#[test]
fn a_service_that_only_reads_does_not_pass() {
    let simulation = Simulation::new("read-only").host("server", std::future::pending);
    let call = async |call| {
        if call == Call::Read { Ok(Answer::Value(None)) } else { Err("the log is wedged".into()) }
    };
    let text = failure("read-only", simulation.linearizable(Register::default(), call));
    assert!(text.contains("converges") && text.contains("the log is wedged"), "{text}");
}

#[test]
fn the_panic_of_a_local_task_fails_the_run() {
    let main = async || {
        tokio::task::spawn_local(async { panic!("nobody joins this") });
        std::future::pending().await
    };
    let text = failure(
        "spawn-local",
        Simulation::new("spawn-local").host("server", main).client(async |_| Ok(())),
    );
    assert!(text.contains("no-panic") && text.contains("nobody joins this"), "{text}");
}

#[test]
fn a_wrong_answer_leads_to_the_host_that_gave_it() {
    async fn forgetful() -> Result {
        let listener = TcpListener::bind("0.0.0.0:1").await?;
        loop {
            let (mut stream, _) = listener.accept().await?;
            stream.read_u64().await?;
            stream.write_u64(0).await?;
        }
    }
    let simulation = Simulation::new("forgetful").host("server", forgetful);
    let text = failure("forgetful", simulation.linearizable(Register::default(), call));
    assert!(
        text.contains("client send to server") && text.contains("server send to client"),
        "{text}"
    );
}
