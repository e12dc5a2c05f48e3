//! Times contenders side by side: in turns, in one process, against the same bare service.

use std::hint::black_box;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use tower::Service;

/// Runs one batch, and returns the nanoseconds that each of its operations took.
pub type Batch<'a> = Box<dyn FnMut() -> f64 + 'a>;

pub const OURS: &str = "ours";

/// Times each entry's batches in turn, and returns what each adds to the first, which is bare.
///
/// The first figure is the bare time. The others are medians of the differences within a round, so
/// that drift in the machine's speed cancels out. With `COUNT=name:batches`, only that entry runs,
/// that many times, for an instruction counter.
pub fn time(entries: &mut [(&str, Batch<'_>)], length: Duration) -> Vec<f64> {
    if let Ok(count) = std::env::var("COUNT") {
        let (only, batches) = count.split_once(':').expect("COUNT=name:batches");
        for (_, batch) in entries.iter_mut().filter(|(name, _)| *name == only) {
            (0..batches.parse().unwrap()).for_each(|_: u32| _ = batch());
        }
        std::process::exit(0);
    }
    let (start, mut rounds) = (Instant::now(), Vec::new());
    let mut order: Vec<_> = (0..entries.len()).collect();
    while start.elapsed() < length || rounds.len() < 12 {
        fastrand::shuffle(&mut order);
        let mut round = vec![0.0; entries.len()];
        order.iter().for_each(|at| round[*at] = (entries[*at].1)());
        rounds.push(round);
    }
    let median = |at: usize| {
        let added = |round: &Vec<f64>| round[at] - if at == 0 { 0.0 } else { round[0] };
        let mut times: Vec<_> = rounds[rounds.len() / 10..].iter().map(added).collect();
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    };
    (0..entries.len()).map(median).collect()
}

/// Whether the command line names no case, or part of this one.
pub fn is_wanted(case: &str) -> bool {
    let filter = std::env::args().skip(1).find(|arg| !arg.starts_with('-'));
    filter.is_none_or(|filter| case.contains(&filter))
}

pub fn heading(title: &str, columns: &[&str]) {
    println!("\n| {title} | {} |", columns.join(" | "));
    println!("|---|{}", "---:|".repeat(columns.len()));
}

pub fn nanos(nanos: f64) -> String {
    match nanos.abs() {
        ..100.0 => format!("{nanos:.1} ns"),
        ..10_000.0 => format!("{nanos:.0} ns"),
        ..1e6 => format!("{:.1} µs", nanos / 1e3),
        _ => format!("{:.2} ms", nanos / 1e6),
    }
}

/// A table of the time that each contender adds, with ours as a share of one peer's.
pub struct Table {
    columns: &'static [&'static str],
}

impl Table {
    /// The first column is ours, and the second the peer that does the same job.
    pub fn new(title: &str, columns: &'static [&'static str]) -> Self {
        heading(title, &[columns, &["ratio"]].concat());
        Self { columns }
    }

    /// `entries` starts with the bare service.
    pub fn race<'a>(&self, case: &str, entries: impl FnOnce() -> Vec<(&'static str, Batch<'a>)>) {
        if !is_wanted(case) {
            return;
        }
        let mut entries = entries();
        let times = time(&mut entries, Duration::from_millis(700));
        let of = |name: &&str| Some(times[entries.iter().position(|(n, _)| n == name)?]);
        let cells: Vec<_> = self.columns.iter().map(of).collect();
        let ratio = cells[0]
            .zip(cells[1])
            .map(|(ours, peer)| format!("**{:.3}**", ours / peer));
        let cells: Vec<_> = cells
            .iter()
            .map(|cell| cell.map(nanos).unwrap_or_default())
            .collect();
        println!(
            "| {case} | {} | {} |",
            cells.join(" | "),
            ratio.unwrap_or_default()
        );
    }
}

/// Polls `future` until it is ready.
#[inline]
pub fn spin<F: Future>(future: F) -> F::Output {
    let (mut future, mut cx) = (pin!(future), Context::from_waker(black_box(Waker::noop())));
    loop {
        if let Poll::Ready(output) = black_box(future.as_mut()).poll(&mut cx) {
            return output;
        }
    }
}

/// A batch that makes `size` inputs off the clock, and then times `work` on each.
pub fn each<'a, I: 'a>(
    size: usize,
    mut make: impl FnMut() -> I + 'a,
    mut work: impl FnMut(I) + 'a,
) -> Batch<'a> {
    let mut inputs = Vec::with_capacity(size);
    Box::new(move || {
        inputs.extend((0..size).map(|_| make()));
        let start = Instant::now();
        inputs.drain(..).for_each(&mut work);
        start.elapsed().as_nanos() as f64 / size as f64
    })
}

#[inline]
pub fn call<S: Service<R>, R>(service: &mut S, request: R) {
    let ready = service.poll_ready(&mut Context::from_waker(Waker::noop()));
    assert!(matches!(ready, Poll::Ready(Ok(()))));
    assert!(black_box(&spin(service.call(request))).is_ok());
}

/// A batch of calls to `service`.
pub fn calls<'a, R: 'a>(
    size: usize,
    make: impl FnMut() -> R + 'a,
    mut service: impl Service<R> + 'a,
) -> Batch<'a> {
    each(size, make, move |request| call(&mut service, request))
}
