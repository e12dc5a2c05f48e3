//! What retries do in an outage, with the real libraries in virtual time:
//!
//! `cargo run --release --example outage -- [--config FILE] [--svg FILE] [--clients N]`
//!
//! `--worlds N` and `--limits N` compare on generated cases, and `--world SEED` and `--limit SEED` replay one.

mod batch;
mod contender;
mod limit;
mod plot;
mod replicas;
mod scenario;
#[allow(dead_code)]
#[path = "../setup/mod.rs"]
mod setup;
mod trial;
mod world;

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use tower_reprise::{BoxError, Hedge, Policy, Routes};

use batch::Batch;
use contender::Contender;
use replicas::{Balancer, Trouble};
use scenario::{Fault, Scenario};
use trial::Score;
use world::{Family, Outcome, World};

/// Prints the failures and the load of each library under each kind of fault.
#[derive(Parser)]
struct Args {
    /// A TOML file whose [default] policy takes the place of ours
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Plot load and failures over time
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Spread the traffic over this many independent clients
    #[arg(long, default_value = "1")]
    clients: NonZeroUsize,
    /// In place of the tables, compare with backon on this many generated worlds of each family
    #[arg(long, value_name = "N", group = "job")]
    worlds: Option<u64>,
    /// Replay the world of this seed
    #[arg(long, value_name = "SEED", group = "job")]
    world: Option<u64>,
    /// Let the fault of a world be a rate limit too
    #[arg(long)]
    with_limits: bool,
    /// Run this many generated batches against rate limits
    #[arg(long, value_name = "N", group = "job")]
    limits: Option<u64>,
    /// Replay the batch of this seed
    #[arg(long, value_name = "SEED", group = "job")]
    limit: Option<u64>,
    /// The first seed of the worlds or the batches
    #[arg(long, value_name = "SEED", default_value = "0")]
    from: u64,
}

/// Scores the contenders side by side, each on its own thread.
fn race(scenario: &Scenario, contenders: &[Contender], clients: usize) -> Vec<Score> {
    std::thread::scope(|threads| {
        let start = |contender| threads.spawn(move || trial::score(scenario, contender, clients));
        let running: Vec<_> = contenders.iter().map(start).collect();
        let scores = running.into_iter().map(|thread| thread.join());
        scores
            .map(|score| score.expect("no trial panics"))
            .collect()
    })
}

fn row(label: &str, cells: impl Iterator<Item = String>) -> io::Result<()> {
    let cells: String = cells.map(|cell| format!(" {cell:>24} |")).collect();
    writeln!(io::stdout(), "| {label:<18} |{cells}")
}

fn header(label: &str, contenders: &[Contender]) -> io::Result<()> {
    named_header(
        label,
        &Vec::from_iter(contenders.iter().map(Contender::name)),
    )
}

fn named_header(label: &str, names: &[&str]) -> io::Result<()> {
    writeln!(io::stdout())?;
    row(label, names.iter().map(|name| name.to_string()))?;
    row(
        &"-".repeat(18),
        names.iter().map(|_| format!("{:->24}", ":")),
    )
}

fn replicas() -> io::Result<()> {
    named_header("ok, time, wasted", &Balancer::ALL.map(|(name, _)| name))?;
    for (name, trouble) in Trouble::ALL {
        let scores =
            Balancer::ALL.map(|(_, balancer)| replicas::score(trouble, balancer, &[1, 2, 3]));
        let cell =
            |s: &replicas::Score| format!("{:.1}%, {:.3} s, {:.0}", s.succeeded, s.mean, s.wasted);
        row(name, scores.iter().map(cell))?;
        if trouble == Trouble::Fast503s {
            row(
                "  share 10 s later",
                scores.iter().map(|s| format!("{:.0}%", s.share_after)),
            )?;
        }
    }
    Ok(())
}

fn failed_and_load(score: &Score) -> String {
    let Score {
        failed,
        load,
        time_to_succeed,
        ..
    } = score;
    format!("{failed:.2}%, {load:.3}, {time_to_succeed:.2} s")
}

fn worlds(seeds: Range<u64>, with_limits: bool, policy: &Policy) -> io::Result<()> {
    let columns = [
        "worlds lost",
        "worst, in points",
        "failures / backon's",
        "load / backon's",
        "worst seeds",
    ];
    named_header("against backon", &columns)?;
    for family in Family::value_variants() {
        let found = world::compare(seeds.clone(), *family, with_limits, policy);
        let worst = found
            .losses
            .iter()
            .take(8)
            .map(|(seed, _)| seed.to_string());
        let cells = [
            format!("{} of {}", found.losses.len(), seeds.end - seeds.start),
            format!("{:.1}", found.losses.first().map_or(0.0, |worst| worst.1)),
            format!("{:.3}", found.failures),
            format!("{:.3}", found.load),
            Vec::from_iter(worst).join(" "),
        ];
        row(&format!("{family:?}"), cells.into_iter())?;
    }
    Ok(())
}

fn replay(world: &World, policy: &Policy) -> io::Result<()> {
    writeln!(io::stdout(), "{world:.3?}")?;
    [Contender::Backon, world.ours(policy)]
        .iter()
        .try_for_each(|one| writeln!(io::stdout(), "  {}: {:.2?}", one.name(), world.run(one)))
}

