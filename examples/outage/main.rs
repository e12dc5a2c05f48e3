//! What retries do in an outage, with the real libraries in virtual time:
//!
//! `cargo run --release --example outage -- [--config FILE] [--svg FILE] [--clients N]`

mod contender;
mod plot;
mod replicas;
mod scenario;
#[allow(dead_code)]
#[path = "../setup/mod.rs"]
mod setup;
mod trial;

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use tower_reprise::{BoxError, Hedge, Policy};

use contender::Contender;
use replicas::{Balancer, Trouble};
use scenario::{Fault, Scenario};
use trial::Score;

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

fn run(args: Args) -> Result<(), BoxError> {
    let ours = Contender::Reprise(setup::routes(args.config.as_deref())?);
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
