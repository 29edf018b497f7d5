//! A watch's settings, and the one place that reads their variables.

use std::path::PathBuf;

use rankwise_settings::Place;
use rankwise_settings::debugger::{WATCH, WATCH_DIR};

use crate::error::Error;
use crate::rule::{self, Rules};

/// What a [`Watch`](crate::Watch) does. By default, nothing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Conditions that stop the job, such as `nan` or `max>1e4@layer1`.
    pub watch: Option<String>,
    /// Where a watch that is hit leaves its dump. The default is `rankwise-watch`, and an empty
    /// path means no dump.
    pub folder: PathBuf,
    /// The most bytes of tensors in a dump. The default is 256 MiB.
    pub dump_limit: usize,
    /// Whether a session may go on sharding its updates, which saves memory and hides their nodes
    /// inside the all-reduce. The default is `false`.
    pub shard_updates: bool,
}

impl Default for Options {
    fn default() -> Self {
        let folder = "rankwise-watch".into();
        Self { watch: None, folder, dump_limit: 256 << 20, shard_updates: false }
    }
}

impl Options {
    /// The defaults, changed by `RANKWISE_WATCH` and `RANKWISE_WATCH_DIR` if they are not blank.
    ///
    /// # Errors
    /// If one can't be understood.
    pub fn from_env() -> Result<Self, Error> {
        let mut options = Self { watch: WATCH.read().text(), ..Self::default() };
        match WATCH_DIR.read().place() {
            None | Some(Place::Usual) => {}
            Some(Place::Off) => options.folder.clear(),
            Some(Place::At(folder)) => options.folder = folder,
        }
        options.rules()?;
        Ok(options)
    }

    pub(crate) fn rules(&self) -> Result<Rules, Error> {
        let value = WATCH.holding(self.watch.as_deref().unwrap_or_default()).unless_off();
        let Some(text) = value.text() else { return Ok(Rules::default()) };
        let rules = rule::parse(&text);
        rules.map_err(|problem| Error::Variable { name: WATCH.name(), value: text, problem })
    }
}
