//! Switches, durations, sizes and paths, as people type them. The parsers suit clap.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt};

/// A century: the longest [`duration`]. It can be added to an `Instant`.
pub const NO_LIMIT: Duration = Duration::from_secs(100 * 365 * 86_400);

const DURATION: Expected = Expected("a duration such as 30s, 5m or 1h");
const SIZE: Expected = Expected("a size such as 8, 1K, 1.5MiB or 2G");

/// What a text should have been.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expected(pub(crate) &'static str);

impl fmt::Display for Expected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "expected {}", self.0)
    }
}

impl std::error::Error for Expected {}

/// Parses `1`, `true`, `yes` or `on`, and `0`, `false`, `no`, `off` or `none`, in any case.
pub fn switch(text: &str) -> Result<bool, Expected> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" | "none" => Ok(false),
        _ => Err(Expected("1 or 0")),
    }
}

/// Parses `250ms`, `30s`, `5m`, `1h30m`, `2d`, or a plain number of seconds. A [`switch`] that is
/// off gives zero, and anything longer than [`NO_LIMIT`] gives that.
pub fn duration(text: &str) -> Result<Duration, Expected> {
    let text = text.trim().to_ascii_lowercase();
    let seconds = match switch(&text) {
        Ok(false) => Some(0.0),
        _ => text.parse().ok().or_else(|| sum_of_parts(&text)),
    };
    match seconds {
        Some(0.0) => Ok(Duration::ZERO),
        // Rounding must not turn it off.
        Some(seconds @ 0.0..) => {
            Ok(Duration::from_secs_f64(seconds.clamp(1e-9, NO_LIMIT.as_secs_f64())))
        }
        _ => Err(DURATION),
    }
}

/// The seconds in numbers that each have a unit.
fn sum_of_parts(mut text: &str) -> Option<f64> {
    let mut total = 0.0;
    loop {
        let (number, rest) = text.split_at(text.find(char::is_alphabetic)?);
        let (unit, rest) =
            rest.split_at(rest.find(|it: char| !it.is_alphabetic()).unwrap_or(rest.len()));
        let unit = match unit {
            "ms" => 1e-3,
            "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
            "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
            "d" | "day" | "days" => 86_400.0,
            _ => return None,
        };
        total += unit * number.trim().parse().ok().filter(|number: &f64| *number >= 0.0)?;
        if rest.is_empty() {
            return Some(total);
        }
        text = rest;
    }
}

/// Parses a [`duration`] after which something is given up. Zero turns that off, and gives
/// [`NO_LIMIT`].
pub fn time_limit(text: &str) -> Result<Duration, Expected> {
    duration(text).map(|limit| if limit.is_zero() { NO_LIMIT } else { limit })
}

/// Expands the `~` that a shell would have, for values from a Dockerfile or a job's manifest.
pub fn expand_home(path: impl Into<PathBuf>) -> PathBuf {
    let path = path.into();
    let expanded = path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest)));
    expanded.unwrap_or(path)
}

/// Parses `8`, `1k`, `1.5 MiB` or `25MB` into bytes. Every unit is a power of 1024, as in
/// nccl-tests.
pub fn size(text: &str) -> Result<usize, Expected> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit.to_ascii_lowercase().as_str() {
        "" | "b" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return Err(SIZE),
    };
    let number = number.trim_end().replace('_', "");
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    let digits = format!("{whole}{fraction}");
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(SIZE);
    }
    let bytes = || {
        let scaled = digits.parse::<u128>().ok()?.checked_mul(1 << shift)?;
        let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        isize::try_from(scaled / divisor).ok().map(isize::unsigned_abs)
    };
    bytes().ok_or(Expected("a size that some memory could hold"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn usual_durations_are_taken() {
        for (text, seconds) in [
            ("30", 30.0),
            ("30s", 30.0),
            (" 1.5 S\r", 1.5),
            ("250ms", 0.25),
            ("5m", 300.0),
            ("5 min", 300.0),
            ("1h", 3600.0),
            ("1h30m", 5400.0),
            ("2hr", 7200.0),
            ("2 days", 172_800.0),
            ("1e3", 1000.0),
            ("0", 0.0),
            ("False", 0.0),
        ] {
            assert_eq!(duration(text), Ok(Duration::from_secs_f64(seconds)), "{text}");
        }
    }

    #[test]
    fn other_durations_are_refused() {
        for text in ["", "s", "-1", "-1s", "nan", "true", "1,5s", "1h30", "1:30", "5 µs", "1s2x"] {
            assert_eq!(duration(text), Err(DURATION), "{text}");
        }
    }

    #[test]
    fn a_time_limit_that_is_off_never_comes() {
        for text in ["0", "0s", "off", "inf", "1e300", "99999999999999999999999h"] {
            assert_eq!(time_limit(text), Ok(NO_LIMIT), "{text}");
        }
        assert_eq!(time_limit("1"), Ok(Duration::from_secs(1)));
        assert_eq!(time_limit("1e-30"), Ok(Duration::from_nanos(1)));
    }

    #[test]
    fn usual_sizes_are_taken() {
        for (text, bytes) in [
            ("0", 0),
            ("8B", 8),
            ("1k", 1024),
            (" 1 KiB ", 1024),
            ("25MB", 25 << 20),
            ("1.5M", 3 << 19),
            (".5g", 1 << 29),
            ("1_000", 1000),
        ] {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn other_sizes_are_refused() {
        for text in ["", "K", ".", "-1", "1e3", "0x10", "1X", "1 2", "1K 2K", "1.2.3", "99999999T"]
        {
            assert!(size(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_size_is_exact_or_too_large(number: u64, zeros in 0..64u32, unit in 0..5usize) {
            let number = number >> zeros;
            let exact = u128::from(number) << (10 * unit);
            let parsed = size(&format!("{number}{}", ["", "K", "M", "G", "T"][unit]));
            let expected = (exact <= isize::MAX as u128).then_some(exact as usize);
            prop_assert_eq!(parsed.ok(), expected);
        }
    }
}
