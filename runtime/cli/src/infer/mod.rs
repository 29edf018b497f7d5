//! `rankwise infer`: runs an ONNX model on files, in batches that the ranks take in turn.

mod agree;
mod args;
mod batches;
mod convert;
mod file_types;
mod files;
mod hosted;
mod inputs;
mod job;
mod opened;
mod outputs;
mod plan;
mod source;

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Result};
use rankwise_collectives::{Cause, ProcessGroup};
use rankwise_debugger::Debugger;
use rankwise_devices::{Device, DeviceId};
use rankwise_onnx::Runtime;
use serde_json::json;

use self::agree::together;
pub use self::args::Args;
use self::hosted::Hosted;
use self::job::Job;
use self::outputs::{Outputs, Written};
use self::plan::Plan;
use crate::exit::{FAILURE, SUCCESS};
use crate::{group, run, sys};

pub fn main(args: &Args) -> Result<u8> {
    Runtime::load()?;
    let debugger = Debugger::from_env()?;
    if let Some(ranks) = args.ranks.filter(|_| !args.as_rank) {
        // What is wrong with the files is said once, and not by each rank.
        usable(args.device.id(0))?;
        Job::open(args, 1)?;
        return run::relaunch_unlabelled(ranks);
    }
    sys::exit_on_crash();
    let group = ProcessGroup::from_env()?;
    match infer(args, &group, debugger.group(&group)) {
        Ok(status) => Ok(group.close().map(|()| status)?),
        // The rank that aborted says why, and our own launcher should blame no other.
        Err(error) if is_abort(&error) => Ok(if args.as_rank { SUCCESS } else { FAILURE }),
        Err(error) => {
            group.abort(format_args!("{error:#}"));
            Err(error)
        }
    }
}

fn is_abort(error: &anyhow::Error) -> bool {
    let failure = error.downcast_ref().and_then(rankwise_collectives::Error::failure);
    failure.is_some_and(|failure| failure.cause() == Cause::Aborted)
}

/// Checks that a model can run on a device, and takes none of a GPU's memory.
fn usable(device: DeviceId) -> Result<DeviceId> {
    if device != DeviceId::Cpu {
        if !device.is_available() {
            // For the reason.
            Device::open(device)?;
        }
        Runtime::load()?.require_cuda()?;
    }
    Ok(device)
}

fn set_up(args: &Args, group: &ProcessGroup, job: &Job) -> Result<(Hosted, Plan)> {
    let device = usable(args.device.id(group::local_rank(group)))?;
    let hosted = Hosted::new(job.model.clone(), &job.inputs, job.outputs.clone(), device);
    let hosted = hosted.with_context(|| args.model.display().to_string())?;
    for file in &job.model_files {
        file.check_unchanged().with_context(|| file.path.display().to_string())?;
    }
    let (plan, news) = job.plan(args, group.size())?;
    if group.rank() == 0 {
        let left_out = job.model.outputs_left_out().iter().filter(|_| args.only.is_empty());
        left_out.map(|it| format!("{it}, and is left out")).chain(news).for_each(|it| note(&it));
    }
    Ok((hosted, plan))
}

fn infer(args: &Args, group: &ProcessGroup, debugger: Debugger) -> Result<u8> {
    let share = rankwise_settings::host::cores_per_rank(group::neighbours(group).len() + 1);
    let mut job = together(group, Job::open(args, args.threads.unwrap_or(share)))?;
    agree::check(group, args, &job.files())?;
    let (mut hosted, plan) = together(group, set_up(args, group, &job))?;
    hosted.attach(&debugger);
    if group.rank() != 0 {
        batches::contribute(&plan, group, &mut hosted, &mut job.inputs)?;
        // The job has succeeded only once the files are there.
        group.barrier()?;
        return Ok(SUCCESS);
    }

    let start = Instant::now();
    let mut outputs = Outputs::create(&args.out, &job.outputs, &job.files())?;
    batches::collect(&plan, group, &mut hosted, &mut job.inputs, &mut outputs)?;
    let seconds = start.elapsed().as_secs_f64();
    let written = outputs.commit()?;
    group.barrier()?;
    report(args, group, &written, seconds)?;
    Ok(SUCCESS)
}

fn note(text: &str) {
    let _nowhere_else_to_say_it = io::stderr().write_all(format!("rankwise: {text}\n").as_bytes());
}

fn report(args: &Args, group: &ProcessGroup, written: &[Written], seconds: f64) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if args.json {
        let describe = |Written { name, path, dtype, shape }: &Written| {
            let (file, dtype) = (path.to_string_lossy(), dtype.to_string());
            json!({"name": name, "file": file, "dtype": dtype, "shape": shape})
        };
        let outputs: Vec<_> = written.iter().map(describe).collect();
        return writeln!(
            out,
            "{}",
            json!({"ranks": group.size(), "seconds": seconds, "outputs": outputs})
        );
    }
    written.iter().try_for_each(|Written { name, path, dtype, shape }| {
        writeln!(out, "{}: {dtype}{shape:?} in {}", name.escape_debug(), path.display())
    })
}
