//! The reqwest client that a layer builds, with TLS.

use tower_reprise::{BoxError, Endpoints, Match, Policy, Reported, RetryLayer, Routes};

use crate::pods::{CERTIFICATE, Dns, NAME, Pod};

#[tokio::test]
async fn reqwest_keeps_the_name_in_tls_at_every_address() -> Result<(), BoxError> {
    crate::install_tls();
    let spread = Routes::builder(Policy::default()).route_to(
        Match::host(NAME),
        Policy::default(),
        Endpoints::dns(),
    );
    let (spread, default) = (spread.build()?, Routes::from(Policy::default()));
    for (routes, is_spread) in [(default, false), (spread, true)] {
        for version in [http::Version::HTTP_11, http::Version::HTTP_2] {
            let pods = [503, 200, 200].map(|status| Pod::start(status, true));
            let root = reqwest::Certificate::from_der(&CERTIFICATE.0)?;
            let client = RetryLayer::new(routes.clone()).reqwest_with_resolver(
                Dns::of(&pods),
                move |builder| {
                    let builder = builder.no_proxy().tls_certs_only([root.clone()]);
                    if version == http::Version::HTTP_11 {
                        builder.http1_only()
                    } else {
                        builder
                    }
                },
            )?;
            let mut attempts = 0;
            for _ in 0..200 {
                let response = client.get(format!("https://{NAME}/")).send().await?;
                assert_eq!(
                    (response.status().as_u16(), response.version()),
                    (200, version)
                );
                attempts += response.report().attempts();
            }
            let used = pods[1..].iter().filter(|pod| !pod.seen().is_empty());
            assert_eq!(used.count(), if is_spread { 2 } else { 1 });
            assert!(attempts <= 210, "{attempts}");
        }
    }
    Ok(())
}
