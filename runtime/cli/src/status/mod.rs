//! `rankwise status`: where each rank of a running job is.

mod table;

use std::io::{self, Write};
use std::thread;

use anyhow::{Context, Result, anyhow, bail};
use rankwise_collectives::{JobStatus, RankStatus, RunningJob};
use serde_json::{Value, json};

use crate::exit::{self, SUCCESS};

/// So many jobs are asked at once, since each may take seconds.
const AT_ONCE: usize = 64;

#[derive(Debug, clap::Args)]
#[command(after_long_help = include_str!("help.txt"))]
pub struct Args {
    /// The name of a job, or its beginning. Without one, all your jobs on this host are shown.
    job: Option<String>,
    /// Show every rank and every stack, also of a large job.
    #[arg(long)]
    all: bool,
    /// Print one line of JSON for each job.
    #[arg(long)]
    json: bool,
}

pub fn main(args: &Args) -> Result<u8> {
    let mut jobs =
        RunningJob::all().context("cannot list this host's sockets in /proc/net/unix")?;
    let wanted = args.job.as_deref().unwrap_or("").trim().to_ascii_lowercase();
    jobs.retain(|job| job.name().starts_with(&wanted));
    let (mut shown, mut status) = (0, SUCCESS);
    for (job, answer) in jobs.chunks(AT_ONCE).flat_map(|jobs| jobs.iter().zip(ask(jobs))) {
        match answer.with_context(|| format!("job {}", job.name())) {
            Ok(Some(it)) => {
                let text = match (args.json, shown) {
                    (true, _) => format!("{}\n", job_json(job.name(), &it)),
                    (false, 0) => table::render(job.name(), &it, args.all),
                    (false, _) => format!("\n{}", table::render(job.name(), &it, args.all)),
                };
                io::stdout().write_all(text.as_bytes())?;
                shown += 1;
            }
            Ok(None) => {}
            Err(error) => status = exit::report(&error),
        }
    }
    if shown == 0 && status == SUCCESS {
        let name = args.job.as_ref().map_or(String::new(), |name| format!(" called {name:?}"));
        bail!("you have no job{name} with ranks on this host");
    }
    Ok(status)
}

fn ask(jobs: &[RunningJob]) -> Vec<Result<Option<JobStatus>>> {
    thread::scope(|scope| {
        let threads =
            jobs.iter().map(|job| thread::Builder::new().spawn_scoped(scope, || job.status()));
        let answers = Vec::from_iter(threads)
            .into_iter()
            .map(|thread| Ok(thread?.join().map_err(|_| anyhow!("a thread panicked"))??));
        answers.collect()
    })
}

fn job_json(name: &str, job: &JobStatus) -> Value {
    let ranks = Vec::from_iter(job.ranks.iter().enumerate().map(|(rank, it)| rank_json(rank, it)));
    json!({"job": name, "command": unless_empty(&job.command), "ranks": ranks})
}

fn rank_json(rank: usize, it: &RankStatus) -> Value {
    let status = it.status.as_ref();
    let (call, site) = (status.and_then(|it| it.call), status.and_then(|it| it.site.as_ref()));
    json!({
        "rank": rank,
        "host": unless_empty(&it.host),
        "pid": it.pid,
        "state": it.state.to_string(),
        "call": call.map(|call| call.to_string()),
        "operation": call.map(|call| call.sequence()),
        "file": site.map(|site| site.file()),
        "line": site.map(|site| site.line()),
        "through": site.and_then(|site| site.through()),
        "waits_for": status.map(|it| &it.waits_for),
        "waiting_s": status.map(|it| it.waiting.as_secs_f64()),
        "waited_s": status.map(|it| it.waited.as_secs_f64()),
        "elapsed_s": status.map(|it| it.elapsed.as_secs_f64()),
        "steps": status.map(|it| it.steps),
        "stack": unless_empty(&it.stack),
    })
}

fn unless_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}
