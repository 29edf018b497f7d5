//! Sizes in bytes, as people type them.

/// Parses `8`, `1k`, `1.5 MiB` or `25MB`. Every unit is a power of 1024, as in nccl-tests.
pub fn parse(text: &str) -> Result<usize, String> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit.to_ascii_lowercase().as_str() {
        "" | "b" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return Err(EXPECTED.into()),
    };
    let number = number.trim_end().replace('_', "");
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    let digits = format!("{whole}{fraction}");
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(EXPECTED.into());
    }
    let bytes = || {
        let scaled = digits.parse::<u128>().ok()?.checked_mul(1 << shift)?;
        let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        isize::try_from(scaled / divisor).ok().map(isize::unsigned_abs)
    };
    bytes().ok_or_else(|| "that is more than any memory holds".into())
}

const EXPECTED: &str = "expected a size such as 8, 1K, 1.5MiB or 2G";

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn usual_spellings_are_taken() {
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
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "K", ".", "-1", "1e3", "0x10", "1X", "1 2", "1K 2K", "1.2.3", "99999999T"]
        {
            assert!(parse(text).is_err(), "{text}");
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
            let parsed = parse(&format!("{number}{}", ["", "K", "M", "G", "T"][unit]));
            let expected = (exact <= isize::MAX as u128).then_some(exact as usize);
            prop_assert_eq!(parsed.ok(), expected);
        }
    }
}
