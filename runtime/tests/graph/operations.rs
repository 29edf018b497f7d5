use rankwise_runtime::*;

use crate::support::*;

#[test]
pub fn rust_operators_work_on_values_references_and_numbers() {
    let graph = Graph::new();
    let x = graph.constant(tensor(&[1.0f32, 2.0], &[2]));
    assert_eq!(floats(&compute(&(-(10.0 - &x * 2) / x.clone() + &x % 2.0), &[])), [-7.0, -3.0]);
    let n = graph.constant(tensor(&[5i32, -6], &[2]));
    assert_eq!(compute(&((!&n << 1 | 1) ^ (3 & &n)), &[]).to_vec::<i32>().unwrap(), [-12, 9]);
    let chosen = (n.gt(0) & x.le(1.0)).select(&x.pow_const(0.0), x.clamp(0.0, 1.5));
    assert_eq!(floats(&compute(&chosen, &[])), [1.0, 1.5]);
}

#[test]
pub fn views_and_joins_move_the_right_elements() {
    let graph = Graph::new();
    let x = graph.constant(counting(&[2, 3]));
    let cases: [(Value, &[usize], &[u8]); 9] = [
        (x.t(), &[3, 2], &[0, 3, 1, 4, 2, 5]),
        (x.t().reshape([2, 3]), &[2, 3], &[0, 3, 1, 4, 2, 5]),
        (x.unsqueeze(-1).permute(&[1, 2, 0]).slice(0, 1..=1), &[1, 1, 2], &[1, 4]),
        (x.slice_by(1, .., 2), &[2, 2], &[0, 2, 3, 5]),
        (x.slice(-1, -2..).slice(0, ..-1), &[1, 2], &[1, 2]),
        (x.slice(0, 1..1), &[0, 3], &[]),
        (x.slice(1, 2..).broadcast_to([2, 2, 2]), &[2, 2, 2], &[2, 2, 5, 5, 2, 2, 5, 5]),
        (
            graph.concat(&[&x.slice(1, 2..), &x.slice(1, ..0), &x], 1),
            &[2, 4],
            &[2, 0, 1, 2, 5, 3, 4, 5],
        ),
        (x.size(1, DType::F32).broadcast_to([2]), &[2], &[3, 3]),
    ];
    for (value, shape, expected) in cases {
        let got = compute(&value, &[]);
        assert_eq!(got.shape(), shape);
        assert_eq!(
            floats(&got),
            Vec::from_iter(expected.iter().map(|&x| f32::from(x))),
            "{value:?}"
        );
    }
}

#[test]
pub fn reductions_work_along_any_axis() {
    let x = Graph::new().constant(counting(&[2, 3]));
    let values = [x.sum(0), x.mean(-1), x.t().max(0), x.min(0), x.sum_all(), x.t().mean_all()];
    let got = Vec::from_iter(compute_all(&values.each_ref(), &[]).0.iter().map(floats));
    let expected: [&[f32]; 6] =
        [&[3., 5., 7.], &[1., 4.], &[2., 5.], &[0., 1., 2.], &[15.], &[2.5]];
    assert_eq!(got, expected);
}

/// The product of operands that have been broadcast to the same batch axes.
fn plain_product(a: &Tensor, b: &Tensor) -> Vec<f32> {
    let (&[.., rows, inner], &[.., columns]) = (a.shape(), b.shape()) else { panic!() };
    let batches: usize = a.shape()[..a.shape().len() - 2].iter().product();
    let (a, b) = (floats(a), floats(b));
    let element = |at: usize| {
        let (row, batch, column) = (at / columns, at / columns / rows, at % columns);
        (0..inner).map(|k| a[row * inner + k] * b[(batch * inner + k) * columns + column]).sum()
    };
    (0..batches * rows * columns).map(element).collect()
}

