//! What rank 0 prints.

use std::io::{self, Write};

use anyhow::Result;
use rankwise_collectives::ProcessGroup;

use super::args::Args;
use crate::place::Place;
use crate::{group, text};

/// A size that has passed its check and been timed.
#[derive(Debug)]
pub struct Row {
    /// As asked for.
    pub bytes: usize,
    /// Elements in the largest buffer, after rounding down to whole elements and equal parts.
    pub count: usize,
    pub seconds: f64,
}

#[derive(Debug)]
pub struct Report<'a> {
    group: &'a ProcessGroup,
    args: &'a Args,
    transport: String,
}

impl<'a> Report<'a> {
    /// Prints the table's header. Every rank must call this.
    pub fn begin(group: &'a ProcessGroup, args: &'a Args) -> Result<Self> {
        let report = Self { group, args, transport: group::transport(group)? };
        if group.rank() == 0 && !args.json {
            report.header(&mut io::stdout().lock())?;
        }
        Ok(report)
    }

    fn header(&self, out: &mut impl Write) -> io::Result<()> {
        let (Self { group, args, transport }, hosts) = (self, self.group.hosts());
        writeln!(
            out,
            "# {}{}{}{}, {} on {}, transport: {transport}",
            args.op,
            if args.fresh { " (fresh data)" } else { "" },
            if args.asynchronous { " (async)" } else { "" },
            if args.shared_buffers { " (shared buffers)" } else { "" },
            text::count(group.size(), "rank"),
            text::count(hosts.len(), "host"),
        )?;
        for ranks in &hosts {
            let name = group::host_name(group, ranks[0]);
            writeln!(out, "#   {name}: {}", text::numbered("rank", ranks))?;
        }
        if let Some(compression) = args.compress {
            writeln!(out, "#   compressed to {compression} between hosts")?;
        }
        if args.device != Place::HOST {
            writeln!(out, "#   buffers on {}", args.device)?;
        }
        if group.size() == 1 {
            writeln!(out, "# A rank alone sends nothing. Add -n 2, or use a launcher.")?;
        }
        if cfg!(debug_assertions) {
            writeln!(out, "# This is a debug build. Build with --release for real figures.")?;
        }
        writeln!(out, "#")?;
        line(out, '#', ["size", "count", "type", "time", "algbw", "busbw", "check"])?;
        line(out, '#', ["(B)", "(elements)", "", "(us)", "(GB/s)", "(GB/s)", ""])
    }

    /// The ranks choose how data goes between GPUs only when they first send some.
    pub fn end(&self) -> io::Result<()> {
        if self.group.rank() == 0 && !self.args.json && self.args.device != Place::HOST {
            let carrier = if self.group.uses_nccl() { "NCCL" } else { "the host" };
            writeln!(io::stdout(), "# The GPUs' data went through {carrier}.")?;
        }
        Ok(())
    }

    /// Every rank must call this.
    pub fn print(&self, row: &Row) -> Result<()> {
        // A link shows only in use whether it can share memory.
        let transport = group::transport(self.group)?;
        Ok(self.write(row, &transport)?)
    }

    fn write(&self, row: &Row, transport: &str) -> io::Result<()> {
        let (Self { group, args, .. }, Row { bytes, count, seconds }) = (self, row);
        if group.rank() != 0 {
            return Ok(());
        }
        let micros = seconds * 1e6;
        let algbw = (count * args.dtype.size()) as f64 / seconds / 1e9;
        let busbw = algbw * args.op.bus_factor(group.size());
        let out = &mut io::stdout().lock();
        if !args.json {
            if transport != self.transport {
                writeln!(out, "# transport: {transport}")?;
            }
            let [bytes, count] = [bytes, count].map(usize::to_string);
            let [micros, algbw, busbw] = [micros, algbw, busbw].map(|x| format!("{x:.2}"));
            let dtype = args.dtype.to_string();
            return line(out, ' ', [&bytes, &count, &dtype, &micros, &algbw, &busbw, "ok"]);
        }
        let rounded = |figure: f64| (figure * 1e6).round() / 1e6;
        let json = serde_json::json!({
            "op": args.op.to_string(),
            "compress": args.compress.map(|it| it.to_string()),
            "ranks": group.size(),
            "hosts": group.hosts().len(),
            "transport": transport,
            "device": args.device.to_string(),
            "nccl": group.uses_nccl(),
            "fresh": args.fresh,
            "async": args.asynchronous,
            "shared_buffers": args.shared_buffers,
            "dtype": args.dtype.to_string(),
            "bytes": bytes,
            "count": count,
            "median_us": rounded(micros),
            "algbw_gb_s": rounded(algbw),
            "busbw_gb_s": rounded(busbw),
            "check": "ok",
        });
        writeln!(out, "{json}")
    }
}

fn line(out: &mut impl Write, margin: char, cells: [&str; 7]) -> io::Result<()> {
    let [size, count, dtype, time, algbw, busbw, check] = cells;
    let line = format!(
        "{margin}{size:>11} {count:>12} {dtype:>5} {time:>12} {algbw:>8} {busbw:>8} {check:>6}"
    );
    writeln!(out, "{}", line.trim_end())
}
