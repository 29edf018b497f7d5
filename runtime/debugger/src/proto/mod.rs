//! The messages and calls of `proto/*.proto`, for `client::protocol` and `server::protocol` alone.
//!
//! The code is checked in, so that a build needs no protobuf compiler. After changing those files,
//! run this module's test: it writes the code afresh, and fails once.

#[allow(dead_code, clippy::all)]
#[rustfmt::skip]
mod generated;

pub(crate) use generated::*;

use crate::model::{Name, Point};

impl From<Position> for Point {
    fn from(Position { step, order }: Position) -> Self {
        Self { step, order }
    }
}

impl From<Point> for Position {
    fn from(Point { step, order }: Point) -> Self {
        Self { step, order }
    }
}

impl From<&Name> for TensorProto {
    fn from(Name { node, slot }: &Name) -> Self {
        Self { node_name: Some(node.clone()), slot: Some(slot.to_string()), ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    #[test]
    fn the_generated_code_is_up_to_date() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let files = protox::compile(["debug_grpc.proto"], [root.join("proto")]).unwrap();
        let folder = tempfile::tempdir().unwrap();
        tonic_prost_build::configure()
            .build_transport(false)
            .bytes(".")
            .server_mod_attribute(".", "#[cfg(any(test, feature = \"server\"))]")
            .out_dir(&folder)
            .compile_fds(files)
            .unwrap();
        let fresh = fs::read_to_string(folder.path().join("debugger.rs")).unwrap();
        if fresh != include_str!("generated.rs") {
            fs::write(root.join("src/proto/generated.rs"), fresh).unwrap();
            panic!("src/proto/generated.rs was out of date, and has been written again");
        }
    }
}
