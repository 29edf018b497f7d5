//! The other end of `xtask/peers/tests/torch_store.py`.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use rankwise_transport::store::{Store, StoreServer, TcpStore};
use serde_json::json;

use crate::lines::{report, told_to_proceed};

const TIMEOUT: Duration = Duration::from_secs(120);
const LARGE: usize = 3_000_000;

fn on_loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

pub fn server() -> Result<()> {
    let server = StoreServer::bind(on_loopback(0))?;
    let store = TcpStore::connect(&server.local_addr().into(), TIMEOUT)?;
    store.set("from-rust", &[0, 255])?;
    report(json!({"port": server.local_addr().port()}))?;
    told_to_proceed()?;
    assert_eq!(store.get("text")?, Some(b"c".into()));
    assert_eq!(store.add("counter", 1)?, -1);
    Ok(())
}

pub fn client(port: u16) -> Result<()> {
    let store = TcpStore::connect(&on_loopback(port).into(), TIMEOUT)?;
    assert_eq!(store.get("absent")?, None);
    store.set("empty", b"")?;
    assert_eq!(store.get("empty")?, Some(Vec::new()));
    store.set("text", b"a")?;
    store.append("text", b"b")?;
    assert_eq!(store.compare_set("text", b"other", b"c")?, b"ab");
    assert_eq!(store.compare_set("text", b"ab", b"c")?, b"c");
    assert_eq!(store.compare_set("absent", b"x", b"y")?, b"x");
    assert_eq!((store.add("counter", 5)?, store.add("counter", -7)?), (5, -2));
    store.set("large", &vec![b'x'; LARGE])?;
    assert!(store.get("large")? == Some(vec![b'x'; LARGE]));
    assert!(store.check(&["empty", "large"])? && !store.check(&["empty", "absent"])?);
    assert_eq!((store.delete("empty")?, store.delete("empty")?), (true, false));
    assert!(!store.wait(&["absent"], Duration::from_millis(100))?);

    store.set("asked", b"")?;
    assert!(store.wait(&["answer"], TIMEOUT)?);
    assert_eq!(store.get("answer")?, Some(b"from-torch".into()));
    Ok(())
}
