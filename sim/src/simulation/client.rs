//! The two kinds of client: one that judges its own requests, and one whose calls go into a history.

use std::fmt::{self, Debug, Display};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use proptest::prelude::{Just, Strategy, prop};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Callback, NotApplied, Result};
use crate::Reply;
use crate::history::{History, Model};

pub(super) trait Client: Send + Sync + 'static {
    type Op: Clone + Debug + Display + Serialize + DeserializeOwned + Send + Sync;
    /// What the calls of one run share.
    type Shared: Clone + Default + Send + Sync;

    fn operations() -> impl Strategy<Value = Vec<Self::Op>>;
    /// The calls that must be answered once faults have stopped.
    fn last_operations() -> Vec<Self::Op>;
    fn subjects(op: &Self::Op) -> Vec<String>;
    fn perform(
        &self,
        shared: &Self::Shared,
        op: Self::Op,
    ) -> LocalBoxFuture<'static, Result<Reply>>;
}

/// It gets its number when it starts, so that shrinking cannot give two requests the same one.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Request {
    Request,
}

impl Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a request")
    }
}

pub(super) struct Requests(pub(super) Callback<u64>);

impl Client for Requests {
    type Op = Request;
    type Shared = Arc<AtomicU64>;

    fn operations() -> impl Strategy<Value = Vec<Request>> {
        prop::collection::vec(Just(Request::Request), 1..40)
    }

    fn last_operations() -> Vec<Request> {
        vec![Request::Request]
    }

    fn subjects(_: &Request) -> Vec<String> {
        Vec::new()
    }

    fn perform(
        &self,
        started: &Self::Shared,
        _: Request,
    ) -> LocalBoxFuture<'static, Result<Reply>> {
        let number = started.fetch_add(1, Ordering::Relaxed) + 1;
        let request = self.0(number);
        async move { request.await.map(|()| Reply::Acknowledged(format!("as number {number}"))) }
            .boxed_local()
    }
}

pub(super) struct ModelCalls<M: Model>(pub(super) Callback<M::Call, M::Answer>);

impl<M: Model> Client for ModelCalls<M> {
    type Op = M::Call;
    type Shared = History<M>;

    fn operations() -> impl Strategy<Value = Vec<M::Call>> {
        M::calls()
    }

    fn last_operations() -> Vec<M::Call> {
        M::last_calls()
    }

    fn subjects(call: &M::Call) -> Vec<String> {
        vec![M::subject(call)]
    }

    fn perform(
        &self,
        history: &History<M>,
        call: M::Call,
    ) -> LocalBoxFuture<'static, Result<Reply>> {
        let pending = history.begin(call.clone());
        let answer = self.0(call);
        Box::pin(async move {
            match answer.await {
                Ok(answer) => {
                    let reply = Reply::Acknowledged(answer.to_string());
                    Ok(pending.answer(answer).map(|()| reply)?)
                }
                Err(error) if error.is::<NotApplied>() => {
                    pending.not_applied().map_or_else(|v| Err(v.into()), |()| Err(error))
                }
                Err(error) => Err(error),
            }
        })
    }
}
