//! Each operator's rule is compared with whole runs in `cargo xtask interop onnx-infer`.

use rankwise_onnx::{OnnxModel, Options, Rows};

use crate::build::{self, F32, field, input, node, output};
use crate::{assert_fails, load};

fn parts(nodes: &[&str]) -> Vec<Vec<u8>> {
    let ports = [input("x", F32, "n 4"), output("y", F32, "n 4")];
    nodes.iter().map(|it| node(it)).chain(ports).collect()
}

fn rows(model: &OnnxModel) -> Rows {
    model.rows(&[(&[100, 4], true)], &["y"]).unwrap()
}

#[test]
fn the_graph_decides_and_a_doubt_names_its_node() {
    let decide = |nodes| rows(&load(&parts(nodes)));
    assert_eq!(decide(&["Softmax x -> y axis=1"]), Rows::Independent);
    let quantised = ["DynamicQuantizeLinear x -> q s z", "DequantizeLinear q s z -> y"];
    assert_eq!(decide(&quantised), Rows::SharingScales);
    for (nodes, words) in [
        (&["Softmax x -> s axis=0", "Neg s -> y"][..], "the Softmax node \"s\""),
        (&["Frobnicate -> f", "Add x f -> y"], "the Frobnicate node \"f\""),
        (&["Neg y -> y"], "\"y\" is used before"),
    ] {
        assert!(matches!(decide(nodes), Rows::Unproven(doubt) if doubt.contains(words)), "{words}");
    }
    assert_fails(load(&parts(&["Neg x -> y"])).rows(&[], &["y"]), "does not take 0 inputs");
}

#[test]
fn a_function_that_calls_itself_is_a_doubt() {
    let call = |from, to| [field(1, from), field(2, to), field(4, "F"), field(7, "local")].concat();
    let ports = [field(1, "F"), field(10, "local"), field(4, "a"), field(5, "b")].concat();
    let function = field(25, [ports, field(7, call("a", "b"))].concat());
    let graph = build::model(&[parts(&[]), vec![field(1, call("x", "y"))]].concat());
    let model = OnnxModel::from_bytes([graph, function].concat(), &Options::default()).unwrap();
    assert!(matches!(rows(&model), Rows::Unproven(doubt) if doubt.contains("too deeply")));
}

/// The library checks a node only when an engine is made, which may be later.
#[test]
fn no_malformed_node_causes_a_panic() {
    let operators = "Add ArgMax Attention BatchNormalization Concat ConstantOfShape Conv \
        ConvTranspose CumSum DepthToSpace DequantizeLinear Einsum Expand Flatten Gather \
        GatherElements GatherND Gemm GlobalMaxPool GridSample If LayerNormalization Loop LSTM \
        MatMul MaxPool OneHot Pad Range ReduceProd Reshape Resize RotaryEmbedding Scan \
        ScatterElements Shape Size Slice Softmax Split Squeeze Tile TopK Transpose Trilu \
        Unsqueeze Where";
    let values = ["x", "count", "scalar", "empty", "least", "one"];
    let integers = |name, shape, values: &[i64]| {
        let bytes = Vec::from_iter(values.iter().flat_map(|it| it.to_le_bytes()));
        build::weight(name, build::I64, shape, &bytes)
    };
    let weights = [
        integers("scalar", &[], &[i64::MAX]),
        integers("empty", &[0], &[]),
        integers("least", &[2], &[i64::MIN, -1]),
        integers("one", &[1], &[1]),
    ];
    for operator in operators.split_whitespace() {
        for (len, choice) in (0..4).flat_map(|len| (0..6usize.pow(len)).map(move |it| (len, it))) {
            let inputs = Vec::from_iter((0..len).map(|at| values[choice / 6usize.pow(at) % 6]));
            let odd = format!("{operator} {} -> y axis={}", inputs.join(" "), choice % 3);
            let model = load(&[parts(&["Shape x -> count", &odd]), weights.to_vec()].concat());
            assert_ne!(rows(&model), Rows::SharingScales, "{odd}");
        }
    }
}
