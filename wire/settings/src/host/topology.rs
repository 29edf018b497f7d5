//! Which CPUs share a core, a cache or a NUMA node, as sysfs tells. What it leaves out counts as shared,
//! except for a core.

use std::fs;
use std::path::Path;

use super::cores::{allowed_cores, core_quota};

const SYSFS: &str = "/sys";

/// The CPUs of one NUMA node that share a last-level cache. Neighbours sort next to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Domain {
    /// The node's number.
    pub node: usize,
    /// The lowest number among the cache's CPUs.
    pub cache: usize,
}

/// Where a rank is to be pinned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    /// The CPUs' numbers.
    pub cpus: Vec<usize>,
    /// How many threads it should compute on: one for each physical core, within the cgroup's quota.
    pub threads: usize,
}

/// The domain to which this thread is confined, or `None` if its CPUs span several.
pub fn domain() -> Option<Domain> {
    domain_of(Path::new(SYSFS), &allowed_cores())
}

/// Divides this thread's CPUs equally among `ranks`, so that neighbouring ranks share a cache.
///
/// Ranks get whole cores while there are enough, and then single hardware threads. Beyond that each
/// gets a whole [`Domain`], in which the kernel balances them.
pub fn shares(ranks: usize) -> Vec<Share> {
    divide(Path::new(SYSFS), &allowed_cores(), core_quota(), ranks)
}

/// Sorts in the order of the topology.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cpu {
    domain: Domain,
    /// The lowest number among its SMT siblings.
    core: usize,
    number: usize,
}

impl Cpu {
    fn read(sysfs: &Path, number: usize) -> Self {
        let folder = sysfs.join(format!("devices/system/cpu/cpu{number}"));
        let node = numbered(&folder, "node").min().unwrap_or(0);
        let caches = numbered(&folder.join("cache"), "index").filter_map(|index| {
            let read = |file| first_number(&folder.join(format!("cache/index{index}/{file}")));
            Some((read("level")?, read("shared_cpu_list")?))
        });
        let socket = || first_number(&folder.join("topology/core_siblings_list"));
        let cache = caches.max().map(|(_, first)| first).or_else(socket).unwrap_or(0);
        let core = first_number(&folder.join("topology/thread_siblings_list")).unwrap_or(number);
        Self { domain: Domain { node, cache }, core, number }
    }
}

/// The numbers of a folder's entries such as `node3`.
fn numbered(folder: &Path, prefix: &'static str) -> impl Iterator<Item = usize> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(move |entry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok())
}

/// Of a list such as `8-15,72-79`.
fn first_number(file: &Path) -> Option<usize> {
    fs::read_to_string(file).ok()?.trim().split([',', '-']).next()?.parse().ok()
}

fn domain_of(sysfs: &Path, allowed: &[usize]) -> Option<Domain> {
    let mut domains = allowed.iter().map(|&number| Cpu::read(sysfs, number).domain);
    domains.next().filter(|first| domains.all(|other| other == *first))
}

