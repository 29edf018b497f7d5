//! Makes text from elsewhere safe to show in a terminal.

/// At most `limit` bytes of `text`, with U+FFFD for each control character but the line feed.
pub(crate) fn printable(text: &str, limit: usize) -> String {
    let reorders = |it| matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let is_harmful = |it: char| it != '\n' && it.is_control() || reorders(it);
    let mut len = 0;
    let fits = |it: &char| {
        len += it.len_utf8();
        len <= limit
    };
    text.chars().map(|it| if is_harmful(it) { '\u{fffd}' } else { it }).take_while(fits).collect()
}

/// The end of `text` as one printable line, in at most `limit` bytes.
pub(super) fn one_line(text: &str, limit: usize) -> Box<str> {
    if text.len() <= limit && text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return text.into();
    }
    tail(&printable(text, usize::MAX).replace('\n', "\u{fffd}"), limit).into()
}

fn tail(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.into();
    }
    let start = (text.len() - (limit - 3)..).find(|&start| text.is_char_boundary(start));
    format!("...{}", &text[start.unwrap_or(text.len())..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_line_feeds_survive_and_the_limit_holds() {
        assert_eq!(printable("a\n\r\u{9b}\u{202e}b", 99), "a\n\u{fffd}\u{fffd}\u{fffd}b");
        assert_eq!(printable("ab\0\0", 7), "ab\u{fffd}");
    }
}
