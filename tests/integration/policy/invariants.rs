//! What must hold for any policy, faults, body, poll order, cancellation and reload.
//!
//! Several requests share a layer on a `MockClock`. Each is polled only when it has been woken, in
//! a generated order, so a lost wake-up shows as a request that never ends.

use std::collections::{HashMap, HashSet};
use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::select;
use tower::{Layer, Service};
use tower_reprise::testing::Script;
use tower_reprise::{Body, BoxError, Budget, Hedge, Jitter, MockClock, Override, Policy};
use tower_reprise::{
    Endpoint, Endpoints, Match, PolicyBuilder, ResponseBody, RetryLayer, Routes, Verdict,
};

use crate::support::rig::*;

const MEMORY: usize = 30_000;

#[derive(Clone, Debug)]
struct Settings {
    attempts: u32,
    deadline: Option<Duration>,
    tokens: u32,
    budget: Budget,
    /// Whether only retries move tokens, so that they can be counted.
    countable: bool,
    /// How many replicas and fallbacks the route has.
    endpoints: (usize, usize),
    builder: PolicyBuilder,
}

fn time(most: u64) -> impl Strategy<Value = Duration> {
    (1..most).prop_map(|tens| ms(tens * 10))
}

fn settings() -> impl Strategy<Value = Settings> {
    let schedule = (
        1..7_u32,
        0..30_u64,
        select(vec![Jitter::None, Jitter::Equal, Jitter::Full]),
    );
    let limits = (
        weighted(0.7, time(300)),
        weighted(0.3, time(30)),
        weighted(0.2, time(200)),
    );
    let budget = (1..6_u32, select(vec![0.0, 3.0]), time(100), 0..4_usize);
    let rest = (
        weighted(0.4, time(15)),
        any::<bool>(),
        weighted(0.3, 0..20_usize),
        0..90_000_usize,
    );
    let endpoints = prop_oneof![Just((0, 0)), (0..4_usize, 0..3_usize)];
    (schedule, limits, budget, rest, endpoints).prop_map(
        |(schedule, limits, budget, rest, endpoints)| {
            let ((attempts, base, jitter), (deadline, attempt_timeout, total_timeout)) =
                (schedule, limits);
            let ((tokens, per_second, patience, waiters), (hedge, cooldown, buffer, limit)) =
                (budget, rest);
            let budget = Budget::default()
                .tokens(tokens)
                .per_answer(0.0)
                .per_second(per_second)
                .patience(patience)
                .max_waiters(waiters);
            let builder = (Policy::builder()
                .max_attempts(attempts)
                .base(ms(base * 10))
                .jitter(jitter))
            .deadline(deadline)
            .attempt_timeout(attempt_timeout)
            .total_timeout(total_timeout)
            .budget(budget)
            .hedge(hedge.map(Hedge::After))
            .cooldown(cooldown)
            .buffer_responses(buffer)
            .replay_limit(limit);
            let countable = hedge.is_none() && per_second == 0.0 && endpoints == (0, 0);
            Settings {
                attempts,
                deadline,
                tokens,
                budget,
                countable,
                endpoints,
                builder,
            }
        },
    )
}

impl Settings {
    fn routes(&self) -> Routes {
        let policy = self.builder.clone().build().unwrap();
        let replicas = (0..self.endpoints.0).map(|n| format!("http://replica{n}"));
        let fallback = |n| {
            Endpoint::new(format!("http://fallback{n}")).header("x-own", format!("fallback{n}"))
        };
        let fallbacks = (0..self.endpoints.1).map(fallback);
        let endpoints = match self.endpoints {
            (0, 0) => return policy.into(),
            (0, _) => Endpoints::fallbacks(fallbacks),
            (_, 0) => Endpoints::replicas(replicas),
            _ => Endpoints::replicas(replicas).and_fallbacks(fallbacks),
        };
        let routes =
            Routes::builder(policy.clone()).route_to(Match::host("host.test"), policy, endpoints);
        routes.build().unwrap()
    }
}

/// What the server does with one attempt: after reading this many frames, or all, and this long.
#[derive(Clone, Copy, Debug)]
struct Fault {
    frames: Option<usize>,
    delay: u64,
    /// 0 is a refused connection, and 1 a reset.
    status: u16,
    hint: Option<Duration>,
}

