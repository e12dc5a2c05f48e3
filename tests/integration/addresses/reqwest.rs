//! What a reqwest client that the layer has built is sure of.

use reqwest::redirect::Policy as Redirects;
use tower_reprise::{Override, Reported, StopReason};

use crate::support::pods::Dns;
use crate::support::rig::*;
use crate::support::server::*;

#[tokio::test]
async fn a_refused_post_is_retried_only_if_it_is_known_that_no_redirect_came_first() {
    let (_holder, closed) = closed_port();
    let closed = Link::Http1.url(closed);
    let setups: [(fn(reqwest::ClientBuilder) -> _, _); 3] = [
        (|builder| builder, 5),
        (|builder| builder.redirect(Redirects::none()), 5),
        (|builder| builder.redirect(Redirects::limited(3)), 1),
    ];
    for (configure, attempts) in setups {
        let client = instant(exact())
            .reqwest(move |builder| configure(builder.no_proxy()))
            .unwrap();
        let error = client.post(&closed).body("pay").send().await.unwrap_err();
        assert_eq!(error.report().attempts(), attempts);
        assert!(error.downcast_ref::<reqwest::Error>().unwrap().is_connect());
    }
    let client = instant(exact())
        .reqwest(|builder| builder.no_proxy())
        .unwrap();
    for act in [Act::SeeOther(closed.clone()), Act::Moved(closed)] {
        let server = Server::start(Link::Http1, [act]);
        let error = client
            .post(&server.url)
            .body("pay")
            .send()
            .await
            .unwrap_err();
        assert_eq!(
            (error.report().stop_reason(), server.arrivals()),
            (StopReason::Unsafe, 1)
        );
        assert!(error.downcast_ref::<reqwest::Error>().unwrap().is_connect());
    }
}

#[tokio::test]
async fn redirects_work_with_a_body_and_end_at_reqwests_limit() {
    let target = Server::start(Link::Http1, [200]);
    let server = Server::start(Link::Http1, [Act::Moved(target.url.clone())]);
    let client = instant(exact())
        .reqwest(|builder| builder.no_proxy())
        .unwrap();
    let response = client.post(&server.url).json(&[1, 2]).send().await.unwrap();
    assert_eq!(
        (response.url().as_str(), target.bodies()),
        (&*target.url, vec!["[1,2]".into()])
    );

    let endless = Server::start(Link::Http1, [Act::Moved("/".into())]);
    let error = client.get(&endless.url).send().await.unwrap_err();
    assert_eq!(
        (error.report().stop_reason(), endless.arrivals()),
        (StopReason::Permanent, 11)
    );
}

#[tokio::test]
async fn a_request_keeps_all_that_its_builder_was_given() {
    let server = Server::start(Link::Http1, [503, 200]);
    let client = instant(exact())
        .reqwest(|builder| builder.no_proxy().user_agent("shop"))
        .unwrap();
    let request = client
        .post(&server.url)
        .query(&[("page", 2)])
        .bearer_auth("key")
        .header("x-own", "1");
    let request = request
        .form(&[("a", "b c")])
        .with_override(Override::new().idempotent(true));
    assert_eq!(request.send().await.unwrap().report().attempts(), 2);
    for Applied { head, body, .. } in server.applied() {
        let headers = ["user-agent", "authorization", "x-own"].map(|name| &head.headers[name]);
        assert_eq!(headers, ["shop", "Bearer key", "1"]);
        assert_eq!(
            (head.uri.query(), &body[..]),
            (Some("page=2"), &b"a=b+c"[..])
        );
    }
    assert_eq!(
        client
            .get("no url")
            .send()
            .await
            .unwrap_err()
            .report()
            .attempts(),
        0
    );
}

#[test]
fn a_closure_that_replaces_the_resolver_is_refused_with_the_fix() {
    let layer = layer(exact());
    for built in [
        layer.reqwest(|builder| builder.dns_resolver(Dns::default())),
        layer.reqwest(|_| reqwest::Client::builder()),
    ] {
        assert!(
            built
                .unwrap_err()
                .to_string()
                .contains("`reqwest_with_resolver`")
        );
    }
}

#[tokio::test]
async fn a_name_that_goes_through_a_proxy_is_never_looked_up() {
    let (proxy, dns) = (Server::start(Link::Http1, [503, 503, 200]), Dns::default());
    let via = reqwest::Proxy::all(&proxy.url).unwrap();
    let client = instant(exact())
        .reqwest_with_resolver(dns.clone(), move |builder| builder.proxy(via.clone()));
    let response = client
        .unwrap()
        .get("http://hidden.test/")
        .send()
        .await
        .unwrap();
    assert_eq!((response.report().attempts(), dns.lookups()), (3, 0));
}
