//! What the page may ask. `page/types.d.ts` has the shapes of the answers.

use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::timeout;

use super::reply::{JSON, Payload, Refusal};
use super::seen::Seen;
use super::state;
use crate::server::hub::{Hub, off_thread};
use crate::server::job::{Found, Order, Refusals, Wanted};
use crate::server::limits;
use crate::server::tensor::{Array, Grid, Held, Values, compare};
use crate::server::watchpoint::{CONDITIONS, Watchpoint};

/// Silence shows only with time, so the state is sent this often even if nothing has changed.
const STATE_PERIOD: Duration = Duration::from_secs(5);
const HITS_A_PAGE: usize = 100;

#[derive(Deserialize)]
struct Id<T> {
    id: T,
}

#[derive(Deserialize)]
struct Edit {
    id: i32,
    watchpoint: Watchpoint,
}

#[derive(Deserialize)]
struct Since {
    #[serde(default)]
    version: u64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct HitsWanted {
    offset: usize,
    only_origins: bool,
}

/// A part of a tensor, or of its difference from another.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Part {
    id: u64,
    minus: Option<u64>,
    slice: String,
    row: usize,
    column: usize,
}

fn read<T: DeserializeOwned>(body: &[u8]) -> Result<T, String> {
    serde_json::from_slice(body).map_err(|error| format!("cannot read the request: {error}"))
}

fn write(answer: &impl Serialize) -> Result<Payload, String> {
    let body = serde_json::to_vec(answer).map_err(|error| error.to_string())?;
    Ok(Payload(JSON, body.into()))
}

pub async fn answer(hub: &Hub, call: &str, seen: &Seen, body: &[u8]) -> Result<Payload, Refusal> {
    if call == "state" {
        let (Since { version }, mut changes) = (read(body)?, hub.version.subscribe());
        // Another run's version says nothing.
        if seen.check_run(hub).is_ok() {
            let _old_or_new =
                timeout(STATE_PERIOD, changes.wait_for(|now| *now != version)).await.is_ok();
        }
        return Ok(write(&state::describe(hub))?);
    }
    seen.check_run(hub)?;
    let answer = match call {
        "conditions" => write(&CONDITIONS),
        "watch" => write(&hub.change(|job| job.watch(read(body)?, None))?),
        "rewatch" => {
            let Edit { id, watchpoint } = read(body)?;
            write(&hub.change(|job| job.watch(watchpoint, Some(id)))?)
        }
        "unwatch" => {
            let Id { id } = read(body)?;
            write(&hub.change(|job| job.unwatch(id)))
        }
        "clear-refusals" => write(&hub.change(|job| job.refusals = Refusals::default())),
        _ => {
            seen.check_job(&hub.job())?;
            let answer = of_the_job(hub, call, seen, body).await;
            // The next job may have attached while the answer was awaited.
            seen.check_job(&hub.job())?;
            return answer;
        }
    };
    Ok(answer?)
}

async fn of_the_job(hub: &Hub, call: &str, seen: &Seen, body: &[u8]) -> Result<Payload, Refusal> {
    let answer = match call {
        "graph" => {
            let graph = hub.job().graph(&read::<Id<String>>(body)?.id);
            graph.map(|it| Payload(JSON, it.json.clone())).ok_or("the graph has gone".into())
        }
        "order" => {
            let order: Order = read(body)?;
            if order.moves_on() {
                seen.check_hit(&hub.job())?;
            }
            write(&hub.change(|job| job.order(order))?)
        }
        "health" => write(&state::health(&hub.job())),
        "hits" => hits(hub, &read(body)?),
        "clear-hits" => write(&hub.change(|job| {
            job.hits.clear();
            job.store.unpin_all();
        })),
        "view" => write(&*view(hub, &read(body)?).await?),
        "tensor" => write(&*held(hub, read::<Id<u64>>(body)?.id)?),
        "compare" => look(hub, body, |values, _| write(&compare(values))).await,
        "heat-map" => {
            look(hub, body, |values, part| write(&Grid::new(values, &part.slice)?.heat_map())).await
        }
        "table" => {
            let table = |values: Values<'_>, part: &Part| {
                write(&Grid::new(values, &part.slice)?.table(part.row, part.column))
            };
            look(hub, body, table).await
        }
        "npy" => {
            let file = |values: Values<'_>, _: &Part| {
                Ok(Payload("application/octet-stream", values.to_npy()?.into()))
            };
            look(hub, body, file).await
        }
        _ => return Err(Refusal(StatusCode::NOT_FOUND, "there is no such request".into())),
    };
    Ok(answer?)
}

fn hits(hub: &Hub, wanted: &HitsWanted) -> Result<Payload, String> {
    let job = hub.job();
    let mut hits = job.hits_in_order();
    hits.retain(|hit| hit.is_origin || !wanted.only_origins);
    let offset = wanted.offset.min(hits.len().saturating_sub(1)) / HITS_A_PAGE * HITS_A_PAGE;
    let page = &hits[offset..hits.len().min(offset + HITS_A_PAGE)];
    write(&json!({"total": hits.len(), "offset": offset, "size": HITS_A_PAGE, "hits": page}))
}

async fn view(hub: &Hub, wanted: &Wanted) -> Result<Arc<Held>, String> {
    let found = hub.job().find(wanted);
    let answer = match found {
        Found::Now(answer) => return answer,
        Found::Later(answer) => match timeout(limits::VIEW_WAIT, answer).await {
            Ok(answer) => answer.unwrap_or_else(|_| Err("the rank has gone".into())),
            Err(_) => Err(format!("the rank has not answered in {:?}", limits::VIEW_WAIT)),
        },
    };
    hub.job().settle(wanted, answer)
}

fn held(hub: &Hub, id: u64) -> Result<Arc<Held>, String> {
    hub.job().store.get(id).ok_or("the tensor was dropped to make room; see --tensor-memory".into())
}

async fn look(
    hub: &Hub,
    body: &[u8],
    show: fn(Values<'_>, &Part) -> Result<Payload, String>,
) -> Result<Payload, String> {
    fn array(held: &Held) -> Result<&Array, String> {
        let array = held.content.array.as_ref();
        array.ok_or("the tensor is too large to hold; see --tensor-memory".into())
    }
    let part: Part = read(body)?;
    let (ours, theirs) = (held(hub, part.id)?, part.minus.map(|id| held(hub, id)).transpose()?);
    off_thread(move || {
        show(Values::new(array(&ours)?, theirs.as_deref().map(array).transpose()?)?, &part)
    })
    .await
}