#[test]
pub fn products_read_batched_transposed_and_sliced_operands_without_copies() {
    let cases: [(&[usize], &[usize], &[usize]); 7] = [
        (&[], &[], &[]),
        (&[3], &[], &[3]),
        (&[], &[3], &[3]),
        (&[2, 3], &[2, 3], &[2, 3]),
        (&[2, 1], &[3], &[2, 3]),
        (&[2, 3], &[1, 1], &[2, 3]),
        (&[0], &[], &[0]),
    ];
    for ((left, right, batch), form) in
        cases.into_iter().flat_map(|case| [0, 1, 2, 3, 4].map(|it| (case, it)))
    {
        let graph = Graph::new();
        let inner = if form == 4 { 0 } else { 9 };
        let operand =
            |batch: &[usize], rows: usize, columns: usize, is_transposed| match is_transposed {
                true => graph.constant(random(&[batch, &[columns, rows]].concat(), 1)).t(),
                false if form == 0 => {
                    graph.constant(random(&[batch, &[rows, columns]].concat(), 2))
                }
                false => graph
                    .constant(random(&[batch, &[rows, 2 * columns]].concat(), 3))
                    .slice_by(-1, .., 2),
            };
        let (a, b) =
            (operand(left, 5, inner, form & 1 == 1), operand(right, inner, 11, form & 2 == 2));
        let (got, summary) = compute_all(&[&a.matmul(&b)], &[]);
        // BLAS, on a GPU, can't read an operand that skips columns.
        let is_copied = DEVICE.get() != DeviceId::Cpu && matches!(form, 1 | 2 | 4);
        assert!(is_copied || (summary.copies, summary.arena_bytes) == (0, 0), "{summary:?}");
        assert_eq!(summary.products, 1);
        let a = compute(&a.broadcast_to([batch, &[5, inner]].concat()), &[]);
        let b = compute(&b.broadcast_to([batch, &[inner, 11]].concat()), &[]);
        assert_close(&floats(&got[0]), &plain_product(&a, &b), 1e-5);
    }
}

#[test]
pub fn products_take_vectors_and_every_float() {
    let graph = Graph::new();
    let (m, v) = (graph.constant(counting(&[2, 2])), graph.constant(tensor(&[1.0f32, 2.0], &[2])));
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        let product = |a: &Value, b: &Value| {
            let product = a.cast(dtype).matmul(&b.cast(dtype));
            assert_eq!(product.fact().unwrap().element_type, dtype.into());
            floats(&compute(&product.cast(DType::F32), &[]))
        };
        assert_eq!([product(&m, &v), product(&v, &m)], [[2.0, 8.0], [4.0, 7.0]]);
        assert_eq!(product(&v, &v), [5.0]);
    }
}

#[test]
fn threads_change_no_bit_of_a_product() {
    let graph = Graph::new();
    let a = graph.constant(random(&[5, 101, 520], 1));
    let name = define(&[&a.matmul(&graph.constant(random(&[5, 520, 390], 2)))], &[], &graph);
    let run = |threads| Session::builder(&graph).jit(jit(true, threads)).build()?.run(&name, &[]);
    assert!(bytes(&run(1).unwrap()[0]) == bytes(&run(3).unwrap()[0]));
}

#[test]
pub fn lookups_take_any_integer_and_refuse_an_index_out_of_range() {
    let graph = Graph::new();
    let (table, ids) =
        (graph.constant(counting(&[2, 3])).t(), graph.input("ids", DType::I64, ["n"]));
    let good = tensor(&[2i64, 0, 2], &[3]);
    for dtype in DType::ALL.iter().copied().filter(|it| it.is_integer()) {
        let rows = compute(&table.lookup(&ids.cast(dtype)), &feeds!["ids" => &good]);
        assert_eq!(floats(&rows), [2.0, 5.0, 0.0, 3.0, 2.0, 5.0]);
    }
    let picked = table.pick(&ids);
    assert_eq!(
        floats(&compute(&picked, &feeds!["ids" => &tensor(&[1i64, 0, 1], &[3])])),
        [3., 1., 5.]
    );
    assert_says(failure(&picked, &feeds!["ids" => &good]), "index 2, at place 0, is not in 0..2");
    let message =
        failure(&table.lookup(&ids).named("rows"), &feeds!["ids" => &tensor(&[0i64, -1], &[2])]);
    assert_says(&message, "node rows, built at runtime/tests/graph/operations.rs");
    assert_says(&message, "index -1, at place 1, is not in 0..3");
}

