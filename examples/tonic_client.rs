//! A generated tonic client with retries: `cargo run --example tonic_client`
//!
//! It calls the standard health service, whose generated code comes with `tonic-health`.

use std::sync::atomic::{AtomicU32, Ordering};

use tonic::transport::{Channel, Server, server::TcpIncoming};
use tonic::{Code, Status};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::Layer;
use tower_reprise::{BoxError, Match, Policy, Report, RetryLayer, Routes};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let channel = Channel::from_shared(flaky_server()?)?.connect_lazy();

    // Listing codes declares this service's calls safe to repeat. Others are retried only if unsent.
    let safe = Policy::builder().grpc_codes([Code::Unavailable]).build()?;
    let routes = Routes::builder(Policy::default())
        .route(Match::path("/grpc.health.v1.Health/{method}"), safe)
        .build()?;
    let mut client = HealthClient::new(RetryLayer::new(routes).layer(channel));

    let response = client.check(HealthCheckRequest::default()).await?;
    println!("{:?}", response.get_ref().status());
    if let Some(report) = response.extensions().get::<Report>() {
        println!("{report:#}");
    }
    Ok(())
}

/// Turns the first two calls away.
fn flaky_server() -> Result<String, BoxError> {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let flaky = |call| match CALLS.fetch_add(1, Ordering::Relaxed) {
        0 | 1 => Err(Status::unavailable("starting up")),
        _ => Ok(call),
    };
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
    let url = format!("http://{}", incoming.local_addr()?);
    let (_, health) = tonic_health::server::health_reporter();
    let mut server = Server::builder().layer(tonic::service::InterceptorLayer::new(flaky));
    tokio::spawn(server.add_service(health).serve_with_incoming(incoming));
    Ok(url)
}
