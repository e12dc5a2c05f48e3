use reqwest::{RequestBuilder, Response};
use tower::Service;

use crate::http::Inner;
use crate::layer::{Override, RetryLayer};
use crate::report::Error;
use crate::resume::Resuming;

/// Sends a request of a reqwest client that you already have through a [`RetryLayer`]. A client from
/// [`RetryLayer::reqwest`] needs none of the care below.
///
/// reqwest follows redirects inside one call, so a connect error does not prove that a POST was
/// never sent. To have those retried, build the client with `redirect::Policy::none()` and give the
/// policy [`sends_once`](crate::PolicyBuilder::sends_once).
///
/// reqwest also resends a request by itself after an HTTP/2 GOAWAY, and that request may have run.
/// The layer prevents this for an unsafe request, unless it has a body in memory and may have to
/// follow a redirect with it. `retry(reqwest::retry::never())` on the client prevents it for all.
///
/// ```no_run
/// use tower_reprise::{Policy, RequestBuilderExt, RetryLayer};
///
/// # async fn example() -> Result<(), tower_reprise::BoxError> {
/// let (client, retry) = (reqwest::Client::new(), RetryLayer::new(Policy::default()));
/// let text = client.get("http://localhost:8080/").send_with(&retry).await?.text().await?;
/// # Ok(()) }
/// ```
pub trait RequestBuilderExt {
    /// Like `send`, with retries. A download that breaks off is [resumed](RetryLayer::resuming).
    fn send_with(
        self,
        layer: &RetryLayer,
    ) -> impl Future<Output = Result<Response, Error>> + Send + use<Self>;

    /// Like [`send_with`](Self::send_with), with settings for this request alone.
    fn send_with_override(
        self,
        layer: &RetryLayer,
        own: Override,
    ) -> impl Future<Output = Result<Response, Error>> + Send + use<Self>;
}

impl RequestBuilderExt for RequestBuilder {
    fn send_with(
        self,
        layer: &RetryLayer,
    ) -> impl Future<Output = Result<Response, Error>> + Send + use<> {
        send(self, layer, None)
    }

    fn send_with_override(
        self,
        layer: &RetryLayer,
        own: Override,
    ) -> impl Future<Output = Result<Response, Error>> + Send + use<> {
        send(self, layer, Some(own))
    }
}

fn send(
    builder: RequestBuilder,
    layer: &RetryLayer,
    own: Option<Override>,
) -> impl Future<Output = Result<Response, Error>> + Send + use<> {
    let (client, request) = builder.build_split();
    let mut client = layer.wrap(client, Some(Inner::Reqwest), Resuming(()), own);
    // A reqwest client is always ready.
    async move { client.call(request.map_err(Error::unbuilt)?).await }
}