fn divide(sysfs: &Path, allowed: &[usize], quota: Option<usize>, ranks: usize) -> Vec<Share> {
    if allowed.is_empty() {
        return Vec::new();
    }
    let mut cpus = Vec::from_iter(allowed.iter().map(|&number| Cpu::read(sysfs, number)));
    cpus.sort_unstable();
    let cores = Vec::from_iter(cpus.chunk_by(|a, b| a.core == b.core));
    let numbers = |cpus: &[Cpu]| Vec::from_iter(cpus.iter().map(|cpu| cpu.number));
    let share = |rank: usize| {
        // What is left over lies between the shares, so that they spread over all the domains.
        let part = |len: usize| rank * len / ranks..rank * len / ranks + len / ranks;
        if ranks <= cores.len() {
            let own = &cores[part(cores.len())];
            let threads = quota.map_or(own.len(), |quota| (quota / ranks).clamp(1, own.len()));
            return Share { cpus: numbers(&own.concat()), threads };
        }
        let own = part(cpus.len());
        if !own.is_empty() {
            return Share { cpus: numbers(&cpus[own]), threads: 1 };
        }
        let near = cpus.iter().filter(|cpu| cpu.domain == cpus[own.start].domain);
        Share { cpus: near.map(|cpu| cpu.number).collect(), threads: 1 }
    };
    (0..ranks).map(share).collect()
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    const ALL: [usize; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

    /// 2 nodes of 2 caches of 2 cores. Even cores are on node 0, and CPU `n + 8` is the sibling of `n`.
    fn server() -> TempDir {
        let sysfs = tempfile::tempdir().unwrap();
        for cpu in ALL {
            let (core, folder) = (cpu % 8, sysfs.path().join("devices/system/cpu"));
            let siblings = format!("{core},{}\n", core + 8);
            let cache = [0, 2, 8, 10].map(|step| (core / 4 * 4 + core % 2 + step).to_string());
            for (file, text) in [
                (&*format!("node{}/cpulist", core % 2), ""),
                ("topology/thread_siblings_list", &siblings),
                ("cache/index2/level", "2\n"),
                ("cache/index2/shared_cpu_list", &siblings),
                ("cache/index3/level", "3\n"),
                ("cache/index3/shared_cpu_list", &cache.join(",")),
            ] {
                let path = folder.join(format!("cpu{cpu}/{file}"));
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, text).unwrap();
            }
        }
        sysfs
    }

    fn cpus(sysfs: &TempDir, allowed: &[usize], ranks: usize) -> Vec<Vec<usize>> {
        divide(sysfs.path(), allowed, None, ranks).into_iter().map(|share| share.cpus).collect()
    }

    #[test]
    fn shares_follow_nodes_then_caches_then_cores() {
        let sysfs = server();
        let nodes = [[0, 8, 2, 10, 4, 12, 6, 14], [1, 9, 3, 11, 5, 13, 7, 15]];
        assert_eq!(cpus(&sysfs, &ALL, 2), nodes);
        for ranks in [4, 8, 16] {
            let expected = Vec::from_iter(nodes.as_flattened().chunks(16 / ranks));
            assert_eq!(cpus(&sysfs, &ALL, ranks), expected);
        }
        let spread = [[0, 8], [2, 10], [4, 12], [1, 9], [3, 11], [5, 13]];
        assert_eq!(cpus(&sysfs, &ALL, 6), spread, "whole cores, and three ranks on each node");
        assert_eq!(cpus(&sysfs, &[1, 2, 3, 4], 2), [[2, 4], [1, 3]], "under taskset");
    }

    #[test]
    fn more_ranks_than_cpus_get_a_cache_each() {
        let caches = [[0, 8, 2, 10], [4, 12, 6, 14], [1, 9, 3, 11], [5, 13, 7, 15]];
        assert_eq!(cpus(&server(), &ALL, 20), caches.map(|cache| [cache; 5]).as_flattened());
    }

    #[test]
    fn threads_are_physical_cores_within_the_quota() {
        let sysfs = server();
        let threads = |(quota, ranks)| divide(sysfs.path(), &ALL, quota, ranks)[0].threads;
        let cases = [(None, 1), (None, 2), (Some(5), 2), (Some(1), 2), (Some(99), 2), (None, 40)];
        assert_eq!(cases.map(threads), [8, 4, 2, 1, 4, 1]);
    }

    #[test]
    fn a_domain_is_one_cache_of_one_node() {
        let sysfs = server();
        let of = |cpus: &[usize]| domain_of(sysfs.path(), cpus).map(|it| (it.node, it.cache));
        assert_eq!(of(&[7, 13]), Some((1, 5)));
        assert_eq!([of(&[0, 4]), of(&[0, 1]), of(&[])], [None; 3]);
    }

    #[test]
    fn without_sysfs_the_host_is_flat() {
        let empty = tempfile::tempdir().unwrap();
        assert_eq!(cpus(&empty, &[2, 3, 4, 5], 2), [[2, 3], [4, 5]]);
        assert_eq!(domain_of(empty.path(), &ALL), Some(Domain { node: 0, cache: 0 }));
    }
}
