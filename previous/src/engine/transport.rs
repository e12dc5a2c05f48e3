use std::task::{Context, Poll};

use tower::Service;

/// Where further attempts are sent: a service, or a closure.
pub trait Transport<Request> {
    type Error;
    type Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>>;

    fn call(&mut self, request: Request) -> Self::Future;

    /// Gives up whatever `poll_ready` has reserved or queued for.
    fn release(&mut self);
}

/// A request's own clone of the inner service.
#[derive(Debug)]
pub struct Cloned<S>(pub S);

impl<S: Service<Request> + Clone, Request> Transport<Request> for Cloned<S> {
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> S::Future {
        self.0.call(request)
    }

    fn release(&mut self) {
        // A clone starts out not ready.
        self.0 = self.0.clone();
    }
}

/// An async closure, called once for each attempt.
#[derive(Debug)]
pub struct Repeated<F>(pub F);

impl<F, Fut, T, E> Transport<()> for Repeated<F>
where
    F: FnMut() -> Fut,
    Fut: Future<Output = Result<T, E>>,
{
    type Error = E;
    type Future = Fut;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), E>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, (): ()) -> Fut {
        (self.0)()
    }

    fn release(&mut self) {}
}