fn batches(default: &Policy) -> io::Result<()> {
    named_header(
        "failed, 429s, time",
        &["backon", "tower-reprise", "with a cooldown"],
    )?;
    for batch in Batch::all() {
        let (world, best) = (batch.world(1), batch.best_time());
        let contenders = [
            Contender::Backon,
            world.ours(default),
            world.ours(&batch::policy()),
        ];
        let cell =
            |o: Outcome| format!("{:.1}%, {:.1}, {:.2}", o.failed, o.refusals, o.took / best);
        row(
            batch.name,
            contenders.iter().map(|one| cell(world.run(one))),
        )?;
    }
    Ok(())
}

/// For each kind of generated batch: those that lost a job, and the median, the ninth decile and the worst
/// of the later refusals for each 100 jobs, and of the time over the best.
fn limits(seeds: Range<u64>) -> io::Result<()> {
    let results = trial::on_all_cores(seeds, |seed| {
        let (batch, world) = (Batch::draw(seed), Batch::draw(seed).world(seed));
        let outcome = world.run(&world.ours(&batch::policy()));
        (
            batch.name,
            seed,
            [
                outcome.failed,
                batch.later_refusals(&outcome),
                outcome.took / batch.best_time(),
            ],
        )
    });
    named_header(
        "median, p90, worst",
        &["batches", "% failed", "429s for each 100", "time / best"],
    )?;
    for kind in ["steady", "dropping", "shared", "noisy"] {
        let mut own = Vec::from_iter(results.iter().filter(|(name, ..)| *name == kind));
        let count = own.len();
        let cell = |column: usize| {
            own.sort_by(|a, b| a.2[column].total_cmp(&b.2[column]));
            let [median, p90] =
                [count / 2, count * 9 / 10].map(|at| own.get(at).map_or(0.0, |one| one.2[column]));
            let worst = own.last().map_or(String::new(), |(_, seed, all)| {
                format!("{:.2} (seed {seed})", all[column])
            });
            format!("{median:.2}, {p90:.2}, {worst}")
        };
        row(
            kind,
            [count.to_string()].into_iter().chain((0..3).map(cell)),
        )?;
    }
    Ok(())
}

fn run(args: Args) -> Result<(), BoxError> {
    let routes = setup::routes(args.config.as_deref())?;
    let (policy, seeds) = (routes.find(&http::Request::new(())).1, |count| {
        args.from..args.from.saturating_add(count)
    });
    let of_seed = |seed| {
        Family::value_variants()
            .iter()
            .map(move |family| World::new(seed, *family, args.with_limits))
    };
    match (args.worlds, args.world, args.limits, args.limit) {
        (Some(count), ..) => worlds(seeds(count), args.with_limits, policy)?,
        (_, Some(seed), ..) => of_seed(seed).try_for_each(|world| replay(&world, policy))?,
        (.., Some(count), _) => limits(seeds(count))?,
        (.., Some(seed)) => replay(&Batch::draw(seed).world(seed), &batch::policy())?,
        _ => tables(&args, &routes)?,
    }
    Ok(())
}

fn tables(args: &Args, routes: &Routes) -> Result<(), BoxError> {
    let ours = Contender::Reprise(routes.clone());
    let contenders = [
        Contender::NoRetries,
        Contender::Tower,
        Contender::Backon,
        ours,
    ];
    header("failed, load, time", &contenders)?;
    for scenario in Scenario::all() {
        let scores = race(&scenario, &contenders, args.clients.get());
        row(scenario.name, scores.iter().map(failed_and_load))?;
        if scenario.name == "outage" {
            let cell = |score: &Score| format!("{:.2} s", score.time_to_fail);
            row("  time to fail", scores.iter().map(cell))?;
            row(
                "  failed retries",
                scores.iter().map(|s| format!("{:.0}", s.wasted)),
            )?;
        }
    }

    let hedged = Policy::builder().hedge(Hedge::Percentile(95.0)).build()?;
    let hedgers = [
        Contender::NoRetries,
        Contender::TowerHedge,
        Contender::Reprise(hedged.into()),
    ];
    let slow_tail = Scenario::new("hedge at p95", Fault::SlowTail, 200.0, 60.0);
    header("p99.9, load", &hedgers)?;
    let cell = |score: Score| format!("{:.0} ms, {:.3}", score.tail * 1e3, score.load);
    row(
        slow_tail.name,
        race(&slow_tail, &hedgers, 1).into_iter().map(cell),
    )?;

    let cooled = Policy::builder().cooldown(true).build()?;
    let cooled = [Contender::Limited(cooled.into(), 50)];
    let batch = Scenario::new("batch, 50 at once", Fault::Batch, 100.0, 30.0);
    header("with a cooldown", &cooled)?;
    row(
        batch.name,
        race(&batch, &cooled, 1).iter().map(failed_and_load),
    )?;

    batches(routes.find(&http::Request::new(())).1)?;
    replicas()?;

    if let Some(file) = &args.svg {
        plot::draw(file, &contenders).map_err(|error| format!("{}: {error}", file.display()))?;
    }
    Ok(())
}

fn main() -> ExitCode {
    if let Err(error) = run(Args::parse()) {
        eprintln!("error: {error}");
        return ExitCode::from(2);
    }
    ExitCode::SUCCESS
}
