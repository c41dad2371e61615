//! Requests and replies over connections, one frame each. Data nodes and a capture's control port
//! both use this, each with frames of its own format.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use crashlab_env::{DynConnection, DynEnv, DynListener, Instant, Limit};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

/// A client keeps an idle connection for this many deadlines, and a server for twice as long.
const IDLE_DEADLINES: u32 = 5;
/// A client's further calls to one server wait, so that a thousand tables need no thousand sockets.
const CALLS_MAX: Limit = Limit::new("rpc-calls", 64, 8);
/// The wait after a failed `accept` doubles from the first of these to the second.
const ACCEPT_RETRY_MIN: Duration = Duration::from_millis(5);
const ACCEPT_RETRY_MAX: Duration = Duration::from_secs(1);

/// A client's way to one server.
pub(crate) struct Peer {
    env: DynEnv,
    deadline: Duration,
    /// The connections that are not in use, and when each one's last request was sent.
    idle: Mutex<Vec<(DynConnection, Instant)>>,
    turns: Semaphore,
}

impl Peer {
    pub(crate) fn new(env: DynEnv, deadline: Duration) -> Self {
        Self { turns: Semaphore::new(env.limit(CALLS_MAX)), env, deadline, idle: Mutex::default() }
    }

    /// Sends one request, and waits for the reply until the deadline. `address` is awaited only if a
    /// new connection is needed. `unavailable` makes the error for an exchange that has failed.
    pub(crate) async fn call<X: Send>(
        &self,
        address: impl Future<Output = Result<String, X>> + Send,
        request: Bytes,
        unavailable: impl Fn(String) -> X + Sync,
    ) -> Result<Bytes, X> {
        let failed = |reason: String| {
            // What broke one connection has probably broken the others.
            drop(std::mem::take(&mut *self.idle.lock()));
            unavailable(reason)
        };
        let attempt = async {
            let _turn = self.turns.acquire().await;
            let connection = match self.take_idle() {
                Some(connection) => connection,
                None => {
                    let connected = self.env.net().connect(&address.await?).await;
                    connected.map_err(|error| failed(error.to_string()))?
                }
            };
            // The server's wait begins with its reply, which a held-up client may read much later.
            let sent = self.env.now();
            let reply = exchange(&connection, request).await;
            let reply = reply.map_err(|error| failed(error.to_string()))?;
            // A server hangs up on a client that takes longer than the deadline to read a reply.
            if self.env.now() - sent < self.deadline {
                self.idle.lock().push((connection, sent));
            }
            Ok(reply)
        };
        self.env.timeout(self.deadline, attempt).await.map_err(|error| failed(error.to_string()))?
    }

    fn take_idle(&self) -> Option<DynConnection> {
        let (mut idle, kept_for) = (self.idle.lock(), self.deadline.saturating_mul(IDLE_DEADLINES));
        idle.retain(|(_, since)| self.env.now() - *since < kept_for);
        idle.pop().map(|(connection, _)| connection)
    }
}

async fn exchange(connection: &DynConnection, request: Bytes) -> io::Result<Bytes> {
    connection.send(request).await?;
    connection.receive().await?.ok_or_else(|| io::Error::other("it closed the connection"))
}

/// Answers requests for ever. At `connections_max` it closes the connection that has been idle the
/// longest, and new ones wait until it has.
pub(crate) async fn serve<F: Future<Output = Bytes> + Send + 'static>(
    env: &DynEnv,
    listener: &mut DynListener,
    deadline: Duration,
    connections_max: usize,
    answer: impl Fn(Bytes) -> F + Clone + Send + Sync + 'static,
) -> Infallible {
    let (mut connections, crowded) = (FuturesUnordered::new(), Arc::new(Notify::new()));
    let mut wait = ACCEPT_RETRY_MIN;
    loop {
        if connections.len() >= connections_max {
            crowded.notify_one();
        }
        tokio::select! {
            biased;
            Some(_) = connections.next() => {}
            accepted = listener.accept(), if connections.len() < connections_max => match accepted {
                Ok(connection) => {
                    wait = ACCEPT_RETRY_MIN;
                    let conversation = converse(env.clone(), connection, deadline, crowded.clone(), answer.clone());
                    connections.push(env.spawn(conversation));
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    env.sleep(wait).await;
                    wait = ACCEPT_RETRY_MAX.min(wait * 2);
                }
            },
        }
    }
}

/// Answers requests until the connection ends or falls silent. That is the client's to report.
async fn converse<F: Future<Output = Bytes>>(
    env: DynEnv,
    connection: DynConnection,
    deadline: Duration,
    crowded: Arc<Notify>,
    answer: impl Fn(Bytes) -> F,
) {
    let next_request = || async {
        tokio::select! {
            biased;
            request = connection.receive() => request.ok().flatten(),
            () = crowded.notified() => None,
        }
    };
    // A client connects in order to send a request, and gives that up at the deadline.
    let mut idle = deadline.saturating_mul(2);
    while let Ok(Some(request)) = env.timeout(idle, next_request()).await {
        idle = deadline.saturating_mul(2 * IDLE_DEADLINES);
        let reply = answer(request).await;
        if !matches!(env.timeout(deadline, connection.send(reply)).await, Ok(Ok(()))) {
            break;
        }
    }
}
