//! Work that must not stop halfway.

use crashlab_env::Env;
use tokio::sync::oneshot;

/// Runs `work` to its end even if the caller gives up. A file call whose future is dropped can
/// still land later, so whatever lock orders such calls must be held by `work` itself.
pub(crate) async fn uninterrupted<T: Send + 'static>(
    env: &impl Env,
    work: impl Future<Output = T> + Send + 'static,
) -> Option<T> {
    let (sender, result) = oneshot::channel();
    env.spawn(async move { sender.send(work.await).is_ok() }).detach();
    result.await.ok()
}
