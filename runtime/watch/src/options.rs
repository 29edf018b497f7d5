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
    ///
    /// It is a list, with commas between the conditions. Case and spaces don't matter, except in
    /// names.
    ///
    /// | Condition | Is hit by |
    /// |---|---|
    /// | `nan`, or just `1` | A NaN, or an infinity that is about to enter a parameter or a sum over ranks |
    /// | `inf` | An infinity that is not a mask |
    /// | `overflow` | Either of those |
    /// | `drift` | A parameter that differs from its replicas on other ranks |
    /// | `max>1e4` | A comparison, by `>`, `<`, `>=` or `<=`, of `max`, `min`, `max_min`, `mean`, `abs_mean`, `sd`, `zero_percentage` or `abs_mean_update_ratio` |
    /// | `too_large=X`, `too_small=X` | `abs_mean>X`, `abs_mean<X` |
    /// | `range=-1..1` | An element outside that closed range |
    /// | `all_zero`, `all_zero=90` | That percentage of zeros, or more |
    /// | `initialization`, `initialization=90` | The same in a parameter, before the first step |
    /// | `change_too_large=0.1`, `change_too_small=1e-4` | A parameter whose mean absolute change in a step, over its mean absolute value, is beyond that. These are the defaults |
    /// | `not_changed=1e-5` | A parameter of which no element has changed by more than that fraction, plus 1e-8 |
    ///
    /// A condition covers every value that is computed, inside fusions too. `@scope` limits it to a
    /// scope, and `@node` to one value, after which its fusion is split. A condition that covers no
    /// node gives a warning.
    ///
    /// A threshold also covers inputs and updated parameters. It ignores integers unless it names
    /// their node, and ignores `-inf` as a mask. A NaN or `+inf` hits it.
    ///
    /// Inside a fusion, a NaN or an infinity counts if an output depends on it, even a finite one.
    /// It doesn't count in a branch that `select` leaves out, if it is clamped, or as the operand
    /// of `is_nan` or `is_inf`. This is decided for each element, so `x.gt(0.0).select(&x.sqrt(),
    /// &x)` is healthy.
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
