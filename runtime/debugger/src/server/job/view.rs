//! A request to a rank for a tensor.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use tokio::sync::oneshot;

use crate::model::Name;
use crate::server::tensor::{Content, Held};

pub type Answer = Result<Arc<Held>, String>;

pub(super) enum Purpose {
    Page(oneshot::Sender<Answer>),
    Evidence { hit: u64, place: usize, is_origin: bool },
}

pub(super) struct View {
    pub serial: u64,
    pub name: Name,
    pub is_previous: bool,
    pub purpose: Purpose,
    pub since: Instant,
    pub is_by_listen: bool,
    /// The step and shape of a value that was too large, while its statistics are asked for.
    pub outline: Option<(Option<u64>, Content)>,
}

impl View {
    pub fn new(name: Name, is_previous: bool, purpose: Purpose) -> Self {
        static VIEWS: AtomicU64 = AtomicU64::new(0);
        let (serial, since) = (VIEWS.fetch_add(1, Ordering::Relaxed), Instant::now());
        Self { serial, name, is_previous, purpose, since, is_by_listen: false, outline: None }
    }
}
