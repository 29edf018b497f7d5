//! What a step's means are, however the program adds to them.

use std::sync::Arc;

use rankwise_collectives::{DType, Options, Transport, bf16, complex64, f16, testing};
use rankwise_elastic::{Compression, Config, Elastic, Error, Gradient};

use crate::trainer::group_of_one;

fn on_ranks(
    size: usize,
    batch_size: usize,
    gradients: &[Gradient],
    body: impl Fn(&mut Elastic, &mut Vec<f32>) + Sync,
) {
    testing::run(size, &Options::default(), |group| {
        let (mut config, state) = (Config::new(batch_size, batch_size).unwrap(), &mut Vec::new());
        config.shuffle = false;
        let mut job = Elastic::start_in(Arc::new(group), config, gradients, state).unwrap();
        body(&mut job, state);
        job.finish(state).unwrap();
    });
}

#[test]
fn every_float_is_weighted_by_its_samples_also_where_a_rank_has_none() {
    let gradients =
        [DType::F16, DType::BF16, DType::F32, DType::Complex64].map(|it| Gradient::new(it, 1));
    for size in [3, 5] {
        on_ranks(size, 4, &gradients, |job, state| {
            while let Some(batch) = job.next_batch(state).unwrap() {
                let mean = batch.indices.iter().sum::<usize>() as f32 / batch.indices.len() as f32;
                job.add(0, &[f16::from_f32(mean)])
                    .and(job.add(1, &[bf16::from_f32(mean)]))
                    .unwrap();
                job.add(2, &[mean]).and(job.add(3, &[complex64 { re: mean, im: -mean }])).unwrap();
            }
            let mut means = ([f16::ZERO], [bf16::ZERO], [0f32], [complex64::default()]);
            job.mean(0, &mut means.0).and(job.mean(1, &mut means.1)).unwrap();
            job.mean(2, &mut means.2).and(job.mean(3, &mut means.3)).unwrap();
            assert_eq!(
                means,
                (
                    [f16::from_f32(1.5)],
                    [bf16::from_f32(1.5)],
                    [1.5],
                    [complex64 { re: 1.5, im: -1.5 }]
                )
            );
        });
    }
}

#[test]
fn a_gradient_may_be_used_twice_on_one_rank_or_not_at_all() {
    let one = Gradient::new(DType::F32, 1);
    on_ranks(2, 2, &[one, one, one.rare()], |job, state| {
        // For each step, what rank 1 adds to. Rank 0 adds to the first two in the first step only.
        for (added, expected) in [
            (&[1, 0, 0, 2][..], [Some(3.0), Some(2.0), Some(1.0)]),
            (&[0], [Some(1.0), None, None]),
            (&[1, 0, 1], [Some(1.0), Some(2.0), None]),
        ] {
            let added = if job.rank() == 1 {
                added
            } else {
                &[1, 0][..if job.step() == 0 { 2 } else { 0 }]
            };
            while job.next_batch(state).unwrap().is_some() {
                added.iter().for_each(|&gradient| job.add(gradient, &[2f32]).unwrap());
            }
            let means = [0, 1, 2].map(|gradient| {
                let mut mean = [f32::NAN];
                job.mean(gradient, &mut mean).unwrap();
                assert!(job.has_mean(gradient) || mean == [0.0]);
                job.has_mean(gradient).then_some(mean[0])
            });
            assert_eq!(means, expected);
        }
    });
}

#[test]
fn calls_that_make_no_sense_are_refused() {
    let refusal = |result: Result<(), Error>| result.unwrap_err().to_string();
    on_ranks(1, 1, &[Gradient::new(DType::F32, 2)], |job, state| {
        assert!(refusal(job.add(0, &[0f32; 2])).contains("only during a batch"));
        job.next_batch(state).unwrap().unwrap();
        assert_eq!(
            refusal(job.add(0, &[0f64; 2])),
            "gradient 0 is f32 x 2, but the buffer is f64 x 2"
        );
        assert_eq!(refusal(job.add(1, &[0f32; 2])), "gradient 1 is out of range for 1");
        assert!(refusal(job.mean(0, &mut [0f32; 2])).contains("only once"));
        assert!(refusal(job.barrier()).contains("must come after them"));
        assert_eq!(job.next_batch(state).unwrap(), None);
    });
    for (samples, batch_size, dtype, len) in [
        (0, 1, DType::F32, 1),
        (1, 0, DType::F32, 1),
        (1, 1, DType::I32, 1),
        (1, 1, DType::F32, usize::MAX),
    ] {
        let (config, gradients) =
            (Config::new(samples, batch_size).unwrap(), [Gradient::new(dtype, len); 2]);
        Elastic::start_in(group_of_one(), config, &gradients, &mut vec![0f32]).unwrap_err();
    }
}

#[test]
fn a_spike_does_not_come_back_through_the_residuals() {
    const LEN: usize = 20_000;
    let mut options = Options::default();
    options.transport = Transport::Tcp;
    testing::run(2, &options, |group| {
        let (mut config, state) = (Config::new(2, 2).unwrap(), &mut Vec::<f32>::new());
        config.compress = Some(Compression::Int4);
        let gradients = [Gradient::new(DType::F32, LEN)];
        let mut job = Elastic::start_in(Arc::new(group), config, &gradients, state).unwrap();
        for scale in [1.0, 1e6, 1.0] {
            let gradient = Vec::from_iter((0..LEN).map(|index| (index as f32).sin() * scale));
            while job.next_batch(state).unwrap().is_some() {
                job.add(0, &gradient).unwrap();
            }
            let mut mean = vec![0f32; LEN];
            job.mean(0, &mut mean).unwrap();
            assert!(mean.iter().zip(gradient).all(|(got, it)| (got - it).abs() < 0.3 * scale));
        }
        job.finish(state).unwrap();
    });
}
