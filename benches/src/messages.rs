//! Two nodes pass a 64-byte message back and forth.

use bytes::Bytes;
use crashlab_env::{Connection, Env, Listener, Net};
use crashlab_sim::{Script, SimEnv};
use madsim::net::{TcpListener, TcpStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::measure::{Result, Row, ensure, per_cpu_second};

const TRIPS: u64 = 100_000;
const MESSAGE: [u8; 64] = [7; 64];
const ADDRESS: &str = "10.0.0.1:1";

pub fn rows() -> Vec<Row> {
    vec![Row {
        name: "messages",
        unit: "messages per CPU-second",
        target: 1.3,
        needs_quiet: false,
        ours: Box::new(|| per_cpu_second(2 * TRIPS, ours)),
        peers: vec![("madsim's TCP", Box::new(|| per_cpu_second(2 * TRIPS, madsim)))],
    }]
}

const HEAD_START: std::time::Duration = std::time::Duration::from_secs(1);

fn ours() -> Result<()> {
    async fn echo(env: SimEnv) -> Result<()> {
        let connection = env.net().listen(ADDRESS).await?.accept().await?;
        while let Some(message) = connection.receive().await? {
            connection.send(message).await?;
        }
        Ok(())
    }
    async fn call(env: SimEnv) -> Result<()> {
        env.sleep(HEAD_START).await;
        let connection = env.net().connect(ADDRESS).await?;
        for _ in 0..TRIPS {
            connection.send(Bytes::copy_from_slice(&MESSAGE)).await?;
            let answer = connection.receive().await?;
            ensure(answer.as_deref() == Some(&MESSAGE), "the message comes back")?;
        }
        Ok(())
    }
    Script::new(1).run(|world| async move {
        let (server, client) = (world.node("server"), world.node("client"));
        let (echoed, called) = futures_util::future::join(server.run(echo), client.run(call)).await;
        echoed?.and(called?)
    })?
}

fn madsim() -> Result<()> {
    async fn echo() -> Result<()> {
        let listener = TcpListener::bind(ADDRESS).await?;
        let ((mut stream, _), mut message) = (listener.accept().await?, [0; MESSAGE.len()]);
        for _ in 0..TRIPS {
            stream.read_exact(&mut message).await?;
            stream.write_all(&message).await?;
            stream.flush().await?;
        }
        Ok(())
    }
    async fn call() -> Result<()> {
        madsim::time::sleep(HEAD_START).await;
        let (mut stream, mut answer) = (TcpStream::connect(ADDRESS).await?, [0; MESSAGE.len()]);
        for _ in 0..TRIPS {
            stream.write_all(&MESSAGE).await?;
            stream.flush().await?;
            stream.read_exact(&mut answer).await?;
            ensure(answer == MESSAGE, "the message comes back")?;
        }
        Ok(())
    }
    let runtime = madsim::runtime::Runtime::new();
    let node = |host| runtime.create_node().ip([10, 0, 0, host].into()).build();
    let (echoed, called) = (node(1).spawn(echo()), node(2).spawn(call()));
    runtime.block_on(async { echoed.await?.and(called.await?) })
}
