//! The dependency graph, as `cargo metadata` resolves it.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{cargo, output};

pub struct Graph {
    pub packages: Vec<Package>,
}

pub struct Package {
    pub name: String,
    /// Where it lies in the workspace; `None` for an outside package.
    pub folder: Option<String>,
    /// Indices into [`Graph::packages`].
    pub dependencies: Vec<usize>,
}

impl Graph {
    pub fn load(root: &Path) -> Result<Self> {
        let version = output(cargo().arg("-vV"))?;
        let host = version.lines().find_map(|line| line.strip_prefix("host: "));
        let json = output(
            cargo()
                .current_dir(root)
                .args(["metadata", "--format-version=1", "--all-features", "--locked"])
                // Or cargo would download every other platform's packages.
                .args(["--filter-platform", host.context("`cargo -vV` names no host")?]),
        )?;
        Self::parse(&serde_json::from_str(&json)?).context("unexpected output of `cargo metadata`")
    }

    fn parse(metadata: &Value) -> Option<Self> {
        let root = metadata["workspace_root"].as_str()?;
        let members = metadata["workspace_members"].as_array()?;
        let mut index_of = HashMap::new();
        let mut packages = Vec::new();
        for package in metadata["packages"].as_array()? {
            let folder = Path::new(package["manifest_path"].as_str()?).parent()?;
            let folder = folder.strip_prefix(root).unwrap_or(folder).display().to_string();
            index_of.insert(package["id"].as_str()?, packages.len());
            packages.push(Package {
                name: package["name"].as_str()?.to_owned(),
                folder: members.contains(&package["id"]).then_some(folder),
                dependencies: Vec::new(),
            });
        }
        let index = |id: &Value| index_of.get(id.as_str()?).copied();
        for node in metadata["resolve"]["nodes"].as_array()? {
            packages[index(&node["id"])?].dependencies =
                node["dependencies"].as_array()?.iter().map(index).collect::<Option<_>>()?;
        }
        Some(Self { packages })
    }
}
