//! What `RANKWISE_WATCH` may say: conditions, each with an optional value and an optional `@NODE`.

use rankwise_devices::TensorRef;

use crate::condition::{Comparison, Condition, Measure, Threshold};
use crate::numbers::{NonFinite, Statistics};

const CHOICES: &str = "nan, inf, overflow, drift, all_zero, not_changed, change_too_large, \
    change_too_small, initialization, range=LOW..HIGH, or a comparison such as max>1e4 or \
    abs_mean<1e-8, each with an optional @NODE";
/// What PyTorch's wrappers add to the names of the modules in them.
const WRAPPERS: [&str; 4] =
    ["module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"];
const COMPARISONS: [(&str, &str); 4] =
    [(">=", "_ge="), ("<=", "_le="), (">", "_gt="), ("<", "_lt=")];

#[derive(Clone, Debug, Default)]
pub(crate) struct Rules {
    /// Those that one rank can test by itself.
    pub local: Vec<Rule>,
    pub drift: Vec<Rule<()>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Rule<C = Condition> {
    /// As it was written.
    pub text: String,
    pub condition: C,
    /// A node or a scope. Without one, all are watched.
    pub target: Option<String>,
}

impl<C> Rule<C> {
    pub fn names(&self, node: &str) -> bool {
        self.target.as_deref() == Some(node)
    }

    pub fn covers(&self, node: &str) -> bool {
        let rest = node.strip_prefix(self.target.as_deref().unwrap_or(node));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// As [`covers`](Self::covers), for an operation's name.
    pub fn covers_module(&self, name: &str) -> bool {
        let Some(target) = &self.target else { return true };
        let is_under = |scope: &str| {
            let rest = name.strip_prefix(scope.trim_end_matches('.'));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['/', '.', '#', ':']))
        };
        // A target may be copied from a wrapped model's names, which are not those reported.
        let parts = target.split_inclusive(['/', '.']);
        let bare = parts.filter(|it| !WRAPPERS.contains(&it.trim_end_matches('.')));
        is_under(target) || is_under(&String::from_iter(bare))
    }
}

impl Rule {
    /// With no target, a threshold passes over integers and bools, which are mostly indices and masks.
    pub fn measures(&self, node: &str, tensor: TensorRef<'_>) -> bool {
        let is_real = tensor.element_type().dtype().is_none_or(|dtype| dtype.is_float());
        !self.condition.is_about_non_finite() && (self.names(node) || is_real && self.covers(node))
    }
}

/// The first of `rules` that a tensor's statistics hit, and how. A `-inf` is taken for a mask.
pub(crate) fn first_hit<'a>(
    rules: &[&'a Rule],
    tensor: TensorRef<'_>,
    previous: Option<TensorRef<'_>>,
) -> rankwise_devices::Result<Option<(&'a Rule, String)>> {
    if rules.is_empty() {
        return Ok(None);
    }
    let statistics = Condition::gather(rules.iter().map(|it| &it.condition), tensor, previous)?;
    if let found @ (NonFinite { nan: true, .. } | NonFinite { positive: true, .. }) =
        statistics.non_finite()
    {
        return Ok(Some((rules[0], format!("has {}, so it can't be compared", found.name()))));
    }
    Ok(first_passed(rules, &statistics))
}

/// The same for the finite elements alone.
pub(crate) fn first_passed<'a>(
    rules: &[&'a Rule],
    statistics: &Statistics,
) -> Option<(&'a Rule, String)> {
    let &rule = rules.iter().find(|it| it.condition.is_hit(statistics))?;
    let measured = rule.condition.thresholds().first().and_then(|Threshold { measure, .. }| {
        Some(format!("has {} {:?}", measure.name(), measure.of(statistics)? as f32))
    });
    Some((rule, measured.unwrap_or_else(|| "has not changed".into())))
}

pub(crate) fn parse(text: &str) -> Result<Rules, String> {
    if rankwise_settings::switch(text) == Ok(true) {
        return parse("nan");
    }
    let items = text.split([',', ';', '\n']).map(str::trim).filter(|item| !item.is_empty());
    let mut rules = Vec::new();
    for item in items {
        let words = item.split_whitespace().map(rule).collect::<Result<Vec<_>, _>>();
        match (rule(item), words) {
            // `nan inf` is a list, unlike `max > 5` and `nan@my layer`.
            (_, Ok(several)) => rules.extend(several),
            (one, _) => rules.push(one?),
        }
    }
    if rules.is_empty() {
        return Err(format!("names no condition. Use {CHOICES}"));
    }
    let mut sorted = Rules::default();
    for Rule { text, condition, target } in rules {
        match condition {
            Some(condition) => sorted.local.push(Rule { text, condition, target }),
            None => sorted.drift.push(Rule { text, condition: (), target }),
        }
    }
    Ok(sorted)
}

/// `drift` has no condition.
fn rule(text: &str) -> Result<Rule<Option<Condition>>, String> {
    let (test, target) = text.split_once('@').map_or((text, None), |it| (it.0, Some(it.1.trim())));
    if target == Some("") {
        return Err(format!("{text:?} names no node after its @"));
    }
    let target = target.map(|it| it.trim_end_matches(['*', '/'])).filter(|it| !it.is_empty());
    let spelt = |test: String, (sign, word): &(&str, &str)| test.replacen(sign, word, 1);
    let test = COMPARISONS.iter().fold(test.to_lowercase(), spelt);
    let (name, value) = test.split_once('=').map_or((&*test, None), |it| (it.0, Some(it.1.trim())));
    let words = Vec::from_iter(name.split(['_', '-', ' ']).filter(|word| !word.is_empty()));
    let name = words.join("_");
    let condition = match (&*name, value) {
        ("drift", None) => Ok(None),
        ("drift", Some(_)) => Err("takes no value".into()),
        _ => condition(name.strip_prefix("tensor_").unwrap_or(&name), value).map(Some),
    };
    let condition = condition.map_err(|problem| format!("{text:?} {problem}"))?;
    Ok(Rule { text: text.into(), condition, target: target.map(String::from) })
}

