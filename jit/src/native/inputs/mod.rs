//! What a build depended on besides its source and flags: each file that it read, and each place
//! where a new file would have been read instead.
//!
//! A library's entry in the cache starts with these inputs. Each is a path, a description of its
//! contents and a stamp of its inode, each ended by a NUL. One more NUL and the library follow.

mod search;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

pub(super) use search::{Report, searched};

use super::Key;

/// Part of the key of an entry that starts with a list of inputs.
pub(super) const FORMAT: &str = "inputs 1";
/// A file's times may be this coarse, or its server's clock this far behind.
const SLACK: Duration = Duration::from_secs(2);
/// A larger program or system library is known by its size and time, as the compiler is.
const LARGE_BYTES: u64 = 256 << 10;
const SYSTEM_FOLDERS: [&str; 4] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64"];
const ABSENT: &str = "absent";

#[derive(Debug, Default)]
pub(super) struct Inputs(Vec<Input>);

#[derive(Debug)]
struct Input {
    path: PathBuf,
    /// The same on any host that has the same there.
    content: String,
    /// While this holds, the file need not be read. It is `None` for one that had changed so
    /// shortly before the build that another change might leave no trace in its times.
    stamp: Option<String>,
}

impl Inputs {
    /// What is at these paths, after a build that began at `start`.
    pub(super) fn observe(paths: BTreeSet<PathBuf>, start: SystemTime) -> Self {
        let since_epoch = start.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let settled = since_epoch.saturating_sub(SLACK).as_secs() as i64;
        let inputs = paths.into_iter().map(|path| {
            // In this order, a change in between shows in the times.
            let content = content(&path);
            let stamp = match fs::metadata(&path) {
                Ok(file) if file.is_file() => {
                    (content != ABSENT && file.ctime() < settled).then(|| stamp(&file))
                }
                _ => Some(String::new()),
            };
            Input { path, content, stamp }
        });
        Self(inputs.collect())
    }

    /// Whether the files' times prove that the build read them as they were observed.
    pub(super) fn are_settled(&self) -> bool {
        self.0.iter().all(|input| input.stamp.is_some())
    }

    pub(super) fn agree_with(&self, other: &Self) -> bool {
        let same = |(a, b): (&Input, &Input)| a.path == b.path && a.content == b.content;
        self.0.len() == other.0.len() && self.0.iter().zip(&other.0).all(same)
    }

    /// Whether a build would find all as it was.
    pub(super) fn are_current(&self) -> bool {
        self.0.iter().all(|input| match fs::metadata(&input.path) {
            Err(_) => input.content == ABSENT,
            Ok(file) => input.stamp == Some(stamp(&file)) || input.content == content(&input.path),
        })
    }

    /// The path, content and stamp of each input, each ended by a NUL; one more NUL; and `image`.
    pub(super) fn encode(&self, image: &[u8]) -> Vec<u8> {
        let fields = self.0.iter().flat_map(|Input { path, content, stamp }| {
            let stamp = stamp.as_deref().unwrap_or_default();
            [path.as_os_str().as_bytes(), content.as_bytes(), stamp.as_bytes()]
        });
        Vec::from_iter(fields.chain([b"", image])).join(&0)
    }

    pub(super) fn decode(mut bytes: &[u8]) -> Option<(Self, &[u8])> {
        let mut field = || {
            let (field, rest) = bytes.split_at(bytes.iter().position(|&byte| byte == 0)?);
            bytes = &rest[1..];
            Some(field)
        };
        let mut inputs = Vec::new();
        while let path @ [_, ..] = field()? {
            let mut text = || String::from_utf8(field()?.to_vec()).ok();
            let (content, stamp) = (text()?, text()?);
            inputs.push(Input {
                path: OsStr::from_bytes(path).into(),
                content,
                stamp: Some(stamp),
            });
        }
        Some((Self(inputs), bytes))
    }
}

/// It includes the time of the inode's last change, which `cp -p` and `touch` can't set back.
fn stamp(file: &Metadata) -> String {
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    format!("{} {} {} {times:?}", file.dev(), file.ino(), file.len())
}

fn content(path: &Path) -> String {
    let Ok(file) = fs::metadata(path) else { return ABSENT.into() };
    let is_installed =
        file.mode() & 0o111 != 0 || SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder));
    if !file.is_file() {
        "no file".into()
    } else if file.len() > LARGE_BYTES && is_installed {
        format!("{} {}.{:09}", file.len(), file.mtime(), file.mtime_nsec())
    } else {
        fs::read(path).map_or("unreadable".into(), |it| Key::new("file").with(it).to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn observe(path: &Path, start: SystemTime) -> Inputs {
        Inputs::observe([path.to_owned()].into(), start)
    }

    #[test]
    fn a_change_shows_though_size_and_time_are_put_back_and_a_copy_is_no_change() {
        let folder = tempfile::tempdir().unwrap();
        let (path, copy) = (folder.path().join("a.h"), folder.path().join("copy"));
        let replace = |text| {
            fs::write(&copy, text).unwrap();
            fs::File::open(&copy).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
            fs::rename(&copy, &path).unwrap();
        };
        let before = SystemTime::now();
        replace("one");
        assert!(!observe(&path, before).are_settled());
        let inputs = observe(&path, SystemTime::now() + 10 * SLACK);
        assert!(inputs.are_settled() && inputs.are_current());
        replace("two");
        assert!(!inputs.are_current());
        replace("one");
        assert!(inputs.are_current());
    }

    #[test]
    fn format_1_is_read_and_written() {
        let sample = b"/no/such.h\0absent\0\0/\0no file\0\0\0the\0image";
        let (inputs, image) = Inputs::decode(sample).unwrap();
        assert!(inputs.are_current() && image == b"the\0image");
        assert_eq!(inputs.encode(image), sample);
        assert!(
            (0..sample.len() - image.len()).all(|end| Inputs::decode(&sample[..end]).is_none())
        );
    }
}
