//! Lets a library's collectives appear as the call that its user made.

use super::ProcessGroup;
use crate::Error;
use crate::call::Purpose;
use crate::site::Caller;

/// Ends a purpose, also in a panic.
struct Naming<'a>(&'a ProcessGroup);

impl Drop for Naming<'_> {
    fn drop(&mut self) {
        let _closed_groups_make_no_calls = self.0.queue.run(|engine| Ok(engine.purpose.take()));
    }
}

impl ProcessGroup {
    /// Runs `body`, whose collectives on this group appear as `name()` in every rank's errors,
    /// history and trace. They match only those that are made under the same name.
    ///
    /// A library uses it so that errors speak of the call that its user made, and with
    /// `#[track_caller]` of its line. The name is cut to 20 bytes and shown in lower case, with `_`
    /// for all but letters. Of nested names the outermost counts. Like a blocking collective, it
    /// first waits for those that have been started.
    ///
    /// ```
    /// use rankwise_collectives::ProcessGroup;
    ///
    /// let world = ProcessGroup::from_env()?;
    /// world.on_behalf_of("save_model", || world.barrier())?;
    /// assert_eq!(world.history()[0].to_string(), "save_model()");
    /// # Ok::<(), rankwise_collectives::Error>(())
    /// ```
    #[track_caller]
    pub fn on_behalf_of<T, E: From<Error>>(
        &self,
        name: &str,
        body: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        self.check_process()?;
        let _caller = Caller::here().enter();
        let is_outermost = self.queue.run(|engine| {
            let is_outermost = engine.purpose.is_none();
            engine.purpose.get_or_insert_with(|| Purpose::new(name));
            Ok(is_outermost)
        })?;
        let _naming = is_outermost.then(|| Naming(self));
        body()
    }
}
