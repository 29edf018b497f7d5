//! The few Python literals of which a header is made.

const MAX_DEPTH: usize = 16;

#[derive(Debug, PartialEq)]
pub(super) enum Literal<'a> {
    Text(&'a str),
    Bool(bool),
    Integer(usize),
    /// A tuple or a list.
    Sequence(Vec<Literal<'a>>),
}

/// The entries of a dictionary whose keys are strings.
pub(super) fn dictionary(text: &str) -> Option<Vec<(&str, Literal<'_>)>> {
    let mut rest = Rest(text);
    rest.eat('{').then_some(())?;
    let entries = rest.items('}', |rest| {
        let Literal::Text(key) = rest.literal(0)? else { return None };
        rest.eat(':').then_some(())?;
        Some((key, rest.literal(0)?))
    })?;
    rest.0.trim().is_empty().then_some(entries)
}

struct Rest<'a>(&'a str);

impl<'a> Rest<'a> {
    fn eat(&mut self, mark: char) -> bool {
        self.0.trim_start().strip_prefix(mark).map(|rest| self.0 = rest).is_some()
    }

    fn items<T>(&mut self, end: char, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            items.push(item(self)?);
            if !self.eat(',') {
                return self.eat(end).then_some(items);
            }
        }
        Some(items)
    }

    fn literal(&mut self, depth: usize) -> Option<Literal<'a>> {
        for (start, end) in [('(', ')'), ('[', ']')] {
            if depth < MAX_DEPTH && self.eat(start) {
                return self.items(end, |rest| rest.literal(depth + 1)).map(Literal::Sequence);
            }
        }
        // Python 2 put a `u` before some strings, and an `L` after some integers.
        self.eat('u');
        if let Some(quote) = ['\'', '"'].into_iter().find(|&quote| self.eat(quote)) {
            let (text, rest) = self.0.split_once(quote)?;
            self.0 = rest;
            return Some(Literal::Text(text));
        }
        let text = self.0.trim_start();
        let (word, rest) = text.split_at(text.find(|it: char| !it.is_ascii_alphanumeric())?);
        self.0 = rest;
        match word {
            "True" | "False" => Some(Literal::Bool(word == "True")),
            _ => word.trim_end_matches('L').parse().ok().map(Literal::Integer),
        }
    }
}
