//! What a policy would do, with no clock and no server:
//!
//! `cargo run --example simulate -- --statuses 503,503,200 --max-attempts 5 --base 1 --factor 2 --max-delay 30`

#[allow(dead_code)]
mod setup;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use tower_reprise::BoxError;

/// Prints the attempts, delays and outcome of one request as JSON. Times are in seconds.
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
struct Args {
    /// The status of each attempt; the last one repeats
    #[arg(long, required = true, value_delimiter = ',', value_parser = |s: &str| s.trim().parse::<u16>())]
    statuses: Vec<u16>,
    /// A TOML file whose policy for `GET /` the other options change
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// [default: 5]
    #[arg(long)]
    max_attempts: Option<u32>,
    /// The first delay [default: 0.2]
    #[arg(long, value_parser = seconds)]
    base: Option<Duration>,
    /// [default: 2]
    #[arg(long)]
    factor: Option<f64>,
    /// The longest delay [default: 10, or the base if that is longer]
    #[arg(long, value_parser = seconds)]
    max_delay: Option<Duration>,
    /// No attempt starts this long after the first, or later
    #[arg(long, value_parser = seconds)]
    deadline: Option<Duration>,
}

fn seconds(text: &str) -> Result<Duration, BoxError> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

fn simulate(args: Args) -> Result<String, BoxError> {
    let routes = setup::routes(args.config.as_deref())?;
    let mut policy = routes.find(&http::Request::new(())).1.to_builder();
    if args.config.is_none() || args.deadline.is_some() {
        policy = policy.deadline(args.deadline);
    }
    let delays = [
        args.base.is_some(),
        args.factor.is_some(),
        args.max_delay.is_some(),
    ];
    if args.config.is_none() && delays.contains(&true) {
        policy = policy.spread(false);
    }
    if let Some(attempts) = args.max_attempts {
        policy = policy.max_attempts(attempts);
    }
    if let Some(base) = args.base {
        policy = policy.base(base);
    }
    if let Some(factor) = args.factor {
        policy = policy.factor(factor);
    }
    if let Some(cap) = args.max_delay {
        policy = policy.cap(cap);
    }
    let simulation = policy.build()?.simulate(&args.statuses)?;
    Ok(serde_json::to_string(&simulation)?)
}

fn main() -> ExitCode {
    match simulate(Args::parse()) {
        Ok(json) => println!("{json}"),
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}
