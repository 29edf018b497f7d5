//! Wording that the subcommands share.

use std::fmt::Write;

/// "1 rank", "2 ranks".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// "rank 3", "ranks 0-2,5", as the library writes them. The numbers must ascend.
pub fn numbered(noun: &str, numbers: &[usize]) -> String {
    let mut text = format!("{noun}{}", if numbers.len() == 1 { "" } else { "s" });
    for (index, run) in numbers.chunk_by(|a, b| a + 1 == *b).enumerate() {
        text += if index == 0 { " " } else { "," };
        let _ = match run {
            [first, .., last] => write!(text, "{first}-{last}"),
            _ => write!(text, "{}", run[0]),
        };
    }
    text
}

/// "SIGKILL", or "signal 40" where it has no name.
pub fn signal(number: i32) -> String {
    signal_hook::low_level::signal_name(number)
        .map_or_else(|| format!("signal {number}"), str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_numbers_are_shortened() {
        assert_eq!(numbered("rank", &[3]), "rank 3");
        assert_eq!(numbered("rank", &[0, 1, 2, 5, 7, 8]), "ranks 0-2,5,7-8");
    }
}
