//! Watching code that has no graph.

use rankwise_watch::{Error, Finding, Watch};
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