#[derive(Clone, Debug)]
struct Plan {
    safe: bool,
    /// Whether it has an `Idempotency-Key`.
    keyed: bool,
    /// Each chunk's length, and the time that it takes to arrive.
    chunks: Vec<(usize, u64)>,
    trailers: bool,
    faults: Vec<Fault>,
    cancel_after: Option<u32>,
}

fn plan() -> impl Strategy<Value = Plan> {
    let status = select(vec![0, 0, 1, 200, 200, 404, 429, 503, 503, 503]);
    let delay = select(vec![0, 0, 10, 50, 400]);
    let fault = (
        weighted(0.3, 0..3_usize),
        delay,
        status,
        weighted(0.2, time(100)),
    );
    let fault = fault.prop_map(|(frames, delay, status, hint)| Fault {
        frames,
        delay,
        status,
        hint,
    });
    let chunks = vec(
        (select(vec![0, 1, 900, 20_000]), select(vec![0, 0, 30])),
        0..5,
    );
    (
        (prop::bool::weighted(0.6), prop::bool::weighted(0.4)),
        chunks,
        any::<bool>(),
        vec(fault, 1..7),
        weighted(0.25, 0..8_u32),
    )
        .prop_map(
            |((safe, keyed), chunks, trailers, faults, cancel_after)| Plan {
                safe,
                keyed,
                chunks,
                trailers,
                faults,
                cancel_after,
            },
        )
}

/// What the server saw of one request.
#[derive(Default)]
struct Ledger {
    starts: Vec<Duration>,
    applied: u32,
    /// The services that may have applied it. All replicas are one.
    applied_by: HashSet<String>,
    not_before: HashMap<String, Duration>,
    /// The attempts that cost no token: a healthy answer, a rate limit, or the retry that follows one.
    free: Vec<usize>,
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

struct Task {
    future: Pin<Box<dyn Future<Output = ()>>>,
    woken: Arc<Woken>,
    polls_left: Option<u32>,
}

type Spawned = Arc<Mutex<Vec<Pin<Box<dyn Future<Output = ()> + Send>>>>>;

impl Plan {
    fn content(&self) -> Bytes {
        noise(self.chunks.iter().map(|(len, _)| len).sum(), 9)
    }

    fn request(&self, clock: &MockClock) -> Request<Body> {
        let (mut content, clock) = (self.content(), clock.clone());
        let chunks = self
            .chunks
            .iter()
            .map(|(len, delay)| (data(content.split_to(*len)), *delay));
        let mut pieces: Vec<_> = chunks.collect();
        pieces.extend(self.trailers.then(|| (Ok(Frame::trailers(checksum())), 0)));
        let arrive = move |(piece, delay)| clock.sleep(ms(delay)).map(|()| piece);
        let body = Body::wrap(StreamBody::new(
            futures_util::stream::iter(pieces).then(arrive),
        ));
        let request = request(
            if self.safe { "PUT" } else { "POST" },
            "http://host.test/",
            body,
        );
        let request = with_header(request, "authorization", "caller's");
        with_header(
            request,
            "idempotency-key",
            if self.keyed { "key" } else { "" },
        )
    }

