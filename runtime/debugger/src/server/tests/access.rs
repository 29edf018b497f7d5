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
    for token in [None, Some("another")] {
        let refusal = block_on(page.connect(token).client.send_metadata(Metadata::default()));
        assert_eq!(refusal.unwrap_err().code(), tonic::Code::Unauthenticated);
    }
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

/// `cargo xtask interop debugger-users` runs these.
mod users {
    use std::net::{TcpListener, TcpStream};
    use std::{io, thread};

    use rustix::process::Uid;

    use super::*;
    use crate::client::protocol::connection::connect;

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
            let client = block_on(connect(&page.jobs.to_string(), token));
            let beat = Heartbeat { period: 5, message: String::new() };
            let reply = block_on(client.map_err(|it| it.to_string())?.send_heartbeat(beat));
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
        for token in [None, Some(TOKEN)] {
            assert!(refusal(BOB, page, token).unwrap().starts_with("set RANKWISE_DEBUGGER_TOKEN"));
        }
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
    fn another_users_relay_cannot_borrow_the_servers_proof() {
        let page = as_user(ANN, Page::start);
        let jobs = as_user(BOB, || {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let address = listener.local_addr().unwrap();
            thread::spawn(move || {
                let (job, server) =
                    (listener.accept().unwrap().0, TcpStream::connect(page.jobs).unwrap());
                thread::scope(|scope| {
                    scope.spawn(|| io::copy(&mut &job, &mut &server));
                    io::copy(&mut &server, &mut &job)
                })
            });
            address
        });
        let reason = refusal(ANN, Page { jobs, ..page }, Some(page.token)).unwrap();
        assert_eq!(reason, "it is a relay of another user, with id 61002");
    }
}
