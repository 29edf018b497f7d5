//! The JIT's cache, as the environment sets it up.

use std::time::Instant;

use anyhow::Result;
use rankwise_jit::native::{self, Cache, Compiler, Language};
use serde_json::{Value, json};

/// Reports what a kernel that returns `value` returned, or why it could not be had.
pub fn load(value: i32) -> Result<()> {
    crate::lines::report(call(value).unwrap_or_else(|error| json!({"error": error.to_string()})))
}

#[allow(unsafe_code)]
fn call(value: i32) -> native::Result<Value> {
    let start = Instant::now();
    let (cache, compiler) = (Cache::from_env()?, Compiler::from_env(Language::C)?.freestanding());
    // SAFETY: the source runs nothing when it is loaded.
    let library = unsafe { cache.load(&compiler, &format!("int f(void) {{ return {value}; }}"))? };
    // SAFETY: that is the type in the source.
    let result = unsafe { library.symbol::<extern "C" fn() -> i32>("f")? }();
    let (stats, millis) = (cache.stats(), start.elapsed().as_secs_f64() * 1e3);
    let outcome = match (stats.hits, stats.failed_stores) {
        (1, _) => "hit",
        (_, 0) => "stored",
        _ => "not stored",
    };
    Ok(json!({"result": result, "outcome": outcome, "millis": millis}))
}
