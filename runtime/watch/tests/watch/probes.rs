//! Watching code that has no graph.

use rankwise_watch::Phase::{Backward, Forward, Gradient, Input};
use rankwise_watch::{Error, Finding, Operation, Phase, Watch};
use tempfile::TempDir;

use crate::support::*;

/// Reports `mask`, `a` and `b` in each step.
fn report(watch: &str, dumps: &TempDir, steps: &[[f32; 2]]) -> Option<Finding> {
    let mut probe = Watch::new(options(watch, dumps)).unwrap().probe();
    let outcome = steps.iter().try_for_each(|[a, b]| {
        probe.report("mask", &row(&[0.0, -INF]))?;
        probe.report_slice("a", &[*a], &[1])?;
        probe.report_slice("b", &[*b], &[1])?;
        probe.end_step()
    });
    outcome.err().map(|error: Error| error.finding().unwrap().clone())
}

#[test]
fn a_nan_is_put_down_to_the_infinity_before_it_and_not_to_a_mask_or_one_that_passed() {
    let dumps = TempDir::new().unwrap();
    let steps = [[INF, 1.0], [1.0, 1.0], [1.0, -INF], [INF, INF], [f32::NAN, 1.0]];
    assert_eq!(report("nan", &dumps, &steps[..4]), None);
    let found = report("nan", &dumps, &steps).unwrap();
    assert_eq!((found.step, &*found.node, saved(&found, 0)), (3, "b", vec![-INF]));
    assert_eq!(found.deed, "was the first report with an infinity, before a NaN in a at step 5");
    assert!(found.location.starts_with(file!()));
    assert_eq!(report("inf", &dumps, &steps).unwrap().node, "a");
}

#[test]
fn reports_have_thresholds_and_changes_too() {
    let (dumps, steps) = (TempDir::new().unwrap(), [[1.0, 2.0], [5.0, 3.0], [6.0, 3.0]]);
    for (watch, step, node) in [("max>4", 2, "a"), ("max>2@b", 2, "b"), ("not_changed@b", 3, "b")] {
        let found = report(watch, &dumps, &steps).unwrap();
        assert_eq!((found.step, &*found.node), (step, node), "{watch}");
    }
}

#[test]
fn an_infinity_that_has_long_been_harmless_is_not_blamed() {
    let steps = [vec![[INF, 1.0]; 8], vec![[INF, INF], [INF, f32::NAN]]].concat();
    let found = report("nan", &TempDir::new().unwrap(), &steps).unwrap();
    assert_eq!((found.step, &*found.node), (9, "b"));
}

/// Reports a chain of operations, each of which reads the one before it.
fn follow(watch: &str, chain: &[(&str, Phase, f32)], loss_scale: Option<f64>) -> Option<Finding> {
    let dumps = TempDir::new().unwrap();
    let mut probe = Watch::new(options(watch, &dumps)).unwrap().probe();
    probe.end_step().unwrap();
    let tensors = Vec::from_iter(chain.iter().map(|it| row(&[1.0, it.2])));
    let outcome = chain.iter().enumerate().try_for_each(|(at, &(name, phase, _))| {
        let reads =
            Vec::from_iter(at.checked_sub(1).map(|it| (chain[it].0, Some(tensors[it].as_ref()))));
        let mut operation = Operation::new(name, "Layer", phase, ("model.py", 10 + at as u32));
        (operation.place, operation.reads, operation.loss_scale) = (at as u64, &reads, loss_scale);
        probe.report_operation(&operation, &tensors[at])
    });
    let finding = outcome.err()?.finding().unwrap().clone();
    assert_eq!(Finding::load(finding.folder.as_ref().unwrap()).unwrap(), finding);
    Some(finding)
}

#[test]
fn an_operation_has_its_nan_from_what_it_read() {
    let chain =
        [("x", Input, 1.0), ("a.b", Forward, INF), ("c", Forward, INF), ("d", Forward, f32::NAN)];
    assert_eq!(follow("nan", &chain[..3], None), None);
    assert_eq!(follow("nan@c", &chain, None), None);
    for watch in ["nan", "nan@a", "nan@module.a.b", "nan@d"] {
        let found = follow(watch, &chain, None).unwrap();
        assert_eq!(
            (&*found.node, &*found.location, found.phase),
            ("a.b", "model.py:11", Some(Forward))
        );
        assert!(found.deed.ends_with("in the forward pass, which became a NaN in d"), "{found}");
        assert_eq!(found.tensors[0].name, "x");
    }
}

#[test]
fn what_is_masked_or_expected_by_a_loss_scaler_is_no_hit() {
    let masked = [("x", Input, f32::NAN), ("a", Forward, 0.0), ("gradients/a", Backward, f32::NAN)];
    assert_eq!(follow("nan", &masked, None), None);
    assert_eq!(follow("overflow", &[("mask", Input, -INF), ("a", Forward, -INF)], None), None);
    let overflow = [("gradients/a", Backward, INF), ("gradients/a.weight", Gradient, INF)];
    assert_eq!(follow("overflow", &overflow, Some(1.0)), None);
    for loss_scale in [None, Some(1e-4)] {
        assert_eq!(follow("nan", &overflow, loss_scale).unwrap().node, "gradients/a");
    }
}
