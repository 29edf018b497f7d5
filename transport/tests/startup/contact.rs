//! Contact points.

use std::io::{ErrorKind, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use rankwise_harness::Relay;
use rankwise_transport::contact::{self, ContactPoint, Directory, Invitation, Key, Status};

const LIMIT: Duration = Duration::from_secs(60);

fn key() -> Key {
    Key::new("secret", None)
}

fn serve(address: &str) -> ContactPoint {
    ContactPoint::serve(TcpListener::bind(address).unwrap(), key()).unwrap()
}

fn running(contacts: [&str; 2]) -> Status {
    let contacts = contacts.map(|it| it.parse::<SocketAddr>().unwrap()).to_vec();
    Status::Running(Directory { progress: 7, contacts, settings: "seed 1".into() })
}

#[test]
fn an_answer_names_its_own_host_as_the_caller_reached_it() {
    let point = serve("127.0.0.2:0");
    point.publish(|status| *status = running(["[::1]:5", "192.0.2.1:6"]));
    let answer = contact::ask(point.address(), &key(), None, LIMIT).unwrap();
    assert_eq!(answer.status, running(["127.0.0.2:5", "192.0.2.1:6"]));
    assert_eq!((answer.invitation, point.applicants()), (None, vec![]));
}

#[test]
fn an_invitation_goes_once_to_its_applicant() {
    let point = serve("127.0.0.1:0");
    let apply = |id| contact::ask(point.address(), &key(), Some(id), LIMIT).unwrap().invitation;
    let invitation = Invitation { name: 1, port: 2, rank: 3, members: 3, size: 4 };
    point.invite([(8, invitation)]);
    assert_eq!([9, 8, 8].map(apply), [None, Some(invitation), None]);
}

#[test]
fn strangers_learn_nothing_and_keep_nobody_out() {
    let point = serve("127.0.0.1:0");
    let mut idle = Vec::from_iter((0..200).map(|_| TcpStream::connect(point.address()).unwrap()));
    idle[199].write_all(&[0xff; 100]).unwrap();
    for other in [Key::new("guess", None), Key::new("secret", Some("another"))] {
        let error = contact::ask(point.address(), &other, Some(1), LIMIT).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
        assert!(contact::is_absent(&error));
    }
    assert!(!contact::is_absent(&std::io::Error::from_raw_os_error(libc::EACCES)), "a firewall");
    assert_eq!(point.applicants(), []);
    assert_eq!(contact::ask(point.address(), &key(), None, LIMIT).unwrap().status, Status::Unknown);
}

#[test]
fn a_handshake_that_is_altered_is_not_taken_for_another_job() {
    let point = serve("127.0.0.1:0");
    let relay = Relay::to(point.address());
    for tap in [&relay.there, &relay.back] {
        tap.flip_in_next_connection(20);
        let answer = contact::ask(relay.address, &key(), None, LIMIT).unwrap();
        assert_eq!(answer.status, Status::Unknown);
    }
    assert_eq!(relay.back.seen().windows(7).filter(|it| it == b"rankjoi").count(), 4);
}

#[test]
fn a_dropped_one_answers_no_more() {
    let address = serve("127.0.0.3:0").address();
    let error = contact::ask(address, &key(), None, LIMIT).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
}
