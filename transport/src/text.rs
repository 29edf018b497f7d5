//! Wording for messages about ranks and hosts.

/// "rank 3", or "ranks 0-2,5". The numbers must ascend.
pub fn numbered(noun: &str, numbers: &[usize]) -> String {
    let runs = numbers.chunk_by(|&number, &next| number.checked_add(1) == Some(next));
    let runs = Vec::from_iter(runs.map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    }));
    format!("{noun}{} {}", singular_or_plural(numbers, "", "s"), runs.join(","))
}

/// The word that agrees with what [`numbered`] makes of `numbers`.
pub fn singular_or_plural<'a>(numbers: &[usize], singular: &'a str, plural: &'a str) -> &'a str {
    if numbers.len() == 1 { singular } else { plural }
}

/// The whole characters among the first `limit` bytes.
pub(crate) fn shortened(text: &str, limit: usize) -> &str {
    &text[..(0..=limit).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0)]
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
