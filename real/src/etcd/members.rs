//! Sends each call to a member of the cluster that answers.
//!
//! `etcd-client` takes a list of endpoints, but picks one at random for each call and fails the call
//! if that member is down. So there is one client for each member here, and all calls go to the same
//! member until one of them fails there.

use std::error::Error as _;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crashlab_env::meta_store::MetaError;
use etcd_client::{Client, ConnectOptions, Error};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tonic::Code;

/// No new try begins once a call has taken this long. It outlasts several elections.
const PATIENCE: Duration = Duration::from_secs(8);
/// A call that may be repeated waits this long for a member. The wait doubles once every member has
/// had a try, so that a slow cluster is still served.
const FIRST_WAIT: Duration = Duration::from_secs(1);
const PAUSE_BETWEEN_ROUNDS: Duration = Duration::from_millis(100);
/// What etcd says of a token that has expired or that predates a change to its users. Version 3.4 uses
/// the last wording. Later ones use the second, with the code of a permanent error.
const STALE_TOKEN: [&str; 3] =
    ["invalid auth token", "revision of auth store is old", "revision in header is old"];

/// What may be done after a try whose outcome is unknown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Repeat {
    /// The call may be made again.
    Freely,
    /// It is made again only if the try certainly had no effect.
    OnlyIfRejected,
}

/// A call's result, and whether an earlier try of it may have taken effect too.
pub(super) struct Answer<T> {
    pub(super) value: T,
    pub(super) follows_unknown_try: bool,
}

struct Member {
    endpoint: String,
    /// Absent until it is first needed, and after a failure. A new client logs in again.
    client: Mutex<Option<Client>>,
}

pub(super) struct Members {
    members: Vec<Member>,
    options: ConnectOptions,
    /// Counts failures. The member in use is the one at this position, modulo their number.
    turn: AtomicUsize,
}

/// Why a try failed.
enum Failure {
    /// The member could not be reached, so nothing was sent.
    Unreachable(MetaError),
    /// The member turned the call away before acting on it.
    Rejected(MetaError),
    Unknown(MetaError),
    /// Every member would say the same.
    Final(MetaError),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let Error::GRpcStatus(status) = &error else { return Self::of(super::failure(error)) };
        let mut causes = std::iter::successors(status.source(), |cause| (*cause).source());
        let unavailable = || MetaError::Unavailable(status.message().to_owned());
        let needs_login = STALE_TOKEN.iter().any(|text| status.message().contains(text));
        if causes.any(|cause| cause.is::<tonic::ConnectError>()) {
            Self::Unreachable(unavailable())
        } else if needs_login
            || status.code() == Code::Unavailable && status.message().ends_with("no leader")
        {
            Self::Rejected(unavailable())
        } else {
            Self::of(super::failure(error))
        }
    }
}

impl Failure {
    fn of(error: MetaError) -> Self {
        match error {
            MetaError::Unavailable(_) => Self::Unknown(error),
            _ => Self::Final(error),
        }
    }
}

/// Moves on to the next member when it is dropped, unless the member has answered. That covers a
/// member which hangs until the caller's own deadline.
struct Try<'a> {
    members: &'a Members,
    turn: usize,
    is_answered: bool,
}

impl Drop for Try<'_> {
    fn drop(&mut self) {
        let Self { members, turn, is_answered } = *self;
        let (next, order) = (turn.wrapping_add(1), Ordering::Relaxed);
        // Of the calls that fail together, only the first moves on.
        if !is_answered && members.turn.compare_exchange(turn, next, order, order).is_ok() {
            members.at(turn).client.lock().take();
        }
    }
}

impl Members {
    pub(super) fn new(endpoints: &[String], options: ConnectOptions) -> Result<Self, MetaError> {
        if endpoints.is_empty() {
            return Err(MetaError::Refused("no endpoint was given".to_owned()));
        }
        let member =
            |endpoint: &String| Member { endpoint: endpoint.clone(), client: Mutex::new(None) };
        Ok(Self {
            members: endpoints.iter().map(member).collect(),
            options,
            turn: AtomicUsize::new(0),
        })
    }

    fn at(&self, turn: usize) -> &Member {
        &self.members[turn % self.members.len()]
    }

    async fn client(&self, member: &Member) -> Result<Client, Failure> {
        if let Some(client) = member.client.lock().clone() {
            return Ok(client);
        }
        match Client::connect([&member.endpoint], Some(self.options.clone())).await {
            Ok(client) => Ok(member.client.lock().insert(client).clone()),
            // Only the login was sent.
            Err(error) => Err(match error.into() {
                Failure::Unknown(error) => Failure::Rejected(error),
                failure => failure,
            }),
        }
    }

    /// Makes a call, on one member after another until it is answered. It gives up at once if no
    /// member can be reached.
    pub(super) async fn call<T, F>(
        &self,
        repeat: Repeat,
        call: impl Fn(Client) -> F,
    ) -> Result<Answer<T>, MetaError>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let (began, count) = (Instant::now(), self.members.len());
        let (mut tries, mut unreachable, mut follows_unknown_try) = (0, 0, false);
        let mut wait = if repeat == Repeat::Freely { FIRST_WAIT } else { Duration::MAX };
        loop {
            let turn = self.turn.load(Ordering::Relaxed);
            let mut this_try = Try { members: self, turn, is_answered: false };
            let send = async { Ok(call(self.client(self.at(turn)).await?).await?) };
            let silent =
                || MetaError::Unavailable(format!("{} does not answer", self.at(turn).endpoint));
            let result =
                timeout(wait, send).await.unwrap_or_else(|_| Err(Failure::Unknown(silent())));
            this_try.is_answered = matches!(result, Ok(_) | Err(Failure::Final(_)));
            drop(this_try);
            unreachable =
                if matches!(result, Err(Failure::Unreachable(_))) { unreachable + 1 } else { 0 };
            let error = match result {
                Ok(value) => return Ok(Answer { value, follows_unknown_try }),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Unknown(error)) if repeat == Repeat::OnlyIfRejected => {
                    return Err(error);
                }
                Err(Failure::Unknown(error)) => {
                    follows_unknown_try = true;
                    error
                }
                Err(Failure::Unreachable(error) | Failure::Rejected(error)) => error,
            };
            if unreachable == count || began.elapsed() >= PATIENCE {
                return Err(error);
            }
            tracing::debug!(%error, "trying the next member of etcd");
            tries += 1;
            if tries % count == 0 {
                wait = wait.saturating_mul(2);
                sleep(PAUSE_BETWEEN_ROUNDS).await;
            }
        }
    }
}