    /// Reads an upload on a task of its own, as a connection does, and checks it if it ends cleanly.
    fn upload(
        &self,
        mut body: Body,
        frames: Option<usize>,
        spawned: &Spawned,
    ) -> impl Future + use<> {
        let (content, trailers) = (self.content(), self.trailers.then(checksum));
        let (enough, had_enough) = tokio::sync::oneshot::channel::<()>();
        spawned.lock().unwrap().push(Box::pin(async move {
            let (mut enough, mut bytes, mut ending) = (Some(enough), Vec::new(), None);
            for count in 0.. {
                enough.take_if(|_| Some(count) == frames);
                match body.frame().await.map(|frame| frame.map(Frame::into_data)) {
                    Some(Ok(Ok(data))) => bytes.extend_from_slice(&data),
                    Some(Ok(Err(frame))) => ending = frame.into_trailers().ok(),
                    Some(Err(_)) => return assert!(content.starts_with(&bytes)),
                    None => break,
                }
            }
            assert!(
                bytes == content && ending == trailers,
                "an upload was altered"
            );
        }));
        had_enough
    }
}

fn start(
    layer: &RetryLayer,
    clock: &MockClock,
    plan: Plan,
    spawned: &Spawned,
) -> (Task, Arc<Mutex<Ledger>>) {
    let ledger = Arc::new(Mutex::new(Ledger::default()));
    let (request, polls_left) = (plan.request(clock), plan.cancel_after);
    let (book, clock, spawned) = (ledger.clone(), clock.clone(), spawned.clone());
    let inner = tower::service_fn(move |request: Request<Body>| {
        let mut ledger = book.lock().unwrap();
        let host = request.uri().host().unwrap().to_owned();
        let header = |name| {
            request
                .headers()
                .get(name)
                .map(|value| value.to_str().unwrap())
        };
        let is_fallback = host.starts_with("fallback");
        let credentials = if is_fallback {
            (None, Some(&*host))
        } else {
            (Some("caller's"), None)
        };
        assert_eq!((header("authorization"), header("x-own")), credentials);
        assert!(
            ledger
                .not_before
                .get(&host)
                .is_none_or(|at| clock.elapsed() >= *at),
            "an attempt came before a hint allowed"
        );
        let number = ledger.starts.len();
        ledger.starts.push(clock.elapsed());
        let fault = plan.faults[number % plan.faults.len()];
        ledger.applied += u32::from(fault.status != 0);
        let service = if is_fallback {
            host.clone()
        } else {
            String::new()
        };
        ledger
            .applied_by
            .extend((fault.status != 0).then_some(service));
        let upload = plan.upload(request.into_body(), fault.frames, &spawned);
        let (book, clock) = (book.clone(), clock.clone());
        async move {
            upload.await;
            clock.sleep(ms(fault.delay)).await;
            let (mut response, mut ledger) = (Response::builder(), book.lock().unwrap());
            match fault.status {
                0 => {
                    return Err(BoxError::from(io::Error::from(
                        io::ErrorKind::ConnectionRefused,
                    )));
                }
                1 => return Err("reset".into()),
                200 | 404 => ledger.free.push(number),
                429 => ledger.free.extend([number, number + 1]),
                _ => {}
            }
            if let (Some(hint), 400..) = (fault.hint, fault.status) {
                let not_before = ledger.not_before.entry(host).or_default();
                *not_before = (clock.elapsed() + hint).max(*not_before);
                response = response.header("retry-after-ms", hint.as_millis().to_string());
            }
            let text = format!("{} from attempt {number}", fault.status);
            let body = stream(chunked(&text.clone().into(), 4));
            Ok(response
                .status(fault.status)
                .header("text", text)
                .body(body)?)
        }
    });
    let sent = layer.layer(inner).call(request).with_report();
    let book = ledger.clone();
    let future = Box::pin(async move {
        let (result, report) = sent.await;
        assert_eq!(
            report.attempts() as usize,
            book.lock().unwrap().starts.len()
        );
        if let Ok(response) = result {
            let (head, body): (_, ResponseBody<Body>) = response.into_parts();
            let number = report.decisive().unwrap().number - 1;
            let text = format!("{} from attempt {number}", head.status.as_u16());
            assert!(
                head.headers["text"] == text && read(body).await == text,
                "a response was altered"
            );
        }
    });
    let woken = Arc::new(Woken(true.into()));
    (
        Task {
            future,
            woken,
            polls_left,
        },
        ledger,
    )
}

/// Polls woken tasks in a random order, and moves time when none is.
fn drive(mut tasks: Vec<Task>, spawned: &Spawned, clock: &MockClock, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    loop {
        tasks.extend(spawned.lock().unwrap().drain(..).map(|future| Task {
            future,
            woken: Arc::new(Woken(true.into())),
            polls_left: None,
        }));
        let woken: Vec<_> = (0..tasks.len())
            .filter(|at| tasks[*at].woken.0.load(SeqCst))
            .collect();
        let Some(at) = rng.choice(woken) else {
            if tasks.is_empty() {
                return;
            }
            clock.advance_to_next().expect("a task was left asleep");
            continue;
        };
        let task = &mut tasks[at];
        task.woken.0.store(false, SeqCst);
        let waker = Waker::from(task.woken.clone());
        if task.polls_left == Some(0)
            || task
                .future
                .as_mut()
                .poll(&mut Context::from_waker(&waker))
                .is_ready()
        {
            tasks.swap_remove(at);
        } else if let Some(left) = &mut task.polls_left {
            *left -= 1;
        }
    }
}

/// The retries of one more request, which always fails, under another policy.
fn probe(layer: &RetryLayer, clock: &MockClock, policy: PolicyBuilder, body: Body) -> u32 {
    let mut request = put(body);
    let policy = policy.base(ms(1)).build().unwrap();
    request
        .extensions_mut()
        .insert(Override::new().policy(policy));
    let mut sent = Box::pin(send(layer, &Script::new(clock.clone(), [503]), request));
    for _ in 0..1000 {
        match poll_once(sent.as_mut()) {
            Poll::Ready((_, report)) => return report.attempts() - 1,
            Poll::Pending => _ = clock.advance_to_next(),
        }
    }
    panic!("the probe does not end");
}

proptest! {
    #![proptest_config(cases())]

    #[test]
    fn the_promises_hold(settings in settings(), plans in vec(plan(), 1..6), seed: u64) {
        let (clock, spawned) = (MockClock::new(), Spawned::default());
        let layer = RetryLayer::new(settings.routes()).with_clock(clock.clone()).with_seed(seed);
        let layer = layer.with_replay_memory(MEMORY);
        let begin = |plan: &Plan| start(&layer, &clock, plan.clone(), &spawned);
        let (tasks, ledgers): (Vec<_>, Vec<_>) = plans.iter().map(begin).unzip();
        let (handle, routes, pause) = (layer.handle(), settings.routes(), clock.sleep(ms(seed % 2 * 30)));
        spawned.lock().unwrap().push(Box::pin(pause.map(move |()| handle.replace(routes))));
        drive(tasks, &spawned, &clock, seed);

        let (mut spent, is_quick) = (0, clock.elapsed() < ms(100));
        for (plan, ledger) in plans.iter().zip(ledgers) {
            let ledger = ledger.lock().unwrap();
            prop_assert!(ledger.starts.len() <= settings.attempts as usize);
            prop_assert!(ledger.starts.iter().all(|at| settings.deadline.is_none_or(|d| *at < d)));
            prop_assert!(plan.safe || plan.keyed || ledger.applied <= 1);
            prop_assert!(plan.safe || ledger.applied_by.len() <= 1);
            spent += (1..ledger.starts.len()).filter(|n| !ledger.free.contains(n)).count() as u32;
        }
        prop_assert!(clock.pending().is_empty());

        // All of the layer's memory is back.
        let largest = stream([data(noise(MEMORY + 16 * 1024 - 96, 0))]);
        prop_assert_eq!(probe(&layer, &clock, exact().max_attempts(2).budget(None), largest), 1);
        // So is every token that no failed retry spent; a place left in line would swallow one.
        if settings.countable {
            let once = exact().max_attempts(2).budget(settings.budget).ride_out(Duration::ZERO);
            let left = (0..99).take_while(|_| probe(&layer, &clock, once.clone(), Body::empty()) == 1).count() as u32;
            prop_assert_eq!(left, settings.tokens.saturating_sub(spent));
            // Only retries that were slow enough to count as working can overdraw the bucket.
            prop_assert!(spent <= settings.tokens || !is_quick);
        }
    }

    #[test]
    fn simulate_and_the_layer_agree(
        statuses in vec(select(vec![200, 304, 404, 429, 500, 503, 503, 599]), 1..9),
        (attempts, base, factor, cap) in (1..12_u32, 0..3_000_000_u64, 1.0..4.0, time(900)),
        deadline in weighted(0.5, time(2000)),
    ) {
        let policy = exact().max_attempts(attempts).base(Duration::from_micros(base)).factor(factor);
        let policy = policy.cap(cap).deadline(deadline);
        let run = policy.clone().build().unwrap().simulate(&statuses).unwrap();

        let (_, report) = paused(send(&instant(policy), &script(statuses), get()));
        prop_assert_eq!((report.attempts(), report.outcome()), (run.attempts, run.outcome));
        prop_assert_eq!(report.delays().len(), run.delays.len());
        for (waited, rounded) in report.delays().iter().zip(run.delays) {
            prop_assert!((waited.as_secs_f64() - rounded).abs() <= 0.000_500_001);
        }
        prop_assert!(report.history().iter().rev().skip(1).all(|a| a.verdict == Some(Verdict::Transient)));
    }
}
