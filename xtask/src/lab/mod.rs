//! What `interop` and `bench` both need: outside programs, our own, and hosts to run them on.

pub mod backend;
pub mod guest;
pub mod job;
pub mod mpi;
mod needs;
pub mod network;
pub mod onnx;
pub mod peers;
mod programs;
pub mod sandbox;

use anyhow::Result;

pub use self::needs::{Need, WITH_MINILM, obstacle};
pub use self::programs::{Lab, build, executables, peer_source, test_command};

/// The items that `wanted` names, or all if it is empty. `torch` also names `torch-job`.
pub fn select<'a, T>(
    all: &'a [T],
    name_of: fn(&T) -> &'static str,
    wanted: &[String],
) -> Result<Vec<&'a T>> {
    let matches = |item: &T, wanted: &String| {
        let rest = name_of(item).strip_prefix(wanted.as_str());
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
    };
    if let Some(unknown) = wanted.iter().find(|name| !all.iter().any(|item| matches(item, name))) {
        let names: Vec<_> = all.iter().map(name_of).collect();
        anyhow::bail!("nothing is named {unknown:?}; choose from {}", names.join(", "));
    }
    let is_wanted = |item: &&T| wanted.is_empty() || wanted.iter().any(|name| matches(item, name));
    Ok(all.iter().filter(is_wanted).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_selects_itself_and_its_family() {
        let all = ["torch-job", "torch-store", "torchrun"];
        let chosen = |name: &str| select(&all, |name| name, &[name.into()]);
        assert_eq!(chosen("torch").unwrap(), [&"torch-job", &"torch-store"]);
        assert_eq!(chosen("torchrun").unwrap(), [&"torchrun"]);
        assert!(chosen("tor").unwrap_err().to_string().contains("choose from torch-job, "));
    }
}
