//! `grpc-timeout`: at most eight digits, and a unit.

use std::time::Duration;

/// Each unit and its nanoseconds, finest first.
const UNITS: [(u8, u64); 6] = [
    (b'n', 1),
    (b'u', 1_000),
    (b'm', 1_000_000),
    (b'S', 1_000_000_000),
    (b'M', 60_000_000_000),
    (b'H', 3_600_000_000_000),
];
const LARGEST: u32 = 99_999_999;

pub fn parse(value: &[u8]) -> Option<Duration> {
    let (unit, digits) = value.split_last()?;
    let (_, nanos) = UNITS.into_iter().find(|(known, _)| known == unit)?;
    let valid = digits.len() <= 8 && digits.iter().all(u8::is_ascii_digit);
    let count = std::str::from_utf8(digits).ok().filter(|_| valid)?;
    Duration::from_nanos(nanos).checked_mul(count.parse().ok()?)
}

/// In the finest unit that holds it, rounded down.
pub fn format(timeout: Duration) -> String {
    let counts = UNITS.map(|(unit, nanos)| (timeout.as_nanos() / u128::from(nanos), unit));
    let fitting = counts
        .into_iter()
        .find(|(count, _)| *count <= LARGEST.into());
    let (count, unit) = fitting.unwrap_or((LARGEST.into(), b'H'));
    format!("{count}{}", char::from(unit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_specified_form_is_read() {
        assert_eq!(parse(b"1S"), Some(Duration::from_secs(1)));
        assert_eq!(
            parse(b"99999999H"),
            Some(Duration::from_secs(99_999_999 * 3600))
        );
        for bad in [
            "",
            "S",
            "1",
            "1s",
            "+1S",
            "-1S",
            "1.5S",
            "100000000n",
            " 1S",
        ] {
            assert_eq!(parse(bad.as_bytes()), None, "{bad}");
        }
    }

    #[test]
    fn a_timeout_is_never_rounded_up() {
        assert_eq!(format(Duration::from_nanos(99_999_999)), "99999999n");
        assert_eq!(format(Duration::from_nanos(100_000_999)), "100000u");
        assert_eq!(format(Duration::from_secs(100_000_000)), "1666666M");
        assert_eq!(format(Duration::MAX), "99999999H");
    }
}
