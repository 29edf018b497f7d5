//! The store file: its format, and writers that die.

use std::fs;

use rankwise_transport::store::{FileStore, Store, StoreError};

use crate::support::*;

/// Made by: set greeting=hello, append ", world", add count 42, set gone, delete gone.
const SAMPLE: &[u8] = include_bytes!("samples/version-1.store");

fn open_bytes(bytes: &[u8]) -> (tempfile::NamedTempFile, Result<FileStore, StoreError>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let store = FileStore::open(&file);
    (file, store)
}

#[test]
fn version_1_is_read() {
    let (_file, store) = open_bytes(SAMPLE);
    let store = store.unwrap();
    assert_eq!(store.get("greeting").unwrap().unwrap(), b"hello, world");
    assert_eq!(store.add("count", 1).unwrap(), 43);
    assert_eq!(store.get("gone").unwrap(), None);
}

#[test]
fn a_new_file_is_closed_to_other_users() {
    use std::os::unix::fs::MetadataExt;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store");
    FileStore::open(&path).unwrap();
    assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
}

#[test]
fn a_write_cut_at_any_byte_is_undone() {
    let mut greetings = Vec::new();
    for length in 0..SAMPLE.len() {
        let (file, store) = open_bytes(&SAMPLE[..length]);
        store.unwrap().set("k", b"").unwrap();
        let reopened = FileStore::open(&file).unwrap();
        assert!(reopened.check(&["k"]).unwrap());
        greetings.push(reopened.get("greeting").unwrap());
    }
    greetings.dedup();
    assert_eq!(greetings, [None, Some(b"hello".to_vec()), Some(b"hello, world".to_vec())]);
}

#[test]
fn damage_other_versions_and_other_files_are_refused_and_left_alone() {
    // Bytes 20 to 35 are the file's random id.
    for (places, reason) in
        [(0..16, "other kind"), (16..20, "version"), (36..SAMPLE.len(), "damaged")]
    {
        for place in places {
            let mut bytes = SAMPLE.to_vec();
            bytes[place] ^= 0x40;
            let (file, store) = open_bytes(&bytes);
            assert_mentions(store.unwrap_err(), &[reason, file.path().to_str().unwrap()]);
            assert_eq!(fs::read(&file).unwrap(), bytes);
        }
    }
    assert_mentions(FileStore::open("/dev/null").unwrap_err(), &["not a regular file"]);
}

#[test]
fn a_file_that_is_replaced_is_read_afresh() {
    let (file, store) = open_bytes(SAMPLE);
    let store = store.unwrap();
    fs::remove_file(&file).unwrap();
    FileStore::open(&file).unwrap().set("new", &[0; 1000]).unwrap();
    assert_eq!((store.check(&["new"]).unwrap(), store.check(&["count"]).unwrap()), (true, false));
}

#[test]
fn processes_share_a_file_and_may_be_killed_while_writing() {
    const PIECE: usize = 9000;
    if is_child() {
        let store = FileStore::open(std::env::var("FILE").unwrap()).unwrap();
        for count in 1..=1000 {
            let turn = store.add("turn", 1).unwrap();
            store.append("pieces", &[turn as u8; PIECE]).unwrap();
            if count == 20 {
                report("writing");
            }
        }
        return;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writers = [(); 3].map(|()| Child::start(child_command().env("FILE", file.path())));
    writers.iter_mut().for_each(|writer| _ = writer.report());
    drop(writers);

    let store = FileStore::open(&file).unwrap();
    let (turns, pieces) = (store.add("turn", 0).unwrap(), store.get("pieces").unwrap().unwrap());
    assert!(pieces.chunks(PIECE).all(|piece| piece == [piece[0]; PIECE]));
    let unfinished = turns - (pieces.len() / PIECE) as i64;
    assert!(turns >= 60 && (0..=3).contains(&unfinished), "{turns} turns, {unfinished} unfinished");
}
