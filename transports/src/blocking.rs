//! Waiting for a future in a method that is not async.

/// Blocks this thread, which may be in a tokio task whose budget nothing would renew.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    futures::executor::block_on(tokio::task::coop::unconstrained(future.into_future()))
}
