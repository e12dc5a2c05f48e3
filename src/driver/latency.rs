use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

/// Bins in each doubling of latency, so a percentile is overstated by at most a sixteenth.
const STEPS: u64 = 16;
/// Enough for a little over an hour, in microseconds.
const BINS: usize = 29 * STEPS as usize;
/// Samples between two readings of the percentile, and before the first.
const READ_EVERY: u32 = 32;
/// Samples after which the older ones count half.
const HALF_LIFE: u32 = 2048;

/// A route's recent latency at one percentile.
///
/// Every success on the route writes here, so it takes no lock; samples that race with the
/// halving may be lost, which a percentile can bear.
pub(crate) struct Latency {
    quantile: f64,
    bins: [AtomicU32; BINS],
    samples: AtomicU32,
    /// The last reading in microseconds, or 0.
    reading: AtomicU64,
}

impl Latency {
    pub(crate) fn new(percentile: f64) -> Self {
        Self {
            quantile: percentile / 100.0,
            bins: [const { AtomicU32::new(0) }; BINS],
            samples: AtomicU32::new(0),
            reading: AtomicU64::new(0),
        }
    }

    pub(crate) fn get(&self) -> Option<Duration> {
        let micros = self.reading.load(Relaxed);
        (micros != 0).then(|| Duration::from_micros(micros))
    }

    pub(crate) fn record(&self, latency: Duration) {
        let micros = u32::try_from(latency.as_micros()).unwrap_or(u32::MAX);
        self.bins[bin(u64::from(micros))].fetch_add(1, Relaxed);
        let samples = self.samples.fetch_add(1, Relaxed).wrapping_add(1);
        // Read often while the picture is forming, and seldom once it has.
        if samples.is_multiple_of(if samples < 512 { READ_EVERY } else { 256 }) {
            self.read();
        }
        if samples.is_multiple_of(HALF_LIFE) {
            for count in &self.bins {
                count.store(count.load(Relaxed) / 2, Relaxed);
            }
        }
    }

    fn read(&self) {
        let counts = self.bins.iter().map(|count| u64::from(count.load(Relaxed)));
        let rank = (counts.clone().sum::<u64>() as f64 * self.quantile).ceil() as u64;
        let mut seen = 0;
        if let Some(bin) = counts.into_iter().position(|count| {
            seen += count;
            seen >= rank
        }) {
            self.reading.store(start(bin + 1), Relaxed);
        }
    }
}

fn bin(micros: u64) -> usize {
    let shift = (micros | STEPS).ilog2() - STEPS.ilog2();
    (u64::from(shift) * STEPS + (micros >> shift)) as usize
}

/// The least latency in `bin`.
fn start(bin: usize) -> u64 {
    let shift = (bin as u64 / STEPS).saturating_sub(1);
    (bin as u64 - shift * STEPS) << shift
}

#[cfg(test)]
#[path = "../../tests/unit/latency.rs"]
mod tests;
