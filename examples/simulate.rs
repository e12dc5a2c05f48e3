//! What a policy would do, with no clock and no server:
//!
//! `cargo run --example simulate -- --statuses 503,503,200 --max-attempts 5 --base 1 --factor 2 --max-delay 30`

use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use tower_reprise::{BoxError, Policy};

/// Prints the attempts, delays and outcome of one request as JSON. Times are in seconds.
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
struct Args {
    /// The status of each attempt; the last one repeats
    #[arg(long, required = true, value_delimiter = ',', value_parser = |s: &str| s.trim().parse::<u16>())]
    statuses: Vec<u16>,
    #[arg(long, default_value = "5")]
    max_attempts: u32,
    /// The first delay
    #[arg(long, default_value = "0.2", value_parser = seconds)]
    base: Duration,
    #[arg(long, default_value = "2")]
    factor: f64,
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
    let mut policy = Policy::builder()
        .max_attempts(args.max_attempts)
        .base(args.base)
        .factor(args.factor)
        .deadline(args.deadline);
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
