//! `rankwise debug`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use crate::support::{Running, finish, rankwise};

const FREE_PORTS: &str = "debug --port 0 --http-port 0";

#[test]
fn it_prints_where_it_listens_and_serves_its_page_from_any_folder() {
    let debugger = Running::start(&mut rankwise(FREE_PORTS));
    debugger.wait_for("stdout", "\n", 2);
    let printed = debugger.read("stdout");
    let (page, jobs) = printed.trim().split_once("\njobs: RANKWISE_DEBUGGER=").unwrap();
    let (page, token) = page.split_once("/#token=").unwrap();
    assert_eq!(token.len(), 32);
    assert!(jobs.starts_with("127.0.0.1:") && TcpStream::connect(jobs).is_ok());
    let mut stream = TcpStream::connect(page.strip_prefix("page: http://").unwrap()).unwrap();
    stream.write_all(b"GET / HTTP/1.0\r\nHost: localhost\r\n\r\n").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    assert!(response.contains("<title>rankwise debug</title>"), "{response}");
}

#[test]
fn its_token_is_in_the_link_and_in_the_jobs_variables() {
    let variable = "RANKWISE_DEBUGGER_TOKEN";
    let debugger = Running::start(rankwise(FREE_PORTS).env(variable, "0123456789abcdef"));
    debugger.wait_for("stdout", "/#token=0123456789abcdef\n", 1);
    debugger.wait_for("stdout", " RANKWISE_DEBUGGER_TOKEN=0123456789abcdef\n", 1);
    finish(rankwise(FREE_PORTS).env(variable, "short")).exits(2).complains("16 to 256 letters");
}

#[test]
fn the_page_can_have_an_address_of_its_own() {
    let debugger = Running::start(&mut rankwise(&format!("{FREE_PORTS} --http-address 127.0.0.2")));
    debugger.wait_for("stdout", "page: http://127.0.0.2:", 1);
    debugger.wait_for("stdout", "jobs: RANKWISE_DEBUGGER=127.0.0.1:", 1);
}

#[test]
fn a_port_in_use_names_its_option() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    finish(&mut rankwise(&format!("debug --port 0 --http-port {port}")))
        .exits(1)
        .complains(&format!("127.0.0.1:{port} is in use; choose another --http-port"));
}
