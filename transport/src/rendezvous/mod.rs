//! How the ranks of a job find each other, and agree that they are one job.
//!
//! Rank 0 *leads* an *attempt*, named by a fresh random number, and the others *follow*. In each
//! of two rounds the followers append *entries* to the attempt's log in the store, and the leader
//! publishes a *verdict*. The first round settles who is on which host. The second shares where
//! each rank listens, which depends on the first.
//!
//! A store may hold any number of old attempts. A follower believes only a verdict that names its
//! own random id, and otherwise waits for the next attempt.
//!
//! Jobs with different names or secrets have different keys, so they share a store undisturbed.
//! Among ranks with the same keys, the leader turns away those of another scheduler's job and,
//! where there is no token, those of another user of its host.
//!
//! # Who belongs to a job
//!
//! A job's *name* keeps it apart from other jobs, and its *secret* keeps strangers out.
//! [`Config::job`] and [`Config::token`] replace those that the launcher gives:
//!
//! | Launcher | Name | Secret |
//! |---|---|---|
//! | `rankwise run` | Random | A token |
//! | torchrun | `--rdzv-id` | None. A job on one host turns away ranks from other hosts |
//! | Open MPI, prterun | The PMIx namespace | Random, through PMIx; or a store file that only its user can read |
//! | MPICH | None | Random, through PMI-1, unless `MASTER_ADDR` is set |
//! | srun | The job and step numbers | Random with `--mpi=pmix`, and otherwise none |
//! | A script | None | None |
//!
//! In a job with no name, rank 0 turns away a rank whose `SLURM_JOB_ID`, `PBS_JOBID`, `LSB_JOBID`
//! or `LSB_JOBINDEX` differs from that of a rank already there, and a rank of another mpirun or job
//! step. A rank that lacks the id, as one started through ssh does, is let in. To form one job from
//! several allocations, give all its ranks one name. With no name, id or token at all, two jobs on
//! one port look alike, so rank 0 warns if the ranks' command lines differ.
//!
//! Without a token, the kernel is asked which user is behind each connection from the same host.
//! That needs Linux's `sock_diag`, so set a token in a sandbox that lacks it. With a common token,
//! ranks of two users can form one job, and use TCP between them.
//!
//! Every record carries an HMAC-SHA256 that is keyed by the secret, which is never sent. So whoever
//! alters the store can delay start-up or make it fail, but can't turn encryption off or lead a
//! rank to a stranger. They can read host names, process ids, addresses and settings, and can test
//! guesses at the token. Other users of the store's host can do the same if PyTorch serves the
//! store, or if rank 0 serves it for a job with a token.
//!
//! # Addresses
//!
//! Two ranks share a host if they share a kernel and a network namespace. They prove that by
//! finding each other's Unix sockets, so clones of a virtual machine are separate hosts. The first
//! row that applies says where a rank listens:
//!
//! | Case | The rank listens on |
//! |---|---|
//! | All ranks are on one host | Loopback |
//! | [`Config::address`] is set | That address |
//! | It reached the store over a network | The address from which it did |
//! | Otherwise | All interfaces. Peers try up to 16 of its addresses, the nearest first |
//!
//! So a host whose name resolves to 127.0.1.1, or to nothing, needs no setting.
//!
//! When rank 0 serves the store, it listens only on `MASTER_ADDR` if that is `localhost` or an IP
//! address of its host, or if the launcher says that all ranks are on that host. Otherwise it
//! listens on all interfaces. It needs one descriptor for each rank until the job has formed.
//!
//! # When start-up fails
//!
//! All ranks that have arrived get the same [`RendezvousError`]. A duplicate rank, or a difference
//! in size, settings or version, is reported at once, and rank 0 then waits up to 5 s for each
//! further rank so that it hears the cause too. A rank that never comes, or that has another token,
//! name or user, is reported as missing at the timeout. Where PMI or PMIx passes on the store or
//! the secret, a missing rank can't be named. A surplus process that comes after the job has formed
//! doesn't disturb it, and times out.

mod address;
mod admission;
mod attempt;
mod config;
mod env;
mod error;
mod follower;
mod join;
mod leader;
mod participant;
mod progress;
mod record;
mod roster;
mod secret;
#[cfg(test)]
mod tests;
mod waiters;

pub use config::{Config, MAX_FIELD_BYTES, MAX_RANKS};
pub use env::{from_env, from_launch};
pub use error::{Claimant, RendezvousError};
pub use join::from_store;
pub use roster::{Member, Roster};
