//! Training through deaths and joins.

use std::sync::Arc;

use candle_core::{DType, Device, Module, ModuleT, Result, Tensor, Var};
use candle_nn::{BatchNorm, Init, Linear, Optimizer, ParamsAdamW, SGD, VarBuilder, VarMap};
use rankwise_candle::collectives::Options;
use rankwise_candle::collectives::store::{FileStore, MemoryStore};
use rankwise_candle::elastic::Config;
use rankwise_candle::{AdamW, Elastic, ProcessGroup};
use rankwise_harness::Job;

use crate::assert_refused;

fn config() -> Config {
    let mut config = Config::new(50, 16).unwrap();
    // Batch norm depends on what a batch is.
    (config.micro_batch_size, config.options.token) = (Some(4), Some("secret".into()));
    config
}

fn alone() -> Arc<ProcessGroup> {
    Arc::new(ProcessGroup::from_store(&MemoryStore::new(), 0, 1, Options::default()).unwrap())
}

fn wave(start: usize, shape: (usize, usize)) -> Result<Tensor> {
    let values = (start..start + shape.0 * shape.1).map(|at| ((at * at) as f64).sin());
    Tensor::from_iter(values, &Device::Cpu)?.reshape(shape)
}

struct Model {
    vars: VarMap,
    layers: (Linear, BatchNorm),
    optimiser: AdamW,
}

impl Model {
    fn new(seed: usize) -> Result<Self> {
        let mut vars = VarMap::new();
        let builder = VarBuilder::from_varmap(&vars, DType::F64, &Device::Cpu);
        let layers = (
            candle_nn::linear_no_bias(3, 2, builder.pp("linear"))?,
            candle_nn::batch_norm(2, 1e-2, builder.pp("norm"))?,
        );
        vars.get(2, "unused", Init::Const(1.0), DType::F64, &Device::Cpu)?;
        vars.get(2, "table", Init::Const(seed as f64), DType::U32, &Device::Cpu)?;
        vars.set_one("linear.weight", wave(seed, (2, 3))?)?;
        Ok(Self { optimiser: AdamW::new_lr(vars.all_vars(), 0.01)?, vars, layers })
    }

    fn start(&mut self, group: Arc<ProcessGroup>, config: Config) -> Result<Elastic> {
        Ok(Elastic::start_in(group, config, &self.vars, &mut self.optimiser)?)
    }

    fn step(&mut self, job: &mut Elastic, after_batch: impl Fn(u64)) -> Result<()> {
        while let Some(batch) = job.next_batch(&mut self.optimiser)? {
            let rows = batch.indices.iter().map(|&index| wave(5 * index, (1, 5)));
            let rows = Tensor::cat(&rows.collect::<Result<Vec<_>>>()?, 0)?;
            let hidden = self.layers.0.forward(&rows.narrow(1, 0, 3)?.contiguous()?)?;
            let output = self.layers.1.forward_t(&hidden, true)?;
            job.add(&candle_nn::loss::mse(&output, &rows.narrow(1, 3, 2)?)?.backward()?)?;
            after_batch(job.step());
        }
        self.optimiser.step(&job.means()?)?;
        self.optimiser.set_learning_rate(0.98 * self.optimiser.learning_rate());
        Ok(())
    }

    fn values(&self, names: &[&str]) -> Vec<f64> {
        let vars = self.vars.data().lock().unwrap();
        let read = |name: &&str| vars[*name].flatten_all()?.to_dtype(DType::F64)?.to_vec1::<f64>();
        names.iter().flat_map(|name| read(name).unwrap()).collect()
    }

    fn all(&self) -> Vec<f64> {
        let norm = ["norm.weight", "norm.bias", "norm.running_mean", "norm.running_var"];
        [self.values(&["linear.weight", "unused", "table"]), self.values(&norm)].concat()
    }

    fn undisturbed(steps: u64) -> Result<Self> {
        let mut model = Self::new(0)?;
        let mut job = model.start(alone(), config())?;
        (0..steps).try_for_each(|_| model.step(&mut job, drop))?;
        Ok(model)
    }
}

#[track_caller]
fn assert_close(found: &[f64], wanted: &[f64]) {
    assert_eq!(found.len(), wanted.len());
    assert!(found.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 1e-10), "{found:?} {wanted:?}");
}

