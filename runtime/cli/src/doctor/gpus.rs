//! The GPUs and NVIDIA's libraries that a rank finds.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gpus {
    /// For the report: a name and what was found, or why nothing was.
    pub lines: Vec<(String, String)>,
    /// If there is a GPU: what is wrong with each library that can't be used.
    pub problems: Vec<String>,
}

impl Gpus {
    fn none(why: impl std::fmt::Display) -> Self {
        Self { lines: vec![("gpu".into(), format!("none: {why}"))], problems: Vec::new() }
    }

    #[cfg(not(feature = "cuda"))]
    pub fn find() -> Self {
        Self::none("this build has no CUDA support (the feature `cuda`)")
    }

    #[cfg(feature = "cuda")]
    pub fn find() -> Self {
        use rankwise_devices::cuda::{Card, Library, driver_version};

        let found =
            Card::all().and_then(|cards| Ok((cards, Library::driver()?, driver_version()?)));
        let (cards, driver, (major, minor)) = match found {
            Ok(([], ..)) => return Self::none("the CUDA driver shows no device"),
            Ok(found) => found,
            Err(error) => return Self::none(error),
        };
        let mut gpus = Self::default();
        let mut say = |name: &str, text| gpus.lines.push((name.into(), text));
        for card in cards {
            let (id, name, (major, minor)) = (card.id(), card.name(), card.compute_capability());
            let gibibytes = card.memory_bytes() as f64 / f64::from(1 << 30);
            say("gpu", format!("{id}: {name}, sm_{major}{minor}, {gibibytes:.1} GiB"));
        }
        say("driver", format!("for CUDA {major}.{minor}, {}", driver.path().display()));
        let libraries = [
            ("nvrtc", Library::nvrtc(), "no kernel can run on a GPU"),
            ("cublas", Library::cublas(), "no matrix product can run on a GPU"),
            ("nccl", Library::nccl(), "collectives on GPUs go through host memory"),
        ];
        for (name, library, loss) in libraries {
            say(name, library.as_ref().map_or("none".into(), |it| it.path().display().to_string()));
            gpus.problems.extend(library.err().map(|error| format!("{loss} ({error})")));
        }
        gpus
    }
}
