//! Prometheus metrics, over just enough HTTP.

use std::sync::Arc;
use std::time::Duration;

use crashlab_core::capture::Admin;
use crashlab_env::{Env, Task};
use crashlab_real::RealEnv;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::Error;
use crate::args::Serving;
use crate::client::Client;

const REQUEST_SIZE_MAX: u64 = 16 << 10;
const DEADLINE: Duration = Duration::from_secs(10);
const SCRAPES_MAX: usize = 16;

struct Exporter {
    env: RealEnv,
    recorded: PrometheusHandle,
    admin: Option<Admin<RealEnv>>,
}

/// Serves them if that was asked for, until the task is dropped. With a client they include each
/// changefeed's watermarks.
pub(crate) async fn serve(
    env: &RealEnv,
    serving: &Serving,
    client: Option<&Client>,
) -> Result<Option<Task<()>>, Error> {
    let Some(address) = &serving.metrics else { return Ok(None) };
    let listener = env.net().bind(address).await;
    let listener =
        listener.map_err(|error| Error::Usage(format!("cannot listen on {address}: {error}")))?;
    let recorded =
        PrometheusBuilder::new().install_recorder().map_err(Error::cannot("record metrics"))?;
    tracing::info!("metrics at {}", listener.local_addr().map_err(Error::cannot("listen"))?);
    metrics::gauge!("up_since_seconds")
        .set(env.wall_clock().duration_since(std::time::UNIX_EPOCH).unwrap_or_default());
    let admin = client.map(|client| Admin::new(env.clone(), client.meta.clone(), &client.options));
    let exporter = Arc::new(Exporter { env: env.clone(), recorded, admin });
    Ok(Some(env.spawn(async move {
        let (mut scrapes, mut upkeep) = (JoinSet::new(), tokio::time::interval(Duration::from_secs(5)));
        loop {
            tokio::select! {
                _ = upkeep.tick() => exporter.recorded.run_upkeep(),
                Some(_) = scrapes.join_next() => {}
                Ok((stream, _)) = listener.accept(), if scrapes.len() < SCRAPES_MAX => {
                    let exporter = exporter.clone();
                    scrapes.spawn(async move { exporter.env.timeout(DEADLINE, exporter.answer(stream)).await });
                }
            }
        }
    })))
}

impl Exporter {
    async fn answer(&self, mut stream: TcpStream) -> std::io::Result<()> {
        let (mut lines, mut head) =
            (BufReader::new((&mut stream).take(REQUEST_SIZE_MAX)).lines(), Vec::new());
        while let Ok(Some(line)) = lines.next_line().await
            && !line.is_empty()
        {
            head.push(line);
        }
        let headers = head.iter().filter_map(|line| line.split_once(':'));
        let mut credentials =
            headers.filter(|(name, _)| name.eq_ignore_ascii_case("authorization"));
        let token = credentials.find_map(|(_, value)| value.trim().strip_prefix("Bearer "));
        let (status, body) = match head.first().filter(|line| line.starts_with("GET /metrics ")) {
            None => ("404 Not Found", "only GET /metrics is served\n".to_owned()),
            Some(_) if !self.env.net().admits(token.unwrap_or_default().as_bytes()) => {
                ("401 Unauthorized", "give the shared token as a bearer token\n".to_owned())
            }
            Some(_) => ("200 OK", self.recorded.render() + &self.watermarks().await),
        };
        let kind = "Content-Type: text/plain; version=0.0.4\r\nConnection: close";
        let reply =
            format!("HTTP/1.1 {status}\r\n{kind}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(reply.as_bytes()).await
    }

    /// Read for each scrape, so that a changefeed which has gone leaves no series behind.
    async fn watermarks(&self) -> String {
        let Some(admin) = &self.admin else { return String::new() };
        let Ok(status) = admin.status().await else { return String::new() };
        let mut text = String::new();
        for (series, index) in
            ["changefeed_checkpoint_seconds", "changefeed_resolved_seconds"].into_iter().zip(0..)
        {
            text += &format!("# TYPE {series} gauge\n");
            for (name, marks) in
                status.feeds.iter().filter_map(|(name, feed)| Some((name, feed.job?)))
            {
                let seconds = [marks.checkpoint, marks.resolved][index].millis() as f64 / 1e3;
                text += &format!("{series}{{changefeed=\"{name}\"}} {seconds}\n");
            }
        }
        text
    }
}
