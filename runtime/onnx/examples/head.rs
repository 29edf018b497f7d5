//! Trains a linear head on a frozen MiniLM to tell a word's topic, each rank on its share of the
//! words. The model runs inside the same graph as the head, its gradients and their all-reduce.
//!
//! ```sh
//! pip install onnxruntime huggingface_hub
//! hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx vocab.txt --local-dir minilm
//! cargo build --release -p rankwise-onnx --example head
//! rankwise run -n 2 -- target/release/examples/head minilm
//! ```

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use rankwise_collectives::{ProcessGroup, ReduceOp};
use rankwise_devices::{DType, Device, Tensor};
use rankwise_onnx::{OnnxModel, Options};
use rankwise_runtime::engine::Dimension;
use rankwise_runtime::{Graph, Session, feeds};

/// Each topic's words to learn from, and those to be tested on.
const TOPICS: [(&str, &str, &str); 3] = [
    ("animal", "dog horse tiger eagle wolf monkey frog whale", "lion rabbit snake elephant"),
    ("food", "bread cheese soup rice pasta cake salad butter", "pizza sandwich cookie sauce"),
    ("weather", "rain snow fog thunder wind storm frost cloud", "hurricane mist drought blizzard"),
];
const WIDTH: usize = 384;
/// A word between the marks for a text's start and end.
const TOKENS: usize = 3;
const STEPS: usize = 12;
const LEARNING_RATE: f64 = 0.5;

struct Words(Vec<(&'static str, usize)>);

impl Words {
    fn new(are_held_out: bool) -> Self {
        let topics = TOPICS.iter().enumerate().flat_map(|(topic, &(_, learned, held_out))| {
            if are_held_out { held_out } else { learned }.split(' ').map(move |word| (word, topic))
        });
        Self(topics.collect())
    }

    /// The tokens and the topics.
    fn tensors(&self, folder: &Path) -> Result<(Tensor, Tensor)> {
        let vocabulary = fs::read_to_string(folder.join("vocab.txt")).context("vocab.txt")?;
        let ids: HashMap<&str, i64> = vocabulary.lines().zip(0..).collect();
        let tokens = self.0.iter().flat_map(|&(word, _)| ["[CLS]", word, "[SEP]"]);
        let tokens =
            tokens.map(|it| ids.get(it).copied().with_context(|| format!("no token {it}")));
        let tokens = tokens.collect::<Result<Vec<_>>>()?;
        let (topics, cpu) = (Vec::from_iter(self.0.iter().map(|it| it.1 as i64)), Device::cpu());
        let tokens = Tensor::from_slice(&cpu, &tokens, &[topics.len(), TOKENS])?;
        Ok((tokens, Tensor::from_slice(&cpu, &topics, &[topics.len()])?))
    }
}

fn build(folder: &Path) -> Result<Graph> {
    let mut options = Options::default();
    options.threads = 1;
    let model = Arc::new(OnnxModel::open(folder.join("onnx/model.onnx"), &options)?);

    let graph = Graph::new();
    let tokens = graph.input("tokens", DType::I64, [Dimension::from("words"), TOKENS.into()]);
    let topics = graph.input("topics", DType::I64, ["words"]);
    let filled = |value: i64| graph.literal(value, DType::I64).broadcast_like(&tokens);
    let hidden = graph.engine(model).named("minilm").call_by_name(&[
        ("input_ids", &tokens),
        ("attention_mask", &filled(1)),
        ("token_type_ids", &filled(0)),
    ])?;
    let zeros = |shape: &[usize]| Tensor::zeros(&Device::cpu(), DType::F32, shape);
    let weight = graph.parameter("weight", zeros(&[WIDTH, TOPICS.len()])?);
    let bias = graph.parameter("bias", zeros(&[TOPICS.len()])?);
    let logits = hidden["last_hidden_state"].mean(1).matmul(&weight) + &bias;
    graph.define("predict", &[("logits", &logits)], &[])?;

    // Shares may be unequal, so each is divided by the whole count, and the ranks' are summed.
    let loss = logits.cross_entropy(&topics).sum_all() / Words::new(false).0.len() as f64;
    let parameters = [weight, bias];
    let gradients = loss.gradients(&parameters)?;
    let updates = parameters.iter().zip(&gradients).map(|(parameter, gradient)| {
        parameter.assign(&(parameter - gradient.all_reduce(ReduceOp::Sum) * LEARNING_RATE))
    });
    graph.define(
        "train",
        &[("loss", &loss.all_reduce(ReduceOp::Sum))],
        &Vec::from_iter(updates),
    )?;
    Ok(graph)
}

/// Returns each step's loss, and the topic found for each held-out word.
fn train(folder: &Path, world: &ProcessGroup) -> Result<(Vec<f32>, Vec<usize>)> {
    let mut session = Session::builder(&build(folder)?).world(world).build()?;
    let words = Words::new(false).0;
    ensure!(world.size() <= words.len(), "{} words are too few for the ranks", words.len());
    let mine = Words(words.into_iter().skip(world.rank()).step_by(world.size()).collect());
    let ((tokens, topics), mut losses) = (mine.tensors(folder)?, Vec::new());
    for _ in 0..STEPS {
        let outputs = session.run("train", &feeds! { "tokens" => &tokens, "topics" => &topics })?;
        losses.extend(outputs["loss"].to_vec::<f32>()?);
    }
    let (tokens, _) = Words::new(true).tensors(folder)?;
    let logits = session.run("predict", &feeds! { "tokens" => &tokens })?[0].to_vec::<f32>()?;
    let best = |row: &[f32]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
    Ok((losses, logits.chunks(TOPICS.len()).filter_map(best).collect()))
}

fn main() -> Result<()> {
    let folder = env::args_os().nth(1).context("name the folder that has onnx/model.onnx")?;
    let world = ProcessGroup::from_env()?;
    let (losses, found) = train(folder.as_ref(), &world)?;
    if world.rank() == 0 {
        println!("loss {:.3} at first, {:.3} after {STEPS} steps", losses[0], losses[STEPS - 1]);
        for ((word, _), topic) in Words::new(true).0.into_iter().zip(found) {
            println!("{word}: {}", TOPICS[topic].0);
        }
    }
    Ok(world.close()?)
}

#[test]
#[ignore = "needs ONNX Runtime, and MiniLM's folder in $MINILM"]
fn minilm_head_learns_on_any_number_of_ranks_what_it_does_on_one() {
    let mut alone = None;
    for ranks in [1, 5] {
        let learn = |rank: &rankwise_harness::Rank| {
            let (folder, world) =
                (env::var_os("MINILM").unwrap(), ProcessGroup::from_env().unwrap());
            let (losses, found) = train(folder.as_ref(), &world).unwrap();
            assert_eq!(found, Vec::from_iter(Words::new(true).0.iter().map(|it| it.1)));
            assert!(losses[STEPS - 1] < losses[0] / 4.0, "{losses:?}");
            rank.post("loss", losses[STEPS - 1]);
        };
        rankwise_harness::Job::new(ranks).only("auto").run_and_check(learn, |board| {
            let loss: f32 = board.read("loss").parse().unwrap();
            assert!((loss / *alone.get_or_insert(loss) - 1.0).abs() < 1e-3, "{loss} {alone:?}");
        });
    }
}
