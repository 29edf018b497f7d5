//! What a server's replies ask of the job.

use std::collections::HashMap;

use rankwise_collectives::warn;
use rankwise_watch::inspect::Condition;

use super::conditions;
use crate::model::Point;
use crate::proto::event_reply::Cmd;
use crate::proto::{RunCmd, SetCmd, ViewCmd, WatchCondition, run_cmd};

pub enum Command {
    Run {
        until: Until,
        stop_at: Option<Point>,
    },
    /// Test the watchpoints on the values that are there now.
    Recheck,
    /// Replaces any watchpoint with this id. The scope of everything has no name.
    Watch {
        id: i32,
        condition: Condition,
        nodes: Vec<String>,
        scopes: Vec<String>,
    },
    Unwatch(i32),
    View(View),
    StopAt(Point),
    Exit,
    /// The server has forgotten this job.
    NewSession,
}

/// How far to run before the next stop. Every step ends with one.
#[derive(Debug, PartialEq)]
pub enum Until {
    EndOfStep,
    NextNode,
    Node(String),
}

/// A request for tensors, which the answer repeats.
pub struct View(pub(super) ViewCmd);

/// Keeps `known` up to date with the watchpoints' conditions.
pub fn read(cmd: Cmd, known: &mut HashMap<i32, WatchCondition>) -> Command {
    match cmd {
        Cmd::RunCmd(run) if run.run_level == "recheck" => Command::Recheck,
        Cmd::RunCmd(RunCmd { run_level, cmd, stop_at }) => {
            let until = match cmd {
                _ if run_level != "node" => Until::EndOfStep,
                Some(run_cmd::Cmd::NodeName(name)) if !name.is_empty() => Until::Node(name),
                _ => Until::NextNode,
            };
            Command::Run { until, stop_at: stop_at.map(Point::from) }
        }
        Cmd::SetCmd(set) => watch(set, known),
        Cmd::ViewCmd(view) => Command::View(View(view)),
        Cmd::StopAt(stop) => Command::StopAt(stop.into()),
        Cmd::Exit(_) => Command::Exit,
        Cmd::VersionMatched(_) => Command::NewSession,
    }
}

fn watch(set: SetCmd, known: &mut HashMap<i32, WatchCondition>) -> Command {
    let id = set.id;
    known.remove(&id);
    let Some(mut sent) = set.watch_condition.filter(|_| !set.delete) else {
        return Command::Unwatch(id);
    };
    let Some(condition) = conditions::read(&mut sent) else {
        warn(format_args!("the debugger's condition {} is unknown here", sent.condition));
        return Command::Unwatch(id);
    };
    known.insert(id, sent);
    let (mut nodes, mut scopes) = (Vec::new(), Vec::new());
    for node in set.watch_nodes {
        match (node.node_type.as_str(), node.node_name.trim_end_matches('/')) {
            ("scope", "*") => scopes.push(String::new()),
            ("scope", name) => scopes.push(name.into()),
            _ => nodes.push(node.node_name),
        }
    }
    Command::Watch { id, condition, nodes, scopes }
}
