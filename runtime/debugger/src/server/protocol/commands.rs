//! Our commands as the protocol's.

use crate::proto::event_reply::Cmd;
use crate::proto::view_cmd::Level;
use crate::proto::watch_condition::{Condition as Code, Parameter};
use crate::proto::{RunCmd, SetCmd, TensorProto, ViewCmd, WatchCondition, WatchNode, run_cmd};
use crate::server::job::Command;
use crate::server::watchpoint::{Covered, Watchpoint};

pub fn write(command: Command) -> Cmd {
    let run =
        |level: &str, cmd, stop_at| Cmd::RunCmd(RunCmd { run_level: level.into(), cmd, stop_at });
    match command {
        Command::Step { stop_at } => {
            run("step", Some(run_cmd::Cmd::RunSteps(1)), stop_at.map(Into::into))
        }
        Command::RunTo(node) => run("node", Some(run_cmd::Cmd::NodeName(node)), None),
        Command::Recheck => run("recheck", None, None),
        Command::Watch { id, watchpoint, covered } => {
            let watch_nodes = covered.into_iter().map(node).collect();
            Cmd::SetCmd(SetCmd {
                watch_nodes,
                watch_condition: condition(&watchpoint),
                delete: false,
                id,
            })
        }
        Command::Unwatch(id) => Cmd::SetCmd(SetCmd { id, delete: true, ..SetCmd::default() }),
        Command::View { name, is_previous, only_statistics, max_bytes } => {
            let iter = Some(if is_previous { "prev" } else { "" }.into());
            let tensors = vec![TensorProto { iter, ..TensorProto::from(&name) }];
            let level = if only_statistics { Level::Statistics } else { Level::Value };
            // No limit is written 0.
            Cmd::ViewCmd(ViewCmd {
                tensors,
                level: level.into(),
                max_bytes: max_bytes.max(1) as u64,
            })
        }
        Command::StopAt(point) => Cmd::StopAt(point.into()),
        Command::Exit => Cmd::Exit(true),
    }
}

fn node(covered: Covered) -> WatchNode {
    let (node_name, node_type) = match covered {
        Covered::All => ("*".into(), "scope".into()),
        Covered::Scope(name) => (name, "scope".into()),
        Covered::Node { name, op } => (name, op.unwrap_or_else(|| "leaf".into())),
    };
    WatchNode { node_name, node_type, ..WatchNode::default() }
}

fn condition(watchpoint: &Watchpoint) -> Option<WatchCondition> {
    let (condition, given) =
        (watchpoint.condition()?, |name| watchpoint.parameters.get(name).copied());
    let parameters = condition.parameters.iter().map(|&(name, _)| Parameter {
        name: name.into(),
        disabled: given(name).is_none(),
        value: given(name).unwrap_or(0.0),
        ..Parameter::default()
    });
    let value = given("param").unwrap_or(0.0) as f32;
    Some(WatchCondition {
        condition: code(condition.id)?.into(),
        value,
        params: parameters.collect(),
    })
}

fn code(id: &str) -> Option<Code> {
    match id {
        "non_finite" => Some(Code::TensorGeneralOverflow),
        _ => Code::from_str_name(id).or_else(|| Code::from_str_name(&format!("tensor_{id}"))),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::server::watchpoint::CONDITIONS;

    #[test]
    fn the_page_offers_each_of_the_protocols_conditions_once() {
        let codes = BTreeSet::from_iter(CONDITIONS.iter().map(|it| code(it.id).unwrap() as i32));
        assert!(codes.into_iter().eq(0..=Code::TensorRange as i32) && CONDITIONS.len() == 22);
    }
}
