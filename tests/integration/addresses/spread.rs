//! `replicas = "dns"`, and addresses that the user gives.

use tower::{Layer, ServiceExt};
use tower_reprise::{Config, DestinationState, Outcome, Routes, StopReason};

use super::caller::*;
use crate::support::pods::*;
use crate::support::rig::*;
use crate::support::server::Link;

fn spread() -> Routes {
    let config: Config = toml::from_str("[[route]]\nhost = 'pods.test'\nreplicas = 'dns'").unwrap();
    config.build().unwrap()
}

/// Each of the `pods` gets at least half of an equal share of the next requests, and nobody else any.
async fn assert_shares(caller: &mut Caller, rate: u32, pods: &[Pod]) {
    let counts = || Vec::from_iter(pods.iter().map(|pod| pod.seen().len()));
    caller.pass(ms(0)).await;
    let (before, each) = (counts(), 40);
    let seconds = (each * pods.len() as u64).div_ceil(rate.into());
    caller.run(rate, secs(seconds)).await;
    caller.pass(ms(0)).await;
    let shares = Vec::from_iter(
        counts()
            .into_iter()
            .zip(before)
            .map(|(now, before)| now - before),
    );
    assert!(
        shares.iter().all(|share| *share as u64 >= each / 2),
        "{shares:?}"
    );
    assert_eq!(
        shares.iter().sum::<usize>() as u64,
        seconds * u64::from(rate)
    );
}

/// A rolling deploy, a replacement of all pods with a gap, and growth.
async fn deploys(library: Library, rate: u32) {
    let mut live = library.pods([200; 10]).to_vec();
    let (dns, mut all) = (Dns::of(&live), live.clone());
    let mut caller = Caller::new(library, spread(), &dns);
    for at in 0..10 {
        caller.run(rate, secs(2)).await;
        live[at].stop();
        [live[at]] = library.pods([200]);
        all.push(live[at].clone());
        dns.list(&live);
    }
    caller.run(rate, secs(6)).await;
    assert_shares(&mut caller, rate, &live).await;

    caller.run(rate, ms(100)).await;
    live.iter().for_each(Pod::stop);
    dns.list(&[]);
    caller.run(rate, secs(3)).await;
    live = library.pods([200; 4]).to_vec();
    dns.list(&live);
    caller.run(rate, secs(6)).await;
    assert_shares(&mut caller, rate, &live).await;

    live.extend(library.pods([200; 28]));
    dns.list(&live);
    caller.run(rate, secs(6)).await;
    assert_shares(&mut caller, rate, &live).await;

    let reports = caller.finish().await;
    assert_eq!(failed(&reports, "GET"), [] as [&_; 0], "{library:?}");
    // A POST that met a closing connection may have been applied.
    let lost = failed(&reports, "POST");
    println!(
        "{library:?}: {} requests, {} POSTs failed",
        reports.len(),
        lost.len()
    );
    assert!(
        lost.iter()
            .all(|report| report.stop_reason() == StopReason::Unsafe),
        "{lost:?}"
    );
    all.extend(live);
    assert_no_post_twice(&all);
}

#[tokio::test]
async fn deploys_lose_no_get_and_repeat_no_post() {
    deploys(Library::Hyper(Link::Tls2), 40).await;
}

#[tokio::test]
#[ignore = "takes a while"]
async fn deploys_at_two_hundred_requests_a_second_lose_no_get_and_repeat_no_post() {
    for library in Library::ALL {
        deploys(library, 200).await;
    }
}

#[tokio::test]
async fn connections_to_a_pod_that_has_left_are_closed() {
    for library in Library::ALL {
        let pods = library.pods([200; 3]);
        let dns = Dns::of(&pods);
        let mut caller = Caller::new(library, spread(), &dns);
        caller.run(40, secs(2)).await;
        assert!(pods.iter().all(|pod| pod.open_connections() > 0));
        dns.list(&pods[2..]);
        caller.run(10, secs(4)).await;
        until(|| pods[..2].iter().all(|pod| pod.open_connections() == 0)).await;
    }
}

#[tokio::test]
async fn a_quiet_client_opens_no_connection_to_an_address_that_has_left() {
    let library = Library::Reqwest(Link::Http1);
    let pods = library.pods([200, 200]);
    let dns = Dns::of(&pods[..1]);
    let mut caller = Caller::new(library, spread(), &dns);
    caller.send("GET").await;
    dns.list(&pods[1..]);
    caller.pass(secs(20)).await;
    assert_eq!(caller.send("POST").await.outcome(), Outcome::Success);
    assert_eq!(pods.each_ref().map(|pod| pod.seen().len()), [1, 1]);
}

