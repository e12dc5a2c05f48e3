//! With default settings, a name's requests go to one address until that fails or leaves.

use std::net::SocketAddr;

use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use tower::{Layer, ServiceExt, service_fn};
use tower_reprise::{Outcome, Policy, Reported, StopReason};

use super::caller::*;
use crate::support::pods::*;
use crate::support::rig::*;
use crate::support::server::{Link, closed_port, open_port};

#[tokio::test]
async fn a_sick_first_address_costs_a_few_attempts_and_no_request() {
    for library in Library::ALL {
        let pods = library.pods([503, 200, 200]);
        let mut caller = Caller::new(library, Policy::default(), &Dns::of(&pods));
        (0..8).for_each(|_| caller.start("GET"));
        caller.run(20, secs(12)).await;
        let reports = caller.finish().await;
        assert_eq!(
            (failed(&reports, "GET"), failed(&reports, "POST")),
            (vec![], vec![]),
            "{library:?}"
        );
        assert_eq!(pods[0].seen().len(), 8, "{library:?}");
    }
}

#[tokio::test]
async fn a_post_that_is_not_retried_also_moves_the_next_requests() {
    let library = Library::Reqwest(Link::Http1);
    let mut caller = Caller::new(
        library,
        Policy::default(),
        &Dns::of(&library.pods([503, 200])),
    );
    assert_eq!(caller.send("POST").await.stop_reason(), StopReason::Unsafe);
    assert_eq!(caller.send("POST").await.outcome(), Outcome::Success);
}

#[tokio::test]
async fn a_sick_address_is_not_visited_again_each_time_that_another_fails() {
    let library = Library::Hyper(Link::Http1);
    let pods = library.pods([503, 200]);
    let mut caller = Caller::new(library, Policy::default(), &Dns::of(&pods));
    for _ in 0..20 {
        assert_eq!(caller.send("GET").await.outcome(), Outcome::Success);
        pods[1].answer_with(500);
        caller.send("POST").await;
        pods[1].answer_with(200);
    }
    assert!(pods[0].seen().len() <= 2, "{:?}", pods[0].seen());
}

#[tokio::test]
async fn a_name_that_moves_is_followed_whether_the_old_host_fails_or_not() {
    for (library, status) in Library::ALL.into_iter().zip([200, 503, 503, 200]) {
        let [old, new] = library.pods([200, 200]);
        let dns = Dns::of(std::slice::from_ref(&old));
        let mut caller = Caller::new(library, Policy::default(), &dns);
        caller.run(10, secs(2)).await;
        caller.finish().await;
        dns.list(std::slice::from_ref(&new));
        old.answer_with(status);
        caller
            .run(10, secs(if status == 200 { 10 } else { 1 }))
            .await;
        assert_eq!(
            failed(&caller.finish().await, "GET"),
            [] as [&_; 0],
            "{library:?}"
        );
        let before = old.seen().len();
        caller.run(10, secs(2)).await;
        caller.finish().await;
        assert!(
            old.seen().len() == before && new.seen().len() >= 20,
            "{library:?}"
        );
    }
}

#[tokio::test]
async fn a_lone_retry_that_waits_uses_a_new_address_within_a_second() {
    for library in Library::ALL {
        let [old, new] = library.pods([503, 200]);
        let dns = Dns::of(&[old]);
        let mut caller = Caller::new(library, Policy::default(), &dns);
        caller.start("GET");
        for tenth in 0..80 {
            if tenth == 70 {
                dns.list(std::slice::from_ref(&new));
            }
            caller.pass(ms(100)).await;
        }
        caller.pass(ms(0)).await;
        assert_eq!(new.seen().len(), 1, "{library:?}");
    }
}

#[tokio::test]
async fn a_lookup_that_fails_hangs_or_is_empty_holds_up_no_request() {
    let faults: [fn(&Dns); 3] = [|dns| dns.rotate(vec![]), |dns| dns.list(&[]), Dns::hang];
    for (library, fault) in Library::ALL.into_iter().zip(faults) {
        let pods = library.pods([200, 200]);
        let dns = Dns::of(&pods);
        let mut caller = Caller::new(library, Policy::default(), &dns);
        caller.send("GET").await;
        fault(&dns);
        caller.run(10, secs(12)).await;
        assert!((caller.finish().await.iter()).all(|(_, report)| report.attempts() == 1));
        pods[0].answer_with(503);
        assert_eq!(
            caller.send("GET").await.outcome(),
            Outcome::Success,
            "{library:?}"
        );
        assert!(dns.lookups() <= 6, "{}", dns.lookups());
    }
}

#[tokio::test]
async fn answers_that_rotate_cost_no_more_connections_than_with_the_plain_client() {
    let library = Library::Hyper(Link::Http1);
    let pods = library.pods([200; 200]);
    let dns = Dns::default();
    dns.rotate(
        pods.chunks(4)
            .map(|some| some.iter().map(Pod::address).collect())
            .collect(),
    );
    let connections = || pods.iter().map(Pod::connections).sum::<usize>();
    let mut caller = Caller::new(library, Policy::default(), &dns);
    caller.run(10, secs(60)).await;
    assert!((caller.finish().await.iter()).all(|(_, report)| report.attempts() == 1));
    let (ours, lookups) = (connections(), dns.lookups());

    let tcp = HttpConnector::new_with_resolver(service_fn(move |_| dns.clone().answer()));
    let plain = Client::builder(TokioExecutor::new()).build(tcp);
    for _ in 0..600 {
        plain
            .request(request("GET", "http://pods.test/", ""))
            .await
            .unwrap();
    }
    assert!(
        ours <= connections() - ours && lookups <= 13,
        "{ours} {lookups}"
    );
}

