//! A model and its weight files as one run of bytes, which ONNX itself limits to 2 GiB.
//!
//! [`MAGIC`] and [`VERSION`] are followed by a Protocol Buffers message. Field 1 is the model. For
//! each weight file, field 2 is its name, and the field 3 after it is its contents. A model with no
//! weight files is held as its own bytes. `tests/onnx/samples/version-1.bundle` is a sample.

use std::collections::BTreeSet;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use tempfile::{Builder, TempDir};

use super::protobuf::Value::Bytes;
use super::protobuf::{fields, put_bytes, text};
use super::{external, invalid};
use crate::Result;

/// No Protocol Buffers message begins with a zero.
const MAGIC: &[u8] = b"\0rankwise onnx bundle ";
const VERSION: &[u8] = b"1\n";
const MODEL: u64 = 1;
const FILE_NAME: u64 = 2;
const FILE: u64 = 3;

pub(crate) fn is_bundle(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC)
}

pub(crate) fn pack(model: &[u8], path: &Path, locations: &BTreeSet<String>) -> Result<Vec<u8>> {
    let mut bundle = [MAGIC, VERSION].concat();
    put_bytes(&mut bundle, MODEL, model);
    for location in locations {
        let file = external::resolve(path, location)?;
        let weights = fs::read(&file).map_err(|error| invalid(format!("{file:?}: {error}")))?;
        put_bytes(&mut bundle, FILE_NAME, location.as_bytes());
        put_bytes(&mut bundle, FILE, &weights);
    }
    Ok(bundle)
}

/// Writes the files into a temporary folder, and returns it with the model's path.
pub(crate) fn unpack(bundle: &[u8]) -> Result<(TempDir, PathBuf)> {
    let body = bundle.strip_prefix(MAGIC).and_then(|rest| rest.strip_prefix(VERSION));
    let body = body.ok_or_else(|| invalid("its bundle is not of version 1"))?;
    let unwritable = |error: io::Error| {
        invalid(format!("cannot unpack its weights into {:?}: {error}", std::env::temp_dir()))
    };
    let private = Permissions::from_mode(0o700);
    let folder = Builder::new().permissions(private).tempdir().map_err(unwritable)?;
    let model = folder.path().join(".rankwise-model.onnx");
    let write = |path: &Path, bytes| {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(path, bytes)
    };
    let mut next = None;
    fields(body, |number, value| match (number, value, next.take()) {
        (MODEL, Bytes(bytes), None) => write(&model, bytes).map_err(unwritable),
        (FILE_NAME, Bytes(name), None) => {
            next = Some(folder.path().join(external::check_name(&text(name)?)?));
            Ok(())
        }
        (FILE, Bytes(bytes), Some(path)) => write(&path, bytes).map_err(unwritable),
        _ => Err(invalid("its bundle is damaged")),
    })?;
    Ok((folder, model))
}
