use std::convert::Infallible;
use std::marker::PhantomData;

use bytes::Bytes;
use http::{HeaderMap, Request, Response, StatusCode};
use http_body::Body;

use super::{ResponseBody, grpc, hint};
use crate::engine::{Answer, Error, Report};

/// The request and response types of one library, and how they map to those of `http`.
pub trait Wire {
    type Request;
    type Outgoing;
    type Response;
    type Incoming: Body<Data = Bytes>;
    type Ok;
    type Err;

    /// Whether the client follows redirects unless it is told not to.
    const REDIRECTS: bool = false;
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

/// The types of `http` themselves, with errors of type `E`.
pub struct HttpWire<B, R, E>(PhantomData<fn(B, R, E)>);

pub type ClientWire<B, R> = HttpWire<B, R, Error>;
pub type ServerWire<B, R> = HttpWire<B, R, Infallible>;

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

impl<B, R: Body<Data = Bytes>, E: Side> Wire for HttpWire<B, R, E> {
    type Request = Request<B>;
    type Outgoing = B;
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
    /// an empty 502 otherwise. A gRPC call gets `DEADLINE_EXCEEDED` or `UNAVAILABLE` instead. It
    /// carries the report, and the layer's exhaustion marker.
    pub fn into_response<B: Default>(mut self) -> Response<B> {
        let (mut response, form) = (Response::new(B::default()), *self.reply_mut());
        match (form.grpc, self.is_timeout()) {
            (true, timed_out) => *response.headers_mut() = grpc::failure_headers(timed_out),
            (false, true) => *response.status_mut() = StatusCode::GATEWAY_TIMEOUT,
            (false, false) => *response.status_mut() = StatusCode::BAD_GATEWAY,
        }
        if form.marked {
            mark_exhausted(response.headers_mut(), form.grpc);
        }
        response.extensions_mut().insert(self.report().clone());
        response
    }
}

/// Tells the receiver not to retry, in the way that its protocol has for that.
pub fn mark_exhausted(headers: &mut HeaderMap, is_grpc: bool) {
    if is_grpc {
        grpc::mark_exhausted(headers);
    } else {
        hint::mark_exhausted(headers);
    }
}

/// The failure that a response shows by itself, if any.
pub fn failure(status: StatusCode, headers: &HeaderMap) -> Option<Answer> {
    match grpc::stated_code(headers) {
        Some(code @ 1..) => Some(Answer::Grpc(code)),
        _ => (status.as_u16() >= 400).then_some(Answer::Status(status.as_u16())),
    }
}

/// A response that came through the layer.
pub trait Reported {
    /// What it took to get this response.
    ///
    /// The report is in the response's extensions, except after a first-try success, where nothing
    /// is attached and the report made here has no duration. A failure that carries no report, such
    /// as one that never passed the layer, gives [`Unreported`](crate::StopReason::Unreported).
    fn report(&self) -> Report;
}

impl<B> Reported for Response<B> {
    fn report(&self) -> Report {
        Report::of(self.status(), self.headers(), self.extensions())
    }
}

impl Report {
    pub(crate) fn of(status: StatusCode, headers: &HeaderMap, attached: &http::Extensions) -> Self {
        let unattached = || match failure(status, headers) {
            Some(answer) => Self::unreported(answer),
            None => Self::first_try(Answer::Status(status.as_u16()), None),
        };
        attached.get().cloned().unwrap_or_else(unattached)
    }
}
