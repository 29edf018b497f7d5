//! The fields of which notices and the monitor's messages are made.

use std::time::Duration;

use rankwise_wire::{Encoder, WireRead};

use crate::Call;
use crate::site::{MAX_FILE_BYTES, MAX_THROUGH_BYTES, Site, printable};

pub(crate) struct Writer(Encoder);

impl Writer {
    pub(crate) fn new() -> Self {
        Self(Encoder::new())
    }

    pub(crate) fn into_bytes(mut self) -> Vec<u8> {
        self.0.into_bytes()
    }

    pub(crate) fn word(&mut self, word: impl Into<u64>) -> &mut Self {
        self.0.value(word.into());
        self
    }

    /// So many that the reader knows their count.
    pub(crate) fn words<const N: usize>(&mut self, words: [u64; N]) -> &mut Self {
        words.into_iter().fold(self, Self::word)
    }

    pub(crate) fn vec(&mut self, words: &[u64]) -> &mut Self {
        self.0.vec(words);
        self
    }

    pub(crate) fn time(&mut self, time: Duration) -> &mut Self {
        self.word(u64::try_from(time.as_nanos()).unwrap_or(u64::MAX))
    }

    pub(crate) fn text(&mut self, text: &str) -> &mut Self {
        self.0.str(text);
        self
    }

    pub(crate) fn ranks(&mut self, ranks: &[usize]) -> &mut Self {
        self.0.vec(&Vec::from_iter(ranks.iter().map(|&rank| rank as u32)));
        self
    }

    pub(crate) fn call(&mut self, call: Call) -> &mut Self {
        self.words(call.0)
    }

    /// The file is left empty if it is that of the `last` site in a list.
    pub(crate) fn site(&mut self, site: &Site, last: Option<&Site>) -> &mut Self {
        let is_same = last.is_some_and(|last| last.file() == site.file());
        self.0.value(site.line());
        self.text(if is_same { "" } else { site.file() }).text(site.through().unwrap_or_default())
    }

    pub(crate) fn option<T>(
        &mut self,
        value: Option<T>,
        write: impl Fn(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        self.word(value.is_some());
        value.into_iter().fold(self, write)
    }
}

/// Each method gives `None` if the bytes are malformed.
pub(crate) struct Reader<'a> {
    rest: &'a [u8],
    /// Every rank that it reads is below this.
    pub(crate) world_size: usize,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(bytes: &'a [u8], world_size: usize) -> Self {
        Self { rest: bytes, world_size }
    }

    pub(crate) fn word(&mut self) -> Option<u64> {
        self.rest.recv_value().ok()
    }

    /// A word that fits a narrower type.
    pub(crate) fn number<T: TryFrom<u64>>(&mut self) -> Option<T> {
        self.word()?.try_into().ok()
    }

    pub(crate) fn vec(&mut self, limit: usize) -> Option<Vec<u64>> {
        self.rest.recv_vec(limit).ok()
    }

    pub(crate) fn time(&mut self) -> Option<Duration> {
        self.word().map(Duration::from_nanos)
    }

    pub(crate) fn text(&mut self, limit: usize) -> Option<String> {
        self.rest.recv_string(limit).ok()
    }

    /// Text that can't drive a terminal.
    pub(crate) fn printable(&mut self, limit: usize) -> Option<String> {
        Some(printable(&self.text(limit)?, limit))
    }

    pub(crate) fn ranks(&mut self) -> Option<Vec<usize>> {
        let ranks = self.rest.recv_vec::<u32>(self.world_size).ok()?;
        ranks.into_iter().map(|it| Some(it as usize).filter(|&it| it < self.world_size)).collect()
    }

    pub(crate) fn call(&mut self) -> Option<Call> {
        self.rest.recv_value().ok().map(Call)
    }

    pub(crate) fn site(&mut self, last: Option<&Site>) -> Option<Site> {
        let (line, file) = (self.rest.recv_value().ok()?, self.text(MAX_FILE_BYTES)?);
        let site = Site::new(last.filter(|_| file.is_empty()).map_or(&file, Site::file), line);
        Some(site.with_through(&self.text(MAX_THROUGH_BYTES)?))
    }

    pub(crate) fn option<T>(&mut self, read: impl Fn(&mut Self) -> Option<T>) -> Option<Option<T>> {
        if self.word()? == 0 { Some(None) } else { read(self).map(Some) }
    }

    /// A count of up to `limit`, and then the items, each of which may refer to the one before.
    pub(crate) fn list<T>(
        &mut self,
        limit: usize,
        item: impl Fn(&mut Self, Option<&T>) -> Option<T>,
    ) -> Option<Vec<T>> {
        let mut items = Vec::new();
        for _ in 0..self.word().filter(|&count| count <= limit as u64)? {
            items.push(item(self, items.last())?);
        }
        Some(items)
    }
}