#[tokio::test]
async fn a_sick_pod_is_avoided_and_shows_in_the_snapshot() {
    let library = Library::Reqwest(Link::Http2);
    let pods = library.pods([503, 200, 200]);
    let mut caller = Caller::new(library, spread(), &Dns::of(&pods));
    caller.run(100, secs(10)).await;
    assert_eq!(failed(&caller.finish().await, "GET"), [] as [&_; 0]);
    assert!(pods[0].seen().len() <= 15, "{}", pods[0].seen().len());
    let lines = caller.handle.snapshot().into_iter();
    let avoided = lines.filter(|line| line.state == DestinationState::Avoided);
    assert_eq!(
        Vec::from_iter(avoided.map(|line| line.name)),
        [pods[0].address().to_string()]
    );
}

#[tokio::test]
async fn given_addresses_take_the_place_of_dns_and_none_is_a_destination_that_is_down() {
    for (library, routes) in
        Library::ALL
            .into_iter()
            .zip([spread(), unspread(), unspread(), spread()])
    {
        let ([first, second], dns) = (library.pods([200, 200]), Dns::default());
        let mut caller = Caller::new(library, routes, &dns);
        caller.handle.set_addresses("Pods.Test", [first.address()]);
        assert_eq!(caller.send("GET").await.attempts(), 1);
        caller.handle.set_addresses(NAME, []);
        caller.run(20, secs(7)).await;
        caller.pass(ms(0)).await;
        let line = caller.handle.snapshot().remove(0);
        assert!(
            line.state == DestinationState::Down && line.name.starts_with("pods.test:"),
            "{line:?}"
        );

        caller.handle.set_addresses(NAME, [second.address()]);
        for _ in 0..10 {
            caller.pass(ms(100)).await;
        }
        assert_eq!(
            (first.seen().len(), second.seen().len(), dns.lookups()),
            (1, 140, 0),
            "{library:?}"
        );
        assert!(
            (caller.finish().await.iter()).all(|(_, report)| report.outcome() == Outcome::Success)
        );
    }
}

fn unspread() -> Routes {
    tower_reprise::Policy::default().into()
}

#[tokio::test(start_paused = true)]
async fn a_client_that_the_layer_did_not_build_is_refused_with_the_fix() {
    let client = tower_reprise::RetryLayer::new(spread()).layer(script([200]));
    let error = client
        .oneshot(request("GET", "http://pods.test/", ""))
        .await
        .unwrap_err();
    assert_eq!(error.report().stop_reason(), StopReason::EndpointsUnusable);
    assert!(
        error.to_string().contains("`RetryLayer::reqwest`"),
        "{error}"
    );
}

#[test]
fn dns_needs_an_exact_host_and_is_the_only_word() {
    for (route, message) in [
        ("host = '*.test'\nreplicas = 'dns'", "an exact `host`"),
        ("host = 'a'\nreplicas = 'srv'", "or write \"dns\""),
    ] {
        let config: Config = toml::from_str(&format!("[[route]]\n{route}")).unwrap();
        let error = config.build().unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_file_of_format_three_means_what_the_same_calls_do() {
    use tower_reprise::{Endpoint, Endpoints, Match, Policy};
    let config: Config = toml::from_str(include_str!("../../data/config-v3.toml")).unwrap();
    let default = Policy::builder()
        .spread(false)
        .not_applied([429, 529])
        .fail_fast(true);
    let mirror = Endpoint::new("https://mirror.example")
        .forward(["page", "x-tenant"])
        .drop(["x-stainless-*"]);
    let (pods, policy) = (
        Match::host("search.internal").named("pods"),
        default.clone().elsewhere([404]),
    );
    let routes = Routes::builder(default.build().unwrap());
    let routes = routes.route_to(
        pods,
        policy.build().unwrap(),
        Endpoints::dns().and_fallbacks([mirror]),
    );
    let read = config.build().unwrap();
    assert_eq!(
        format!("{read:?}"),
        format!("{:?}", routes.build().unwrap())
    );
    let sent = send(
        &tower_reprise::RetryLayer::new(read),
        &script([200]),
        request("GET", "http://search.internal/", ""),
    );
    assert_eq!(paused(sent).1.stop_reason(), StopReason::EndpointsUnusable);
}
