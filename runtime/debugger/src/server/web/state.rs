//! The job at a glance, which the page asks for whenever it changes.

use rankwise_settings::host;
use serde_json::{Value, json};

use crate::server::hub::Hub;
use crate::server::job::{Goal, Job, Rank};

pub fn describe(hub: &Hub) -> Value {
    let (version, job) = (*hub.version.borrow(), hub.job());
    let graphs = job.graphs().into_iter().map(|(graph, ranks)| {
        json!({"id": graph.id, "name": graph.name, "size": graph.nodes.len(), "ranks": ranks})
    });
    let hits = job.hits_in_order();
    let address = match hub.job_address {
        any if any.ip().is_unspecified() => format!("{}:{}", host::name(), any.port()),
        address => address.to_string(),
    };
    json!({
        "version": version,
        "run": hub.run,
        "jobAddress": address,
        "jobsNeedToken": !hub.admits_own_user,
        "refusals": job.refusals,
        "job": job.serial,
        "worldSize": job.world_size,
        "goal": match job.goal {
            Goal::Run => "run",
            Goal::Until(_) => "pause",
            Goal::Exit => "exit",
        },
        "lastStep": job.last_step(),
        "notice": job.notice,
        "firstFailure": job.first_failure,
        "wasWatched": job.was_watched,
        "ranks": Vec::from_iter(job.ranks.values().map(rank)),
        "graphs": Vec::from_iter(graphs),
        "watchpoints": job.watchpoints,
        "hits": {"count": hits.len(), "dropped": job.hits.dropped, "version": job.hits.version},
        "origin": job.origin(&hits),
        "pausedBy": hits.iter().find(|hit| Some(hit.id) == job.hits.pausing),
    })
}

/// Of each rank that has told of its waiting.
pub fn health(job: &Job) -> Vec<Value> {
    let describe = |rank: &Rank| {
        let (health, latest) = (&rank.health, rank.health.latest.as_ref()?);
        Some(json!({
            "rank": rank.id.rank,
            "now": (rank.is_live() && !rank.is_silent()).then_some(latest),
            "percentages": health.percentages(),
            "percentage": health.percentage(),
            "mostAwaited": health.most_awaited(),
        }))
    };
    job.ranks.values().filter_map(describe).collect()
}

fn rank(rank: &Rank) -> Value {
    json!({
        "rank": rank.id.rank,
        "host": rank.process.host,
        "pid": rank.process.pid,
        "program": rank.process.program,
        "presence": rank.presence,
        "step": rank.at.step,
        "order": rank.at.is_inside_a_step().then_some(rank.at.order),
        "node": rank.node,
        "blockedIn": rank.blocked_in,
        "isHeld": rank.is_held,
        "isSilent": rank.is_silent(),
        "trouble": rank.trouble,
    })
}
