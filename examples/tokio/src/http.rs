//! The HTTP endpoint: `GET /role`, and `GET /keys/KEY` on the leader.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::{Request, StatusCode};
use axum::routing::get;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::Result;
use crate::member::Member;
use crate::proto::Command;
use crate::server::to_the_end;

const ATTEMPT: Duration = Duration::from_millis(100);

/// A member's HTTP port is the one after its gRPC port.
pub fn address_of(member: &str) -> Result<(String, u16)> {
    let (host, port) = member.rsplit_once(':').ok_or("an address needs a port")?;
    Ok((host.to_owned(), port.parse::<u16>()?.checked_add(1).ok_or("the port is too high")?))
}

pub fn routes(member: Arc<Member>) -> Router {
    Router::new().route("/role", get(role)).route("/keys/{key}", get(read)).with_state(member)
}

async fn role(State(member): State<Arc<Member>>) -> &'static str {
    if member.lock().await.is_ok_and(|state| state.is_leader) { "leader" } else { "backup" }
}

async fn read(
    State(member): State<Arc<Member>>,
    Path(key): Path<String>,
) -> std::result::Result<String, StatusCode> {
    let answer = to_the_end(member.execute(Command { key, ..Command::default() })).await;
    answer
        .map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?
        .into_inner()
        .value
        .ok_or(StatusCode::NOT_FOUND)
}

/// Asks the members in turn, until one says that it is the leader.
pub async fn find_leader<'a>(members: &[&'a str]) -> Result<&'a str> {
    for member in members.iter().cycle() {
        if matches!(timeout(ATTEMPT, is_leader(member)).await, Ok(Ok(true))) {
            return Ok(member);
        }
        sleep(ATTEMPT).await;
    }
    Err("there are no members".into())
}

async fn is_leader(member: &str) -> Result<bool> {
    let stream = TcpStream::connect(address_of(member)?).await?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let response = sender
        .send_request(Request::get("/role").header("host", member).body(String::new())?)
        .await?;
    Ok(response.collect().await?.to_bytes() == "leader")
}
