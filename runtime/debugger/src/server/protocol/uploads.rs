//! The streams that a rank sends, read within the limits.

use std::mem;

use tokio::time::timeout;
use tonic::Streaming;

use super::{graph, tensors};
use crate::proto::{Chunk, TensorProto, TensorSummary, WatchpointHit};
use crate::server::hub::{Hub, off_thread};
use crate::server::job::RankId;
use crate::server::limits;

async fn next<T>(stream: &mut Streaming<T>) -> Result<Option<T>, String> {
    let message = timeout(limits::STALL, stream.message()).await;
    let message = message.map_err(|_| format!("the stream stalled for {:?}", limits::STALL))?;
    message.map_err(|status| status.message().to_owned())
}

/// With `are_several`, a `finished` chunk ends a graph. The stream's end always does.
pub async fn graphs(
    hub: &Hub,
    who: RankId,
    mut chunks: Streaming<Chunk>,
    are_several: bool,
) -> Result<(), String> {
    let _turn = hub.uploads.acquire().await;
    let mut encoded = Vec::new();
    let outcome = async {
        while let Some(chunk) = next(&mut chunks).await? {
            if encoded.len() + chunk.buffer.len() > limits::GRAPH_BYTES {
                return Err(format!("a graph may have {} bytes", limits::GRAPH_BYTES));
            }
            encoded.extend_from_slice(&chunk.buffer);
            if are_several && chunk.finished {
                add_graph(hub, who, mem::take(&mut encoded)).await?;
            }
        }
        if encoded.is_empty() { Ok(()) } else { add_graph(hub, who, encoded).await }
    };
    outcome.await.inspect_err(|reason| {
        hub.change(|job| {
            if let Ok(rank) = job.attached(who) {
                rank.trouble = limits::clip(&format!("Its graph was refused: {reason}"));
            }
        });
    })
}

async fn add_graph(hub: &Hub, who: RankId, encoded: Vec<u8>) -> Result<(), String> {
    let (id, encoded) = off_thread(move || Ok((graph::id_of(&encoded), encoded))).await?;
    let known = hub.job().graph(&id);
    let graph = match known {
        Some(graph) => graph,
        None => off_thread(move || graph::decode(id, &encoded)).await?.into(),
    };
    hub.change(|job| job.add_graph(who, graph))
}

/// The answer to a view, which names one tensor.
pub async fn tensor(
    hub: &Hub,
    who: RankId,
    mut pieces: Streaming<TensorProto>,
) -> Result<(), String> {
    let (asked, limit) = {
        let mut job = hub.job();
        (job.asked(who)?, job.store.largest())
    };
    let _turn = hub.uploads.acquire().await;
    let mut bytes = Some(Vec::new());
    let last = loop {
        let piece = next(&mut pieces).await?.ok_or("the stream ended before the tensor did")?;
        bytes = bytes.filter(|bytes| bytes.len() + piece.tensor_content().len() <= limit);
        if let Some(bytes) = &mut bytes {
            bytes.extend_from_slice(piece.tensor_content());
        }
        if piece.finished() {
            break piece;
        }
    };
    while next(&mut pieces).await?.is_some() {}
    let step = last.step;
    let content = off_thread(move || tensors::value(&last, bytes, limit)).await;
    hub.change(|job| job.answered(who, asked, step, content))
}

pub async fn statistics(
    hub: &Hub,
    who: RankId,
    mut summaries: Streaming<TensorSummary>,
) -> Result<(), String> {
    let asked = hub.job().asked(who)?;
    let summary = next(&mut summaries).await?.ok_or("the stream has no statistics")?;
    while next(&mut summaries).await?.is_some() {}
    hub.change(|job| job.answered(who, asked, None, tensors::summary(&summary)))
}

pub async fn hits(
    hub: &Hub,
    who: RankId,
    mut hits: Streaming<WatchpointHit>,
) -> Result<(), String> {
    while let Some(hit) = next(&mut hits).await? {
        hub.change(|job| job.hit(who, tensors::hit(who.rank, &hit)))?;
    }
    Ok(())
}