fn condition(name: &str, value: Option<&str>) -> Result<Condition, String> {
    let given = |default: Option<f64>| {
        let needed = || default.ok_or_else(|| format!("needs a number, as in {name}=100"));
        value.map_or_else(needed, number)
    };
    let threshold = |name: &str, default: Option<f64>| -> Result<Vec<Threshold>, String> {
        // A range has a form of its own, with its ends.
        let known = Threshold::named(name, 0.0).filter(|_| !name.starts_with("range_"));
        let known = known.ok_or_else(|| format!("is no condition. Use {CHOICES}"))?;
        Ok(vec![Threshold { limit: given(default)?, ..known }])
    };
    let one = |name, default| threshold(name, default).map(Condition::Thresholds);
    let plain = |condition| value.map_or(Ok(condition), |_| Err("takes no value".into()));
    match name {
        "nan" | "nans" => plain(Condition::Nan),
        "inf" | "infs" | "infinity" => plain(Condition::Infinity),
        "overflow" | "general_overflow" | "nonfinite" | "non_finite" => plain(Condition::NonFinite),
        "all_zero" => one("zero_percentage_ge", Some(100.0)),
        "initialization" | "initialisation" => {
            threshold("zero_percentage_ge", Some(100.0)).map(Condition::Initial)
        }
        "too_large" => one("abs_mean_gt", None),
        "too_small" => one("abs_mean_lt", None),
        "not_changed" => {
            let (relative, absolute) = Condition::TOLERANCES;
            Ok(Condition::Unchanged { relative: given(Some(relative))?, absolute })
        }
        "change_too_large" => one("abs_mean_update_ratio_gt", Some(0.1)),
        "change_too_small" => one("abs_mean_update_ratio_lt", Some(1e-4)),
        "range" => {
            let ends = value.and_then(|value| value.split_once(".."));
            let (start, end) = ends.ok_or("needs two ends, as in range=-1..1")?;
            let (start, end) = (number(start.trim())?, number(end.trim_start_matches('=').trim())?);
            if start > end {
                return Err("ends before it starts".into());
            }
            let (measure, comparison) = (Measure::RangePercentage(start, end), Comparison::Below);
            Ok(Condition::Thresholds(vec![Threshold { measure, comparison, limit: 100.0 }]))
        }
        _ => one(name, None),
    }
}

fn number(text: &str) -> Result<f64, String> {
    let number = text.trim_end_matches('%').replace('_', "").parse().ok();
    number
        .filter(|it: &f64| !it.is_nan())
        .ok_or_else(|| format!("has {text:?} in place of a number"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meaning(text: &str) -> Vec<(Condition, Option<String>)> {
        let rules = parse(text).unwrap_or_else(|problem| panic!("{text}: {problem}"));
        rules.local.into_iter().map(|rule| (rule.condition, rule.target)).collect()
    }

    #[test]
    fn a_watch_may_be_typed_in_many_ways() {
        for forms in [
            &["nan", "NaN", "1", "TRUE", "nan,", "nan@*"][..],
            &["nan,inf", "nan inf", "NAN; Inf", "nan,\r\n infinity"],
            &["overflow", "non-finite", "tensor_general_overflow"],
            &["max>1e4@a/B", "MAX > 10_000 @ a/B/", "max_gt=10000.0@a/B/*", "max-gt = +1E4@a/B"],
            &["all_zero", "all-zero=100", "All Zero = 100%"],
            &["range=-1..1e-3", "range = -1.0 ..= 0.001"],
        ] {
            forms.iter().for_each(|form| assert_eq!(meaning(form), meaning(forms[0]), "{form}"));
        }
        let condition = Condition::Thresholds(vec![Threshold {
            measure: Measure::AbsMean,
            comparison: Comparison::AtMost,
            limit: -1e-8,
        }]);
        assert_eq!(meaning("abs_mean<=-1e-8@My layer"), [(condition, Some("My layer".into()))]);
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, words) in [
            ("nna", "\"nna\" is no condition. Use nan, inf"),
            ("max>0,1", "\"1\" is no condition"),
            ("max>1,000", "\"000\" is no condition"),
            ("max>1k", "has \"1k\" in place of a number"),
            ("max>nan", "in place of a number"),
            ("max=5", "is no condition"),
            ("max_gt", "needs a number"),
            ("range_percentage<5", "is no condition"),
            ("nan=0", "takes no value"),
            ("drift=1", "takes no value"),
            ("nan@", "names no node"),
            ("range=2..1", "ends before it starts"),
            (",", "names no condition"),
        ] {
            let problem = parse(text).unwrap_err();
            assert!(problem.contains(words), "{text}: {problem}");
        }
    }

    #[test]
    fn a_target_covers_itself_and_its_scope() {
        let rule = parse("nan@layer1").unwrap().local.remove(0);
        let nodes = ["layer1", "layer1/tanh#3", "layer10/tanh#4", "gradients/layer1/mul#9"];
        assert_eq!(nodes.map(|node| rule.covers(node)), [true, true, false, false]);
    }
}
