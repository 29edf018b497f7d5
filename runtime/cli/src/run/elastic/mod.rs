//! `--replace` and `--join`: a launcher for a job that outlives its ranks.
//!
//! The ranks themselves decide who is a member. A launcher starts processes, and passes on where
//! the members are. Its *policy* says what to do, from its ranks' reports, from *surveys* of the
//! job's contact points, and from its *agreement* with the other launchers.

mod agreement;
mod policy;
mod survey;
#[cfg(test)]
mod tests;

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use crossbeam_channel::Sender;
use rankwise_settings::group::{JOB, TOKEN};
use rankwise_transport::contact::{ContactPoint, Key, Status, ask};
use rankwise_transport::net::{self, HostPort};
use rankwise_transport::store::StoreServer;

use self::policy::Terms;
pub use self::policy::{Action, Policy};
use self::survey::{Order, Surveyor};
use super::Job;
use super::event::{Event, Finding};
use super::job::CONTACT_PORT;
use super::ranks::Newcomer;
use crate::exit::Usage;

/// How long `--join` waits for each address to answer.
const KNOCK_LIMIT: Duration = Duration::from_secs(10);

/// What the launcher that `--join` names has said.
#[derive(Debug)]
pub struct Welcome {
    address: SocketAddr,
    pub status: Status,
}

/// Asks the launcher that `--join` names about its job.
pub fn knock(job: &Job, launcher: &HostPort) -> Result<Welcome> {
    let refusal = |cause| Usage(format!("cannot join the job at {launcher}: {cause}"));
    let mut cause = "it has no address".to_owned();
    for address in launcher.resolve().map_err(|error| refusal(error.to_string()))? {
        cause = match ask(address, &key(job), None, KNOCK_LIMIT) {
            Ok(answer) => return Ok(Welcome { address, status: answer.status }),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!(refusal(error.to_string()))
            }
            Err(error) => format!(
                "no launcher answers there ({error}). One that can be joined has --replace, and \
                 prints its address when it starts"
            ),
        };
    }
    bail!(refusal(cause))
}

fn key(job: &Job) -> Key {
    Key::new(&job.token, JOB.read().text().as_deref())
}

/// The policy, and the sockets that it needs.
#[derive(Debug)]
pub struct Elastic {
    pub policy: Policy,
    point: Arc<ContactPoint>,
    /// Only if others can have the token. Otherwise every member is a rank of this launcher.
    surveyor: Option<Sender<Order>>,
    /// The generation and the status that were last passed on.
    published: (u64, Status),
    newcomers_store: Option<StoreServer>,
}

impl Elastic {
    pub fn open(job: &Job, welcome: Option<Welcome>, events: Sender<Event>) -> Result<Self> {
        let is_shared = TOKEN.read().text().is_some();
        let ip: IpAddr = match job.is_local() && job.join.is_none() {
            true => Ipv4Addr::LOCALHOST.into(),
            false => Ipv6Addr::UNSPECIFIED.into(),
        };
        let listen = |port| net::listen(SocketAddr::new(ip, port));
        let listener = match job.contact_port {
            Some(port) => listen(port),
            None if is_shared => listen(CONTACT_PORT).or_else(|_| listen(0)),
            None => listen(0),
        };
        let listener =
            listener.context("cannot answer newcomers (--contact-port chooses the port)")?;
        let point = Arc::new(ContactPoint::serve(listener, key(job))?);
        let named = welcome.as_ref().map(|welcome| welcome.address);
        let surveyor = is_shared.then(|| Surveyor::start(point.clone(), key(job), named, events));
        let mut policy = Policy::new(Terms {
            node: job.node,
            nodes: job.nodes,
            replacements: job.replacements.unwrap_or(0),
            is_guest: named.is_some(),
            timeout: job.timeout,
        });
        welcome.into_iter().for_each(|welcome| policy.learn(welcome.status));
        let (surveyor, published) = (surveyor.transpose()?, (0, Status::Unknown));
        let mut elastic = Self { policy, point, surveyor, published, newcomers_store: None };
        elastic.publish();
        Ok(elastic)
    }

    /// What the contact point is bound to.
    pub fn address(&self) -> SocketAddr {
        self.point.address()
    }

    /// Whether other launchers may be asking this one.
    pub fn is_shared(&self) -> bool {
        self.surveyor.is_some()
    }

    /// Notes another launcher's contact point.
    pub fn meet(&self, launcher: HostPort) {
        self.order(Order::Meet(launcher));
    }

    /// Passes on what the policy has learnt, to newcomers and to the next survey.
    pub fn publish(&mut self) {
        let latest = (self.policy.generation(), self.policy.status());
        if latest != self.published {
            let (generation, status) = latest.clone();
            self.published = latest;
            self.point.publish(|published| *published = status.clone());
            self.order(Order::Survey { generation, status });
            if !self.is_shared() {
                self.policy.surveyed(generation, Finding::Deserted { is_attended: false });
            }
        }
    }

    /// A newcomer asks this launcher, and uses its store, as any other node may be gone.
    pub fn newcomer(&mut self) -> Result<Newcomer> {
        let contact = (Ipv4Addr::LOCALHOST, self.address().port()).into();
        let store = match &mut self.newcomers_store {
            Some(store) => store,
            none => none.insert(StoreServer::bind((Ipv4Addr::LOCALHOST, 0).into())?),
        };
        Ok(Newcomer { contact, store: store.local_addr() })
    }

    fn order(&self, order: Order) {
        if let Some(surveyor) = &self.surveyor {
            let _it_outlives_us = surveyor.send(order);
        }
    }
}
