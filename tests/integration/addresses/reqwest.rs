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

#[tokio::test]
async fn what_a_redirects_target_says_does_not_make_a_post_safe() {
    use tower::{Layer, ServiceExt};
    use tower_reprise::RequestBuilderExt;

    let policy = || instant(exact().not_applied([429]).elsewhere([404]));
    let (built, own) = (
        policy().reqwest(|builder| builder.no_proxy()).unwrap(),
        reqwest::Client::builder().no_proxy().build().unwrap(),
    );
    let stack = tower_http::follow_redirect::FollowRedirect::new(Link::Http1.client());
    for (client, target) in [
        ("built", "/"),
        ("built", "/status"),
        ("own", "/?id=1"),
        ("stack", "/"),
    ] {
        for (first, posts) in [(Act::SeeOther(target.into()), 1), (429.into(), 5)] {
            let server = Server::start(Link::Http1, [first, 429.into()]);
            let report = match client {
                "built" => built.post(&server.url).send().await.unwrap().report(),
                "own" => own
                    .post(&server.url)
                    .send_with(&policy())
                    .await
                    .unwrap()
                    .report(),
                _ => (policy()
                    .layer(stack.clone())
                    .oneshot(request("POST", &server.url, ""))
                    .await)
                    .unwrap()
                    .report(),
            };
            let applied = server
                .applied()
                .into_iter()
                .filter(|one| one.head.method == "POST");
            assert_eq!(
                (report.attempts(), applied.count()),
                (posts, posts as usize),
                "{client} {target}"
            );
        }
    }
}

#[tokio::test]
async fn a_post_to_an_endpoint_is_not_taken_for_one_that_was_redirected() {
    let server = Server::start(Link::Http1, [429, 429, 200]);
    let endpoints = tower_reprise::Endpoints::replicas([format!("{}v1", server.url)]);
    let layer = crate::support::fleet::routed(exact().base(ms(0)).not_applied([429]), endpoints);
    let client = layer.reqwest(|builder| builder.no_proxy()).unwrap();
    assert_eq!(
        client
            .post("http://host.test/a b?c#d")
            .send()
            .await
            .unwrap()
            .status(),
        200
    );
}
