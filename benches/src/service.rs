//! One tokio service on ours and on turmoil. Three clients write to a primary, which passes each write on
//! to a backup before it answers. Every request has a timeout.

use std::time::Duration;

use crashlab_sim::Script;

use crate::measure::{Result, Row, ensure, per_cpu_second};

const CLIENTS: [&str; 3] = ["client-1", "client-2", "client-3"];
const WRITES: u64 = 2_000;
const HEAD_START: Duration = Duration::from_millis(50);
/// turmoil steps through idle time, and by default a message takes up to 100 ms. With this latency, which is
/// near ours, it has no idle steps.
const LOW_LATENCY: Duration = Duration::from_millis(1);

/// The service, which differs between the two only in these imports.
macro_rules! service {
    ($name:ident, $net:path, $spawn:path) => {
        mod $name {
            use std::io;
            use std::time::Duration;

            use tokio::io::{AsyncReadExt, AsyncWriteExt};
            use tokio::time::{sleep, timeout};
            use {$net as net, $spawn as spawn};

            const PATIENCE: Duration = Duration::from_secs(5);

            async fn ask(stream: &mut net::TcpStream, message: [u8; 64]) -> io::Result<[u8; 64]> {
                let mut answer = [0; 64];
                stream.write_all(&message).await?;
                timeout(PATIENCE, stream.read_exact(&mut answer)).await??;
                Ok(answer)
            }

            async fn connect(host: &str) -> io::Result<net::TcpStream> {
                sleep(super::HEAD_START).await;
                net::TcpStream::connect((host, 1)).await
            }

            async fn answer(mut stream: net::TcpStream, backup: Option<&str>) -> io::Result<()> {
                let mut backup =
                    if let Some(host) = backup { Some(connect(host).await?) } else { None };
                let mut message = [0; 64];
                loop {
                    stream.read_exact(&mut message).await?;
                    if let Some(backup) = &mut backup {
                        message = ask(backup, message).await?;
                    }
                    stream.write_all(&message).await?;
                }
            }

            pub async fn serve(backup: Option<&'static str>) -> io::Result<()> {
                let listener = net::TcpListener::bind("0.0.0.0:1").await?;
                loop {
                    spawn(answer(listener.accept().await?.0, backup));
                }
            }

            /// Says whether every write came back.
            pub async fn write() -> io::Result<bool> {
                let (mut stream, mut all_match) = (connect("primary").await?, true);
                for number in 0..super::WRITES {
                    let message = [number as u8; 64];
                    all_match &= ask(&mut stream, message).await? == message;
                }
                Ok(all_match)
            }
        }
    };
}

service!(on_ours, crashlab_tokio::net, crashlab_tokio::spawn);
service!(on_turmoil, turmoil::net, tokio::spawn);

pub fn rows() -> Vec<Row> {
    let writes = WRITES * CLIENTS.len() as u64;
    let row = |name, peer, latency| Row {
        name,
        unit: "replicated writes per CPU-second",
        target: 2.0,
        needs_quiet: false,
        ours: Box::new(move || per_cpu_second(writes, ours)),
        peers: vec![(peer, Box::new(move || per_cpu_second(writes, || turmoil(latency))))],
    };
    vec![
        row("tokio", "turmoil", None),
        row("tokio-busy", "turmoil at 1 ms of latency", Some(LOW_LATENCY)),
    ]
}

fn ours() -> Result<()> {
    Script::new(1).tokio().run(|world| async move {
        world.node("backup").host(|_| on_ours::serve(None));
        world.node("primary").host(|_| on_ours::serve(Some("backup")));
        let nodes = CLIENTS.map(|name| world.node(name));
        let written = futures_util::future::try_join_all(
            nodes.iter().map(|node| node.run(|_| on_ours::write())),
        );
        written
            .await?
            .into_iter()
            .try_for_each(|all_match| ensure(all_match?, "every write comes back"))
    })?
}

fn turmoil(latency_max: Option<Duration>) -> Result<()> {
    let mut builder = turmoil::Builder::new();
    latency_max.into_iter().for_each(|latency| _ = builder.max_message_latency(latency));
    let mut sim = builder.simulation_duration(Duration::from_secs(3_600)).build();
    sim.host("backup", || async { Ok(on_turmoil::serve(None).await?) });
    sim.host("primary", || async { Ok(on_turmoil::serve(Some("backup")).await?) });
    for name in CLIENTS {
        sim.client(name, async {
            ensure(on_turmoil::write().await?, "every write comes back").map_err(|e| e as _)
        });
    }
    sim.run().map_err(|error| error.to_string().into())
}
