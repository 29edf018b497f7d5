//! Whether another user could slip code into a folder.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::{Error, Result, sys};

const GROUP_WRITES: u32 = 0o020;
const OTHERS_WRITE: u32 = 0o002;
pub(super) const STICKY: u32 = 0o1000;
/// The owner that root's folders seem to have from inside a user namespace.
const UNMAPPED_USER: u32 = 65_534;

pub(super) fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Whether only this user and root can write the file or folder, by its mode alone.
pub(super) fn is_private(metadata: &Metadata) -> bool {
    [0, user()].contains(&metadata.uid()) && metadata.mode() & (GROUP_WRITES | OTHERS_WRITE) == 0
}

/// Refuses a folder that another user owns or can write.
pub(super) fn check_folder(path: &Path, metadata: &Metadata) -> Result<()> {
    if [0, user()].contains(&metadata.uid()) && !others_can_write(path, metadata) {
        return Ok(());
    }
    Err(refusal(path, metadata))
}

/// Why a folder is not private.
pub(super) fn refusal(path: &Path, metadata: &Metadata) -> Error {
    let reason = match (metadata.uid(), metadata.mode() & 0o7777) {
        (owner, _) if ![0, user()].contains(&owner) => format!("it belongs to user {owner}"),
        (_, mode) => format!("other users can write it (mode {mode:o}); `chmod go-w` mends that"),
    };
    Error::UnsafeFolder { path: path.to_owned(), reason }
}

/// Refuses if another user could replace a folder of ours in `parent`, a path without links, or
/// any folder on the way to it. That matters where paths are handed to a compiler or the loader.
pub(super) fn check_route(parent: &Path) -> Result<()> {
    for path in parent.ancestors() {
        let metadata = fs::metadata(path).map_err(|error| Error::io("inspect", path, error))?;
        let exposed = metadata.mode() & STICKY == 0 && others_can_write(path, &metadata);
        if exposed || ![0, user(), UNMAPPED_USER].contains(&metadata.uid()) {
            return Err(refusal(path, &metadata));
        }
    }
    Ok(())
}

fn others_can_write(path: &Path, metadata: &Metadata) -> bool {
    let group_writes = metadata.mode() & GROUP_WRITES != 0;
    metadata.mode() & OTHERS_WRITE != 0
        || group_writes && (sys::has_access_list(path) || !is_own_group(metadata.gid()))
}

/// Many systems give each user a group of the same name, and let that group write by default.
fn is_own_group(group: u32) -> bool {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    user() != 0 && has_one_member(&read("/etc/group"), &read("/etc/passwd"), group, user())
}

fn has_one_member(groups: &str, users: &str, group: u32, user: u32) -> bool {
    fn rows(table: &str) -> impl Iterator<Item = [&str; 4]> {
        table.lines().filter_map(|line| line.split(':').collect::<Vec<_>>().first_chunk().copied())
    }
    let (group, user) = (group.to_string(), user.to_string());
    let Some([name, .., members]) = rows(groups).find(|row| row[2] == group) else { return false };
    let primary: Vec<_> =
        rows(users).filter(|row| row[3] == group).map(|row| (row[0], row[2])).collect();
    (members.is_empty() || members == name) && primary == [(name, user.as_str())]
}

#[cfg(test)]
mod tests {
    use super::has_one_member;

    #[test]
    fn only_a_users_own_group_counts_as_the_user() {
        let groups = "ann:x:1000:\nbob:x:1001:ann\nstaff:x:50:\ncy:x:1003:\n";
        let users = "ann:x:1000:1000::/:\nbob:x:1001:1001::/:\ndi:x:1002:50::/:\n\
                     cy:x:1003:1003::/:\ned:x:1004:1003::/:\n";
        assert!(has_one_member(groups, users, 1000, 1000));
        for (group, user) in [(1000, 1001), (1001, 1001), (50, 1002), (1003, 1003), (7, 1000)] {
            assert!(!has_one_member(groups, users, group, user), "{group} {user}");
        }
    }
}
