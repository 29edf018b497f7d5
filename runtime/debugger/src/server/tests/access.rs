//! Who may drive the debugger.

use super::support::{Page, block_on};
use crate::proto::{Heartbeat, Metadata};
use crate::server::{Error, Options, Server};

const TOKEN: &str = "0123456789abcdef";

fn status(page: Page, headers: &str) -> u16 {
    page.send(
        &format!("POST /api/state HTTP/1.1\r\nContent-Type: application/json\r\n{headers}"),
        "{}",
    )
    .0
}

#[test]
fn only_the_page_itself_is_answered() {
    let page = Page::start();
    let bearer = format!("Authorization: Bearer {}", page.token);
    for (headers, expected) in [
        ("Host: localhost:9000\r\nOrigin: http://localhost:9000", 200),
        ("Host: [::1]:9000", 200),
        ("Host: 127.0.0.1:9000\r\nOrigin: http://127.0.0.1:9001", 403),
        ("Host: localhost\r\nOrigin: http://site.example", 403),
        ("Host: localhost\r\nOrigin: null", 403),
    ] {
        assert_eq!(status(page, &format!("{headers}\r\n{bearer}")), expected, "{headers}");
        assert_eq!(status(page, headers), expected.max(401), "{headers}");
    }
    let form = "POST /api/state HTTP/1.1\r\nHost: localhost\r\nContent-Type: text/plain";
    assert_eq!(page.send(&format!("{form}\r\n{bearer}"), "{}").0, 400);
    assert_eq!(page.send(&format!("GET /api/state HTTP/1.1\r\n{bearer}"), "").0, 400);
    assert_eq!(page.send("GET /../Cargo.toml HTTP/1.1\r\nHost: localhost", "").0, 404);
    let (status, head, body) = page.send("GET / HTTP/1.1\r\nHost: localhost", "");
    assert!(status == 200 && body.starts_with(b"<!doctype html>"));
    assert!(head.contains("default-src 'none'") && head.contains("frame-ancestors 'none'"));
}

#[test]
fn a_token_is_asked_of_the_page_and_of_jobs() {
    let page = Page::with(Options { token: Some(TOKEN.into()), ..Options::default() });
    assert_eq!(status(page, "Host: localhost"), 401);
    assert_eq!(status(page, "Host: localhost\r\nAuthorization: Bearer 0123456789abcdeg"), 401);
    assert_eq!(status(page, &format!("Host: node7:80\r\nAuthorization: Bearer {TOKEN}")), 200);
    let refusal = block_on(page.connect(None).client.send_metadata(Metadata::default()));
    assert_eq!(refusal.unwrap_err().code(), tonic::Code::Unauthenticated);
    let refusal = page.try_connect(Some("another")).err().unwrap();
    assert!(refusal.contains("does not have the token"), "{refusal}");
    assert_eq!(page.connect(Some(TOKEN)).hello("", 0, 1).reason, "");
}

#[test]
fn a_weak_token_is_refused_and_none_is_printed() {
    let options = Options { token: Some("hunter2".into()), ..Options::default() };
    assert!(matches!(Server::bind(&options), Err(Error::Token)));
    assert!(!format!("{options:?}").contains("hunter2"));
}

#[test]
fn each_server_makes_its_own_token_and_only_on_loopback_may_jobs_do_without() {
    let [first, second] = [Page::start().token, Page::start().token];
    assert!(first.len() == 32 && first != second);
    let admits = |address: &str| {
        Options { address: address.parse().unwrap(), ..Options::default() }.admits_own_user()
    };
    assert_eq!(["127.0.0.2", "0.0.0.0", "::"].map(admits), [true, false, false]);
}

#[test]
fn a_stale_token_does_not_keep_out_a_job_that_needs_none() {
    let page = Page::start();
    assert_eq!(page.connect(Some(TOKEN)).hello("", 0, 1).reason, "");
    assert_eq!(page.state()["refusals"], serde_json::json!([]));
}

#[test]
fn the_page_stays_on_loopback_unless_it_is_given_an_address() {
    let page_ip = |address: &str, http_address: Option<&str>| {
        let (address, http_address) = (address.parse(), http_address.map(|it| it.parse().unwrap()));
        Options { address: address.unwrap(), http_address, ..Options::default() }
            .page_ip()
            .to_string()
    };
    for address in ["0.0.0.0", "::", "192.0.2.1"] {
        assert_eq!(page_ip(address, None), "127.0.0.1");
    }
    assert_eq!(page_ip("::1", None), "::1");
    assert_eq!(page_ip("::1", Some("0.0.0.0")), "0.0.0.0");
}

/// `cargo xtask interop debugger-users` runs these.
mod users {
    use std::thread;

    use rankwise_harness::Relay;
    use rustix::process::Uid;

    use super::*;

    const ANN: u32 = 61_001;
    const BOB: u32 = 61_002;

    /// On Linux each thread has its own user, which the threads that it starts inherit.
    fn as_user<T: Send>(user: u32, work: impl FnOnce() -> T + Send) -> T {
        let work = || {
            rustix::thread::set_thread_uid(Uid::from_raw(user)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(work).join().unwrap())
    }

    /// Why a job of this user can't attach, if it can't.
    fn refusal(user: u32, page: Page, token: Option<&str>) -> Option<String> {
        let attach = || {
            let beat = Heartbeat { period: 5, message: String::new() };
            let reply = block_on(page.try_connect(token)?.send_heartbeat(beat));
            reply.map_err(|status| status.message().to_owned())
        };
        as_user(user, attach).err()
    }

    #[test]
    #[ignore = "needs root, to be two users"]
    fn another_user_needs_the_token_on_both_ports() {
        // Jobs trust root's server, so here it is the server that refuses.
        let page = Page::start();
        assert_eq!(refusal(0, page, None), None);
        assert!(refusal(BOB, page, None).unwrap().starts_with("set RANKWISE_DEBUGGER_TOKEN"));
        assert!(refusal(BOB, page, Some(TOKEN)).unwrap().contains("does not have the token"));
        assert_eq!(refusal(BOB, page, Some(page.token)), None);
        assert_eq!(as_user(BOB, || status(page, "Host: localhost")), 401);
    }

    #[test]
    #[ignore = "needs root, to be two users"]
    fn a_job_attaches_to_another_users_server_only_if_that_has_its_token() {
        let page = as_user(ANN, Page::start);
        assert_eq!(refusal(ANN, page, None), None);
        for user in [BOB, 0] {
            assert!(refusal(user, page, None).unwrap().contains("another user, with id 61001"));
            assert!(refusal(user, page, Some(TOKEN)).unwrap().contains("does not have the token"));
            assert_eq!(refusal(user, page, Some(page.token)), None);
        }
    }

    #[test]
    #[ignore = "needs root, to be two users"]
    fn a_job_goes_through_another_users_relay_only_if_it_encrypts() {
        let page = as_user(ANN, Page::start);
        let relay = as_user(BOB, || Relay::to(page.jobs));
        let page = Page { jobs: relay.address, ..page };
        assert_eq!(refusal(ANN, page, Some(page.token)), None);
        assert!(!relay.has_shown(b"HTTP/2"));
        assert!(refusal(ANN, page, None).unwrap().contains("another user, with id 61002"));
    }
}
