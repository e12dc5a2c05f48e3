use std::convert::Infallible;
use std::marker::PhantomData;

use bytes::Bytes;
use http::{HeaderMap, Request, Response, StatusCode};
use http_body::Body;

use super::{Dialect, RequestBody, ResponseBody, hint};
use crate::engine::{Answer, Error, Report};

/// The request and response types of one library, and how they map to those of `http`.
pub trait Wire {
    type Request;
    type Outgoing;
    type Dialect: Dialect;
    type Response;
    type Incoming: Body<Data = Bytes>;
    type Ok;
    type Err;

    /// Whether one call may send several requests, as a client that follows redirects does.
    const COMPOUND: bool = false;
    /// Whether the requests come from callers, who choose the authority and the key.
    const SERVES: bool = false;

    fn request(request: Request<Self::Outgoing>) -> Option<Self::Request>;

    fn head(response: &Self::Response) -> (StatusCode, &HeaderMap);

    fn open(response: Self::Response) -> Response<Self::Incoming>;

    fn close(response: Response<ResponseBody<Self::Incoming>>) -> Self::Ok;

    /// Hands over a response that has not been touched.
    #[inline]
    fn pass(response: Self::Response) -> Self::Ok {
        Self::close(Self::open(response).map(ResponseBody::new))
    }

    fn fail(error: Error) -> Result<Self::Ok, Self::Err>;
}

/// The types of `http` themselves, in dialect `D` and with errors of type `E`.
pub struct HttpWire<B, D, R, E>(PhantomData<fn(B, D, R, E)>);

pub type ClientWire<B, R> = HttpWire<B, <B as RequestBody>::Dialect, R, Error>;
pub type ServerWire<B, R> = HttpWire<B, <B as RequestBody>::Dialect, R, Infallible>;

/// How one side of a connection reports that there is no response.
pub trait Side: Sized {
    const SERVES: bool;

    fn fail<B: Default>(error: Error) -> Result<Response<B>, Self>;
}

impl Side for Error {
    const SERVES: bool = false;

    fn fail<B: Default>(error: Error) -> Result<Response<B>, Self> {
        Err(error)
    }
}

impl Side for Infallible {
    const SERVES: bool = true;

    fn fail<B: Default>(error: Error) -> Result<Response<B>, Self> {
        Ok(error.into_response())
    }
}

impl<B, D: Dialect, R: Body<Data = Bytes>, E: Side> Wire for HttpWire<B, D, R, E> {
    type Request = Request<B>;
    type Outgoing = B;
    type Dialect = D;
    type Response = Response<R>;
    type Incoming = R;
    type Ok = Response<ResponseBody<R>>;
    type Err = E;

    const SERVES: bool = E::SERVES;

    fn request(request: Request<B>) -> Option<Request<B>> {
        Some(request)
    }

    #[inline]
    fn head(response: &Response<R>) -> (StatusCode, &HeaderMap) {
        (response.status(), response.headers())
    }

    #[inline]
    fn open(response: Response<R>) -> Response<R> {
        response
    }

    #[inline]
    fn close(response: Self::Ok) -> Self::Ok {
        response
    }

    fn fail(error: Error) -> Result<Self::Ok, E> {
        E::fail(error)
    }
}

impl Error {
    /// What a gateway answers in place of the missing response: an empty 504 after a timeout, and
    /// an empty 502 otherwise. It carries the report, and the layer's exhaustion marker.
    pub fn into_response<B: Default>(self) -> Response<B> {
        let mut response = Response::new(B::default());
        *response.status_mut() = if self.is_timeout() {
            StatusCode::GATEWAY_TIMEOUT
        } else {
            StatusCode::BAD_GATEWAY
        };
        if self.is_marked() {
            hint::mark(response.headers_mut());
        }
        response.extensions_mut().insert(self.report().clone());
        response
    }
}

/// A response that came through the layer.
pub trait Reported {
    /// What it took to get this response.
    ///
    /// The report is in the response's extensions, except after a first-try success, where nothing
    /// is attached and the report made here has no duration.
    fn report(&self) -> Report;
}

impl<B> Reported for Response<B> {
    fn report(&self) -> Report {
        Report::of(self.status(), self.extensions())
    }
}

impl Report {
    pub(crate) fn of(status: StatusCode, extensions: &http::Extensions) -> Self {
        let first_try = || Self::first_try(Answer::Status(status.as_u16()), None);
        extensions.get().cloned().unwrap_or_else(first_try)
    }
}
