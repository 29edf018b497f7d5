//! The meshes of a whole job in one process.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rankwise_transport::mesh::{Channel, Control, Departure, Locality, Mesh, Observer, Sleeper};
use rankwise_transport::rendezvous::{self, Config, Roster};
use rankwise_transport::store::MemoryStore;

pub const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub enum Heard {
    Message(usize, Vec<u8>),
    Departure(usize, Departure),
    Tampering(usize, usize),
}

#[derive(Debug, Default)]
pub struct Log(Mutex<Vec<Heard>>);

impl Observer for Log {
    fn message(&self, _: &Control, origin: usize, bytes: &[u8]) {
        self.0.lock().unwrap().push(Heard::Message(origin, bytes.into()));
    }

    fn departure(&self, rank: usize, how: Departure) {
        self.0.lock().unwrap().push(Heard::Departure(rank, how));
    }

    fn tampering(&self, _: &Control, from: usize, to: usize) {
        self.0.lock().unwrap().push(Heard::Tampering(from, to));
    }
}

#[derive(Debug)]
pub struct Rank {
    pub mesh: Mesh,
    log: Arc<Log>,
}

impl Rank {
    /// Opens a channel between all ranks.
    pub fn open(&self, id: u64) -> (Channel, Sleeper) {
        self.mesh.open(id, (0..self.mesh.control().members().len()).collect()).unwrap()
    }

    pub fn heard(&self) -> Vec<Heard> {
        self.log.0.lock().unwrap().clone()
    }
}

/// A rank for each entry, which says whether that rank offers to share memory.
pub fn job<const SIZE: usize>(shares_memory: [bool; SIZE]) -> [Rank; SIZE] {
    job_with(shares_memory, None, |_| {})
}

/// A job for each kind of link: shared memory, clear TCP and encrypted TCP.
pub fn every_kind<const SIZE: usize>() -> [[Rank; SIZE]; 3] {
    [job([true; SIZE]), job([false; SIZE]), job_with([false; SIZE], Some("sesame"), |_| {})]
}

/// `divert` may change each rank's roster.
pub fn job_with<const SIZE: usize>(
    shares_memory: [bool; SIZE],
    token: Option<&str>,
    divert: impl Fn(&mut Roster) + Sync,
) -> [Rank; SIZE] {
    let store = &MemoryStore::new();
    let join = |rank: usize| {
        let (locality, mut config) = (Locality::new(shares_memory[rank]), Config::default());
        (config.attachment, config.timeout) = (locality.attachment(), PATIENCE);
        config.token = token.map(Into::into);
        let mut roster = rendezvous::from_store(store, rank, SIZE, &config).unwrap();
        divert(&mut roster);
        let log = Arc::new(Log::default());
        let mesh = Mesh::start(roster, locality, log.clone()).unwrap();
        assert!(mesh.wait_connected(PATIENCE));
        Rank { mesh, log }
    };
    thread::scope(|scope| {
        std::array::from_fn(|rank| scope.spawn(move || join(rank))).map(|it| it.join().unwrap())
    })
}

#[track_caller]
pub fn until(mut ready: impl FnMut() -> bool) {
    let began = Instant::now();
    while !ready() {
        assert!(began.elapsed() < PATIENCE, "what the test waits for never happened");
        thread::sleep(Duration::from_micros(100));
    }
}

pub fn noise(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}
