//! Random programs: fused and compiled, they give the bits of one interpreted operation at a time.

use fastrand::Rng;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankwise_jit::{DTYPES, DType, Expr, Op, Program, Reduction, Scalar};

use crate::array::{Array, Call, Number, edges, run};
use crate::layouts::{broadcast, part_of};
use crate::{COMPILED, INTERPRETED, Target};

/// An expression, and its value over the whole iteration shape as computed step by step.
struct Term {
    expr: Expr,
    value: Array,
}

struct Builder {
    shape: Vec<usize>,
    axis: isize,
    terms: Vec<Term>,
}

impl Builder {
    fn push(&mut self, expr: Expr, value: &Array) {
        let (values, shape) = (broadcast(value, &self.shape), self.shape.clone());
        self.terms.push(Term { expr, value: Array { dtype: value.dtype, shape, values } });
    }

    fn add(&mut self, operands: &[usize], build: impl Fn(&[Expr]) -> Expr) -> usize {
        let terms = Vec::from_iter(operands.iter().map(|&operand| &self.terms[operand]));
        let inputs = Vec::from_iter(
            terms.iter().enumerate().map(|(at, term)| Expr::input(at, term.value.dtype)),
        );
        let alone = Program::builder().axis(self.axis).output(build(&inputs)).build().unwrap();
        let value =
            run(&INTERPRETED, &alone, &Vec::from_iter(terms.iter().map(|term| term.value.clone())));
        let expr = build(&Vec::from_iter(terms.iter().map(|term| term.expr.clone())));
        self.push(expr, &value[0]);
        self.terms.len() - 1
    }

    /// Adds an operation on recent terms, which are cast to a dtype that it takes.
    fn step(&mut self, (choice, picks): (usize, [usize; 4])) {
        let operands = picks.map(|pick| self.terms.len() - 1 - pick % self.terms.len());
        let own = self.terms[operands[0]].value.dtype;
        let dtypes = [own, DType::F32, DType::I32].into_iter();
        let mut cast = |operand: usize, dtype| self.add(&[operand], |it| it[0].cast(dtype));
        if let Some(&op) = Op::ALL.get(choice) {
            let wanted = |dtype| {
                Vec::from_iter(
                    (0..op.arity())
                        .map(|at| if (op, at) == (Op::Select, 0) { DType::Bool } else { dtype }),
                )
            };
            let dtypes = dtypes.map(wanted).find(|dtypes| op.result_dtype(dtypes).is_ok()).unwrap();
            let operands =
                Vec::from_iter(operands.into_iter().zip(dtypes).map(|(at, dtype)| cast(at, dtype)));
            self.add(&operands, |operands| Expr::apply(op, operands));
        } else if let Some(&dtype) = DTYPES.get(choice - Op::ALL.len()) {
            cast(operands[0], dtype);
        } else {
            let reduction = Reduction::ALL[choice % Reduction::ALL.len()];
            let dtype =
                dtypes.filter_map(|dtype| reduction.result_dtype(dtype).ok()).next().unwrap();
            let operand = cast(operands[0], dtype);
            self.add(&[operand], |it| it[0].reduce(reduction));
        }
    }
}

type Steps = Vec<(usize, [usize; 4])>;

fn steps() -> impl Strategy<Value = Steps> {
    prop::collection::vec(
        (0..Op::ALL.len() + DTYPES.len() + 24, [0..3usize, 0..9, 0..9, 0..99]),
        1..16,
    )
}

fn shapes() -> impl Strategy<Value = Vec<usize>> {
    let length = prop_oneof![8 => 1..9usize, 4 => 9..70usize, 1 => 2040..2200usize];
    prop::collection::vec(length, 1..4)
        .prop_filter("too large", |shape| shape.iter().product::<usize>() < 9000)
}

fn check(target: &Target, steps: Steps, shape: Vec<usize>, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let axis = rng.isize(-(shape.len() as isize)..shape.len() as isize);
    let mut builder = Builder { shape: shape.clone(), axis, terms: Vec::new() };
    let dtypes = [(); 3].map(|()| if rng.bool() { DType::F32 } else { DTYPES[rng.usize(..13)] });
    let [scalar, constant] = [0, 1].map(|at| Array::random(dtypes[at], &[], &mut rng));
    let scalars: &[Scalar] = &[scalar.values[0].scalar()];
    builder.push(Expr::scalar(0, scalar.dtype), &scalar);
    builder.push(Expr::constant(constant.values[0].scalar(), constant.dtype), &constant);
    let inputs = &[0, 1, 2].map(|index| {
        let shape = if index == 2 { shape.clone() } else { part_of(&shape, &mut rng) };
        let mut input = Array::random(dtypes[index], &shape, &mut rng);
        let edge: Number = rng.choice(edges(input.dtype)).unwrap();
        *rng.choice(&mut input.values).unwrap() = edge;
        builder.push(Expr::input(index, input.dtype), &input);
        input
    });
    steps.into_iter().for_each(|step| builder.step(step));

    let last = builder.terms.len() - 1;
    let updated = builder.add(&[last], |it| it[0].cast(dtypes[2]));
    let outputs =
        [updated, last, rng.usize(..last), rng.usize(..last), 0].map(|at| &builder.terms[at]);
    let program = Program::builder().axis(axis).update(2, outputs[0].expr.clone());
    let program = outputs[1..].iter().fold(program, |all, term| all.output(term.expr.clone()));
    let program = program.build().unwrap();
    for scatter in [None, Some(seed)] {
        let found = Call { inputs, scalars, updates: Some(2), scatter }.run(target, &program);
        for (index, (found, term)) in found.into_iter().zip(outputs).enumerate() {
            let found = Array { values: broadcast(&found, &shape), shape: shape.clone(), ..found };
            found.assert_same(&term.value, (index, &program));
        }
    }
}

fn config(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(cases.into());
    ProptestConfig {
        cases,
        rng_seed,
        max_shrink_iters: 50,
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config(64))]

    #[test]
    fn compiled(steps in steps(), shape in shapes(), seed: u64) {
        check(&COMPILED, steps, shape, seed);
    }
}

proptest! {
    #![proptest_config(config(1000))]

    #[test]
    fn interpreted(steps in steps(), shape in shapes(), seed: u64) {
        check(&INTERPRETED, steps, shape, seed);
    }
}

#[cfg(feature = "cuda")]
mod gpu {
    use super::*;

    proptest! {
        #![proptest_config(config(40))]

        #[test]
        #[ignore = "needs a GPU"]
        fn compiled(steps in steps(), shape in shapes(), seed: u64) {
            check(&crate::gpu::GPU, steps, shape, seed);
        }
    }
}
