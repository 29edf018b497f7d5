//! A program's code for the CPU.
#![allow(unsafe_code)]

use super::c;
use super::interpreter::Interpreter;
use super::pass::{Entry, Routine};
use crate::Result;
use crate::lower::Schedule;
use crate::native::{Cache, Compiler, Library};

pub(crate) struct Code {
    /// One for each of the schedule's passes.
    pub routines: Vec<Routine>,
    _holds_the_routines: Option<Library>,
}

impl Code {
    pub fn interpreted(schedule: &Schedule) -> Self {
        let routines = schedule.passes.iter().map(|pass| Interpreter::new(&pass.body));
        Self { routines: routines.map(Routine::Interpreted).collect(), _holds_the_routines: None }
    }

    pub fn compiled(schedule: &Schedule, compiler: &Compiler, cache: &Cache) -> Result<Self> {
        // SAFETY: the generated source runs nothing when it is loaded or unloaded. The compiler
        // and the cache are trusted, as `Options` says.
        let library = unsafe { cache.load_self_contained(compiler, &c::source(&schedule.passes)) }?;
        let routines = (0..schedule.passes.len()).map(|index| {
            // SAFETY: that is the function's type, and the library lives as long as the routine.
            Ok(Routine::Compiled(*unsafe { library.symbol::<Entry>(&c::entry_name(index)) }?))
        });
        Ok(Self { routines: routines.collect::<Result<_>>()?, _holds_the_routines: Some(library) })
    }
}
