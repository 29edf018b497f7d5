//! What all connections share.

use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard};

use tokio::sync::{Semaphore, watch};

use super::job::Job;
use super::limits;
use super::token::Token;
use crate::sync::lock;

pub struct Hub {
    /// Tells this run of the server from any other.
    pub run: String,
    pub token: Token,
    /// Whether jobs of the user that the server runs as need no token.
    pub admits_own_user: bool,
    pub job_address: SocketAddr,
    pub uploads: Semaphore,
    /// Rises whenever the page has something new to show.
    pub version: watch::Sender<u64>,
    job: Mutex<Job>,
}

impl Hub {
    pub fn new(
        run: String,
        token: Token,
        admits_own_user: bool,
        job_address: SocketAddr,
        tensor_memory: usize,
    ) -> Self {
        Self {
            run,
            token,
            admits_own_user,
            job_address,
            uploads: Semaphore::new(limits::UPLOADS),
            version: watch::Sender::new(1),
            job: Mutex::new(Job::new(tensor_memory)),
        }
    }

    /// For what pages need not hear of. A panic ends one connection, and not the evidence.
    pub fn job(&self) -> MutexGuard<'_, Job> {
        lock(&self.job)
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut Job) -> T) -> T {
        let result = change(&mut self.job());
        self.tell_pages();
        result
    }

    pub fn tell_pages(&self) {
        self.version.send_modify(|version| *version += 1);
    }
}

/// Runs long work off the thread that serves connections.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, String> {
    tokio::task::spawn_blocking(work).await.map_err(|error| error.to_string())?
}