/// The attempts of one GET through the plain client and of two through ours, if `first` is the first address.
async fn past(first: SocketAddr) -> [Option<u32>; 3] {
    let (pod, dns) = (Pod::start(200, false), Dns::default());
    dns.rotate(vec![vec![first, pod.address()]]);
    let resolver = service_fn(move |_| dns.clone().answer());
    let mut tcp = HttpConnector::new_with_resolver(resolver.clone());
    tcp.set_connect_timeout(Some(ms(400)));
    let policy = || layer(exact().base(ms(0)).max_attempts(2).attempt_timeout(secs(1)));
    let plain = policy().layer(Client::builder(TokioExecutor::new()).build(tcp));
    let ours = policy().hyper_with_resolver(resolver, |_, mut tcp| {
        tcp.set_connect_timeout(Some(ms(400)));
        tcp
    });
    let get = || request("GET", "http://pods.test/", "");
    let results = [
        plain.oneshot(get()).await,
        ours.clone().oneshot(get()).await,
        ours.oneshot(get()).await,
    ];
    results.map(|result| Some(result.ok()?.report().attempts()))
}

#[tokio::test]
async fn a_first_address_that_refuses_or_never_accepts_does_no_more_harm_than_with_the_plain_client()
 {
    let ((_holder, refusing), (_listener, silent)) = (closed_port(), open_port());
    // Once its queue is full, a listener does not even complete a handshake.
    let (socket, full) = closed_port();
    let _listener = socket.listen(0).unwrap();
    let _queued = std::net::TcpStream::connect(full).unwrap();
    let (refusing, silent, full) = tokio::join!(past(refusing), past(silent), past(full));
    assert_eq!(refusing, [Some(1); 3]);
    assert_eq!(silent, [None, Some(2), Some(1)]);
    assert!(
        full[1] <= full[0].or(Some(2)) && full[1].is_some() && full[2] == Some(1),
        "{full:?}"
    );
}

#[tokio::test]
async fn a_lookup_that_a_new_connection_does_not_wait_for_still_counts() {
    let library = Library::Reqwest(Link::Http1);
    let [old, new] = library.pods([200, 200]);
    let dns = Dns::of(std::slice::from_ref(&old));
    let mut caller = Caller::new(library, Policy::never(), &dns);
    caller.send("GET").await;
    old.stop();
    dns.list(&[new]);
    dns.slow_down(400);
    let mut outcomes = Vec::new();
    for _ in 0..5 {
        outcomes.push(caller.send("GET").await.outcome());
    }
    assert_eq!(outcomes.pop(), Some(Outcome::Success), "{outcomes:?}");
}

#[tokio::test]
async fn an_address_that_leaves_gets_no_more_requests_although_it_was_not_the_last_one_used() {
    for gone in 0..2 {
        let library = Library::Hyper(Link::Http1);
        let (pods, dns) = (library.pods([200, 200]), Dns::default());
        let [a, b] = pods.each_ref().map(Pod::address);
        dns.rotate(vec![vec![a, b], vec![b, a]]);
        let mut caller = Caller::new(library, Policy::default(), &dns);
        caller.run(80, secs(1)).await;
        caller.finish().await;
        let before = pods[gone].seen().len();
        caller
            .handle
            .set_addresses(NAME, [pods[1 - gone].address()]);
        caller.run(80, secs(1)).await;
        caller.finish().await;
        assert!(before > 0 && pods[gone].seen().len() == before, "{gone}");
    }
}

#[tokio::test]
async fn one_cancelled_request_does_not_move_a_name_and_two_short_timeouts_do() {
    let (pods, (_listener, silent)) = (
        [Pod::start(200, false), Pod::start(200, false)],
        open_port(),
    );
    for (first, attempts, seen) in [(pods[0].address(), 1, [1, 0]), (silent, 2, [1, 1])] {
        let policy = layer(
            exact()
                .base(ms(0))
                .attempt_timeout((first == silent).then_some(ms(300))),
        );
        let policy = match first == silent {
            true => policy,
            false => policy.with_clock(tower_reprise::MockClock::new()),
        };
        policy
            .handle()
            .set_addresses(NAME, [first, pods[1].address()]);
        let client = policy.hyper(|_, tcp| tcp);
        let get = || {
            client
                .clone()
                .oneshot(request("GET", "http://pods.test/", ""))
        };
        if first != silent {
            assert!(poll_once(std::pin::pin!(get())).is_pending());
        }
        assert!(get().await.unwrap().report().attempts() >= attempts);
        assert_eq!(
            pods.each_ref()
                .map(|pod| usize::from(!pod.seen().is_empty())),
            seen
        );
    }
}
