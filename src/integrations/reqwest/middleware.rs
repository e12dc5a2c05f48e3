//! The layer as a middleware of `reqwest-middleware`.

use std::error::Error as StdError;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::{fmt, io};

use bytes::Bytes;
use http::Extensions;
use http_body::{Body, Frame};
use reqwest::{Request, Response};
use reqwest_middleware::{Error as TheirError, Middleware, Next};
use tower::Service;

use super::service::Kept;
use super::setup;
use crate::http::Inner;
use crate::layer::{Client, Override, RetryLayer};
use crate::report::Error;
use crate::sync::{Mutex, lock};

type Handling<'a, E> = Pin<Box<dyn Future<Output = Result<Response, E>> + Send + 'a>>;

/// Retries everything after it in the client's list. It honours an [`Override`] that was given with
/// `with_extension`, and does not resume downloads.
///
/// The last attempt's error comes back as it is, and the layer's own timeouts answer `is_timeout`. After
/// an error, the [`Report`](crate::Report) is in the extensions that were given to `execute_with_extensions`.
impl Middleware for RetryLayer<Client> {
    fn handle<'life0, 'life1, 'life2, 'all>(
        &'life0 self,
        mut request: Request,
        extensions: &'life1 mut Extensions,
        next: Next<'life2>,
    ) -> Handling<'all, TheirError>
    where
        'life0: 'all,
        'life1: 'all,
        'life2: 'all,
    {
        Box::pin(async move {
            let own = extensions.get::<Override>().cloned();
            let shared = Mutex::new(extensions);
            let rest = Downstream(next, &shared);
            let mut service = self.wrap(rest, Some(Inner::ReqwestStack), Client::NEW, own);
            let begun: (Kept<Client>, _) = service.begin_reqwest(&mut request, |_| setup::UNSEEN);
            let result = service.start(begun, request).await;
            result.map_err(|error| {
                lock(&shared).insert(error.report().clone());
                convert(error)
            })
        })
    }
}

/// The middlewares after ours, and the client.
#[derive(Clone)]
struct Downstream<'a, 'b>(Next<'a>, &'a Mutex<&'b mut Extensions>);

impl<'a> Service<Request> for Downstream<'a, '_> {
    type Response = Response;
    type Error = Opaque;
    type Future = Handling<'a, Opaque>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Opaque>> {
        Poll::Ready(Ok(()))
    }

    /// A hedge runs beside another attempt, so each works on a copy of the extensions.
    fn call(&mut self, request: Request) -> Self::Future {
        let Self(next, shared) = self.clone();
        let mut own = lock(shared).clone();
        Box::pin(async move {
            let result = next.run(request, &mut own).await;
            **lock(shared) = own;
            result.map_err(Opaque)
        })
    }
}

/// Their error, with what it holds as its source. Its own `source` skips that.
#[derive(Debug)]
struct Opaque(TheirError);

impl fmt::Display for Opaque {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a middleware or the client failed")
    }
}

impl StdError for Opaque {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(match &self.0 {
            TheirError::Middleware(error) => error.as_ref(),
            TheirError::Reqwest(error) => error,
        })
    }
}

fn convert(error: Error) -> TheirError {
    match error.downcast::<Opaque>() {
        Ok((Opaque(theirs), _)) => theirs,
        Err(error) if error.is_timeout() => timeout(error),
        Err(error) => TheirError::middleware(error),
    }
}

/// Only a `reqwest::Error` answers `is_timeout`, and a body that fails is the one way to make one
/// with a cause of our own.
fn timeout(error: Error) -> TheirError {
    struct Failing(Option<io::Error>);

    impl Body for Failing {
        type Data = Bytes;
        type Error = io::Error;

        fn poll_frame(
            mut self: Pin<&mut Self>,
            _: &mut Context<'_>,
        ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
            Poll::Ready(self.0.take().map(Err))
        }
    }

    let mut body = reqwest::Body::wrap(Failing(Some(io::Error::new(
        io::ErrorKind::TimedOut,
        error,
    ))));
    match Pin::new(&mut body).poll_frame(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Some(Err(error))) => error.into(),
        _ => TheirError::middleware(io::Error::from(io::ErrorKind::TimedOut)),
    }
}