#[test]
pub fn softmax_cross_entropy_and_layer_norm_are_right_even_for_large_values() {
    let graph = Graph::new();
    let x = graph
        .constant(tensor(&[1000.0f32, 1001.0, 1002.0, -50.0, 100.0, f32::NEG_INFINITY], &[2, 3]));
    let p = [0.090_030_57, 0.244_728_47, 0.665_240_96];
    assert_close(&floats(&compute(&x.softmax(1), &[])), &[p[0], p[1], p[2], 0.0, 1.0, 0.0], 1e-6);
    let logs = floats(&compute(&x.log_softmax(-1), &[]));
    assert_close(&logs[..5], &[p[0].ln(), p[1].ln(), p[2].ln(), -150.0, 0.0], 1e-6);
    let losses = compute(&x.cross_entropy(&graph.constant(tensor(&[1u8, 0], &[2]))), &[]);
    assert_close(&floats(&losses), &[-p[1].ln(), 150.0], 1e-6);

    let (scale, bias) = (graph.literal(2.0, DType::F32), graph.constant(counting(&[3])));
    let step = 2.0 / (2.0f32 / 3.0 + 0.25).sqrt();
    let normal = compute(&x.slice(0, ..1).layer_norm(&scale, &bias, 0.25), &[]);
    assert_close(&floats(&normal), &[-step, 1.0, 2.0 + step], 1e-6);
}

#[test]
pub fn quantising_in_a_graph_is_quantising_a_tensor() {
    let x = tensor(&[-100.0f32, -0.75, -0.25, f32::NAN, 0.3, 1.25, 2.0, 3.1, 100.0], &[3, 3]);
    for &kind in QuantizedKind::ALL {
        let quantization = Quantization::new(kind, 0.5, 3).unwrap();
        let (stored, expected) = (
            Graph::new().constant(x.clone()).quantize(quantization),
            x.quantize(quantization).unwrap(),
        );
        assert_eq!(compute(&stored, &[]).element_type(), quantization.into());
        assert_eq!(bytes(&compute(&stored, &[])), bytes(&expected));
        let part =
            expected.permute(&[1, 0]).unwrap().slice(0, 1..3, 1).unwrap().dequantize().unwrap();
        assert_eq!(floats(&compute(&stored.t().slice(0, 1..).dequantize(), &[])), floats(&part));
        assert_says(stored.tanh().id().unwrap_err(), "dequantize it first");
    }
}

#[test]
fn a_dtype_that_kernels_lack_is_refused_where_it_enters() {
    for &dtype in DType::ALL.iter().filter(|it| !rankwise_jit::DTYPES.contains(it)) {
        let graph = Graph::new();
        let zeros = Tensor::zeros(&Device::cpu(), dtype, &[2]).unwrap();
        for value in [
            graph.input("x", dtype, [2]) + 1,
            graph.constant(zeros),
            graph.literal(1, dtype),
            graph.constant(counting(&[2])).cast(dtype),
        ] {
            assert_says(value.id().unwrap_err(), &format!("graphs do not compute in {dtype}"));
        }
    }
}

#[test]
fn layers_of_f16_do_not_overflow_on_the_way() {
    let graph = Graph::new();
    let half =
        |numbers: &[f32]| graph.constant(tensor(numbers, &[1, numbers.len()])).cast(DType::F16);
    let first = |value: Value| {
        assert_eq!(value.fact().unwrap().element_type, DType::F16.into());
        floats(&compute(&value.cast(DType::F32), &[]))[0]
    };
    assert_eq!(first(half(&[300.0, -300.0]).layer_norm(&half(&[2.0]), &half(&[1.0]), 1e-5)), 3.0);
    let (logits, class) = (half(&vec![0.0; 1 << 16]), graph.constant(tensor(&[0u8], &[1])));
    assert_eq!(first(logits.softmax(-1)), 1.0 / 65536.0);
    let losses = [-first(logits.log_softmax(-1)), first(logits.cross_entropy(&class))];
    assert_close(&losses, &[65536f32.ln(); 2], 1e-3);
}
