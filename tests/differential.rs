//! Holds the machine and driver to the old loop, on generated scenarios.
//!
//! With a hook on a client, the two differ on purpose in when hints and the budget are consulted,
//! in keeping the failed response if time runs out in the hook, and in sending no hedge whose body
//! was lost meanwhile. So those scenarios have no hints, budget, replay limit or overall time limit.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, StreamBody};
use tokio::time::{Instant, sleep};
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Sums of different durations are rarely equal, so the order of two timers seldom matters.
fn millis(rng: &mut fastrand::Rng, most: u64) -> Duration {
    Duration::from_millis(rng.u64(1..most))
}

fn sometimes<T>(rng: &mut fastrand::Rng, make: impl FnOnce(&mut fastrand::Rng) -> T) -> Option<T> {
    (rng.u8(0..3) == 0).then(|| make(rng))
}

#[derive(Clone, Debug)]
struct Reply {
    after: Duration,
    status: Result<u16, std::io::ErrorKind>,
    header: Option<(&'static str, String)>,
    reads_body: bool,
}

#[derive(Clone, Debug)]
struct Call {
    start: Duration,
    cancel: Option<Duration>,
    method: &'static str,
    host: &'static str,
    frames: Option<(usize, Duration)>,
    replies: Vec<Reply>,
}

#[derive(Clone, Debug)]
struct Scenario {
    attempts: u32,
    base: Duration,
    deadline: Duration,
    attempt_timeout: Option<Duration>,
    total_timeout: Option<Duration>,
    hedge: Option<Duration>,
    tokens: Option<(u32, Duration)>,
    cooldown: bool,
    hook: Option<(Duration, u32)>,
    replay_limit: usize,
    slots: usize,
    calls: Vec<Call>,
}

fn scenario(seed: u64) -> Scenario {
    use std::io::ErrorKind::{ConnectionRefused, ConnectionReset};
    let rng = &mut fastrand::Rng::with_seed(seed);
    let hook = sometimes(rng, |rng| (millis(rng, 9_000), rng.u32(1..9)));
    let reply = |rng: &mut fastrand::Rng| Reply {
        after: millis(rng, 100_000),
        status: match rng.u8(0..12) {
            0 => Err(ConnectionRefused),
            1 => Err(ConnectionReset),
            n => Ok([200, 200, 404, 429, 500, 503, 503, 503, 502, 504][usize::from(n - 2)]),
        },
        header: match rng.u8(0..12) {
            0 | 1 if hook.is_none() => Some(("retry-after-ms", rng.u32(1..300_000).to_string())),
            2 if hook.is_none() => Some(("x-should-retry", "false".into())),
            _ => None,
        },
        reads_body: rng.u8(0..4) > 0,
    };
    let call = |rng: &mut fastrand::Rng| Call {
        start: millis(rng, 200_000),
        cancel: (rng.u8(0..8) == 0).then(|| millis(rng, 400_000)),
        method: ["GET", "PUT", "PUT", "POST"][rng.usize(0..4)],
        host: ["a", "a", "b"][rng.usize(0..3)],
        frames: sometimes(rng, |rng| (rng.usize(1..5), millis(rng, 10_000))),
        replies: (0..6).map(|_| reply(rng)).collect(),
    };
    Scenario {
        attempts: rng.u32(1..7),
        base: millis(rng, 50_000),
        deadline: hook.map_or(millis(rng, 2_000_000), |_| Duration::MAX),
        attempt_timeout: sometimes(rng, |rng| millis(rng, 150_000)),
        total_timeout: sometimes(rng, |rng| millis(rng, 900_000)).filter(|_| hook.is_none()),
        hedge: sometimes(rng, |rng| millis(rng, 80_000)),
        tokens: (hook.is_none() && rng.bool()).then(|| (rng.u32(1..5), millis(rng, 200_000))),
        cooldown: hook.is_none() && rng.u8(0..4) == 0,
        replay_limit: [1 << 20, 100][rng.usize(0..if hook.is_some() { 1 } else { 2 })],
        slots: [2, 100, 100][rng.usize(0..3)],
        calls: (0..rng.usize(1..7)).map(|_| call(rng)).collect(),
        hook,
    }
}

/// Defines a function that plays a scenario through one crate, and returns what each call saw.
macro_rules! player {
    ($name:ident, $krate:ident) => {
        async fn $name(scenario: Scenario) -> Vec<Vec<String>> {
            use $krate::{Body, Budget, Hedge, Policy, RetryLayer};
            let (began, s) = (Instant::now(), Arc::new(scenario));
            let logs = Arc::new(Mutex::new(vec![(0, Vec::new()); s.calls.len()]));
            let log = {
                let logs = logs.clone();
                move |call: usize, text: String| {
                    let line = format!("{:?} {text}", began.elapsed());
                    logs.lock().unwrap()[call].1.push(line);
                }
            };
            let budget = s.tokens.map(|(tokens, patience)| {
                let budget = Budget::default().tokens(tokens).patience(patience);
                budget.per_second(0.01).per_answer(1.0)
            });
            let mut policy = Policy::builder()
                .max_attempts(s.attempts)
                .base(s.base)
                .deadline(s.deadline)
                .attempt_timeout(s.attempt_timeout)
                .total_timeout(s.total_timeout)
                .hedge(s.hedge.map(Hedge::After))
                .budget(budget)
                .cooldown(s.cooldown)
                .sends_once(true)
                .replay_limit(s.replay_limit);
            if let Some((takes, fails_after)) = s.hook {
                policy = policy.before_retry(move |mut head, previous| async move {
                    sleep(takes / 2).await;
                    head.headers.insert("edit", previous.number.into());
                    (previous.number != fails_after)
                        .then_some(head)
                        .ok_or("no".into())
                });
            }
            let server = service_fn({
                let (s, logs, log) = (s.clone(), logs.clone(), log.clone());
                move |request: Request<Body>| {
                    let call: usize = request.uri().path()[1..].parse().unwrap();
                    let number = {
                        let count = &mut logs.lock().unwrap()[call].0;
                        std::mem::replace(count, *count + 1)
                    };
                    log(call, format!("sent {:?}", request.headers()));
                    let (reply, log) = (s.calls[call].replies[number].clone(), log.clone());
                    async move {
                        if reply.reads_body {
                            let body = request.into_body().collect().await?.to_bytes();
                            log(call, format!("read {number} {body:?}"));
                        }
                        sleep(reply.after).await;
                        let status = reply.status.map_err(std::io::Error::from)?;
                        let mut response = Response::builder().status(status);
                        if let Some((name, value)) = reply.header {
                            response = response.header(name, value);
                        }
                        Ok::<_, BoxError>(response.body(Full::<Bytes>::from(format!("{number}")))?)
                    }
                }
            });
            let inner = ServiceBuilder::new()
                .concurrency_limit(s.slots)
                .service(server);
            let client = RetryLayer::new(policy.build().unwrap()).with_random(|| 0.75);
            let client = client.layer(inner);
            let run = |(index, call): (usize, Call)| {
                let (mut client, log) = (client.clone(), log.clone());
                tokio::spawn(async move {
                    sleep(call.start).await;
                    let body = call.frames.map_or(Body::from("whole"), |(count, gap)| {
                        let frame = move |n: usize| async move {
                            sleep(gap).await;
                            Ok::<_, BoxError>(http_body::Frame::data(Bytes::from(n.to_string())))
                        };
                        Body::wrap(StreamBody::new(
                            futures_util::stream::iter(0..count).then(frame),
                        ))
                    });
                    let uri = format!("http://{}/{index}", call.host);
                    let request = Request::builder().method(call.method).uri(uri);
                    let future = client
                        .ready()
                        .await
                        .unwrap()
                        .call(request.body(body).unwrap());
                    let limit = call.cancel.unwrap_or(Duration::from_secs(1 << 20));
                    match tokio::time::timeout(limit, future.with_report()).await {
                        Err(_) => log(index, "cancelled".into()),
                        Ok((Err(error), report)) => log(index, format!("{error} {report:#}")),
                        Ok((Ok(response), report)) => {
                            let (head, body) = response.into_parts();
                            let body = body.collect().await.map(|body| body.to_bytes());
                            log(index, format!("{} {body:?} {report:#}", head.status));
                        }
                    }
                })
            };
            let tasks = s.calls.iter().cloned().enumerate().map(run);
            futures_util::future::try_join_all(tasks).await.unwrap();
            let logs = logs.lock().unwrap();
            logs.iter().map(|(_, lines)| lines.clone()).collect()
        }
    };
}

player!(old, previous);
player!(new, tower_reprise);

#[test]
fn the_new_loop_does_what_the_old_one_did() {
    let play = || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap()
    };
    let differs = |seed: &u64| {
        let scenario = scenario(*seed);
        let old = play().block_on(old(scenario.clone()));
        let new = play().block_on(new(scenario.clone()));
        if let Some((old, new)) = old.iter().zip(&new).find(|(old, new)| old != new) {
            let (old, new) = (old.join("\n"), new.join("\n"));
            let count = scenario.calls.len();
            let scenario = Scenario {
                calls: Vec::new(),
                ..scenario
            };
            println!("== {seed}, {count} calls: {scenario:?}\n{old}\n--\n{new}\n");
        }
        old != new
    };
    assert_eq!((0..20_000).filter(differs).count(), 0);
}