#[test]
fn a_death_and_a_newcomer_leave_the_model_of_one_undisturbed_rank() {
    Job::new(4).run_and_check(
        |me| {
            let (mut model, mut config) = (Model::new(me.rank).unwrap(), config());
            let mut job = if me.rank < 3 {
                let store = FileStore::open(me.path("store")).unwrap();
                let group = ProcessGroup::from_store(&store, me.rank, 3, config.options.clone());
                model.start(Arc::new(group.unwrap()), config).unwrap()
            } else {
                me.read("death");
                config.join = vec![me.read("address-2").parse().unwrap()];
                Elastic::start(config, &model.vars, &mut model.optimiser).unwrap()
            };
            me.post(format!("address-{}", me.rank), job.inner().address());
            let mut end = u64::MAX;
            while job.step() < end {
                let strike = |step| _ = ((me.rank, step) == (0, 2)).then(|| me.die());
                model.step(&mut job, strike).unwrap();
                if job.step() > 3 && job.inner().group().is_some_and(|it| it.size() == 3) {
                    end = end.min(job.step() + 5);
                }
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
            job.finish(&mut model.optimiser).unwrap();
            assert_close(&model.all(), &Model::undisturbed(end).unwrap().all());
            assert_eq!(model.values(&["unused", "table"]), [1.0, 1.0, 0.0, 0.0]);
            me.post(format!("model-{}", me.rank), format!("{:?}", model.all()));
        },
        |board| {
            let models = [1, 2, 3].map(|rank| board.read(format!("model-{rank}")));
            assert!(models.iter().all(|it| *it == models[0]), "{models:?}");
        },
    );
}

#[test]
fn steps_are_those_of_a_plain_loop_with_candles_adamw() -> Result<()> {
    let (mut config, mut ours, plain) = (config(), Model::new(0)?, Model::new(0)?);
    (config.shuffle, config.micro_batch_size) = (false, None);
    let params = ParamsAdamW { lr: 0.01, ..ParamsAdamW::default() };
    let mut optimiser = candle_nn::AdamW::new(plain.vars.all_vars(), params)?;
    let mut job = ours.start(alone(), config)?;
    for step in 0..20 {
        ours.step(&mut job, drop)?;
        let rows = (16 * step..16 * step + 16).map(|place| wave(5 * (place % 50), (1, 5)));
        let rows = Tensor::cat(&rows.collect::<Result<Vec<_>>>()?, 0)?;
        let hidden = plain.layers.0.forward(&rows.narrow(1, 0, 3)?.contiguous()?)?;
        let output = plain.layers.1.forward_t(&hidden, true)?;
        optimiser.backward_step(&candle_nn::loss::mse(&output, &rows.narrow(1, 3, 2)?)?)?;
        optimiser.set_learning_rate(0.98 * optimiser.learning_rate());
    }
    assert_close(&ours.all(), &plain.all());
    assert_ne!(ours.values(&["norm.running_mean"]), [0.0; 2]);
    Ok(())
}

#[test]
fn version_1_of_a_checkpoint_resumes() -> Result<()> {
    let (folder, name, mut config) = (tempfile::tempdir()?, "step-000000003.ckpt", config());
    std::fs::copy(format!("tests/candle/samples/{name}"), folder.path().join(name))?;
    config.checkpoints = Some(folder.path().into());
    let mut model = Model::new(1)?;
    let mut job = model.start(alone(), config)?;
    model.step(&mut job, drop)?;
    assert_close(&model.all(), &Model::undisturbed(4)?.all());
    Ok(())
}

#[test]
fn a_checkpoint_resumes_the_optimiser_and_refuses_another() -> Result<()> {
    let (folder, mut config) = (tempfile::tempdir()?, config());
    config.checkpoints = Some(folder.path().into());
    for (seed, end) in [(0, 3), (1, 6)] {
        let mut model = Model::new(seed)?;
        let mut job = model.start(alone(), config.clone())?;
        assert_eq!(job.step(), end - 3);
        (0..3).try_for_each(|_| model.step(&mut job, drop))?;
        job.finish(&mut model.optimiser)?;
        assert_eq!(model.all(), Model::undisturbed(end)?.all());
    }
    let vars = Model::new(0)?.vars;
    let started = Elastic::start_in(alone(), config, &vars, &mut SGD::new(vars.all_vars(), 0.1)?);
    assert_refused(
        started,
        r#"it has "optimizer/linear.weight/0", f64 [2, 3] where this rank has"#,
    );
    Ok(())
}

#[test]
fn what_would_part_the_replicas_is_refused() -> Result<()> {
    let mut model = Model::new(0)?;
    let mut job = model.start(alone(), config())?;
    job.next_batch(&mut model.optimiser)?;
    assert_refused(job.means(), "only once `next_batch` has given None");
    model.vars.set_one("table", Tensor::new(&[7u32, 8], &Device::Cpu)?)?;
    assert_refused(job.next_batch(&mut model.optimiser), "cannot be changed during a batch");
    let late = Var::new(1f32, &Device::Cpu)?;
    model.vars.data().lock().unwrap().insert("late".into(), late);
    assert_refused(job.next_batch(&mut model.optimiser), "other variables than at Elastic::start");
    Ok(())
}
