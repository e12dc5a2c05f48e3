//! The requests of a [`ReqwestClient`]. reqwest's own builder would send them with no retries.

use std::fmt::Display;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Method, Version};
use reqwest::{Body, IntoUrl, RequestBuilder, Response};
use serde::Serialize;
use tower::Service;

use super::client::ReqwestClient;
use crate::layer::Override;
use crate::report::Error;

/// A request of a [`ReqwestClient`], with the methods of reqwest's `RequestBuilder`.
#[must_use = "a request does nothing until it is sent"]
pub struct ReqwestBuilder {
    client: ReqwestClient,
    request: RequestBuilder,
    own: Option<Override>,
}

macro_rules! methods {
    ($($name:ident: $method:ident),*) => {$(
        #[doc = concat!("Starts a ", stringify!($method), " request.")]
        pub fn $name(&self, url: impl IntoUrl) -> ReqwestBuilder {
            self.request(Method::$method, url)
        }
    )*};
}

impl ReqwestClient {
    methods!(get: GET, head: HEAD, post: POST, put: PUT, patch: PATCH, delete: DELETE);

    /// Starts a request with any method.
    pub fn request(&self, method: Method, url: impl IntoUrl) -> ReqwestBuilder {
        let request = self.dialer.parts().0.request(method, url);
        ReqwestBuilder {
            client: self.clone(),
            request,
            own: None,
        }
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("As [`RequestBuilder::", stringify!($name), "`].")]
        pub fn $name(self, $($argument: $type),*) -> Self {
            self.map(|request| request.$name($($argument),*))
        }
    )*};
}

impl ReqwestBuilder {
    forward! {
        headers(headers: HeaderMap);
        basic_auth(username: impl Display, password: Option<impl Display>);
        bearer_auth(token: impl Display);
        query(query: &(impl Serialize + ?Sized));
        form(form: &(impl Serialize + ?Sized));
        json(json: &(impl Serialize + ?Sized));
        body(body: impl Into<Body>);
        timeout(timeout: Duration);
        version(version: Version);
    }

    /// As [`RequestBuilder::header`].
    pub fn header<K, V>(self, name: K, value: V) -> Self
    where
        HeaderName: TryFrom<K, Error: Into<http::Error>>,
        HeaderValue: TryFrom<V, Error: Into<http::Error>>,
    {
        self.map(|request| request.header(name, value))
    }

    /// Uses any other method of reqwest's builder, such as `multipart`.
    pub fn map(mut self, change: impl FnOnce(RequestBuilder) -> RequestBuilder) -> Self {
        self.request = change(self.request);
        self
    }

    /// Gives this request settings of its own.
    pub fn with_override(mut self, own: Override) -> Self {
        self.own = Some(own);
        self
    }

    /// Sends the request, with retries.
    pub fn send(self) -> impl Future<Output = Result<Response, Error>> + Send + use<> {
        let (request, mut service) = (self.request.build(), self.client.service(self.own));
        async move { service.call(request.map_err(Error::unbuilt)?).await }
    }
}

partial_debug!(ReqwestBuilder);
