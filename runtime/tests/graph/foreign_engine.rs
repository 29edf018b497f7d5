//! The engine operator on an engine that is written here, to see its side of each call.

use std::borrow::Cow;
use std::sync::{Arc, Mutex};

use rankwise_devices::{Stream, TensorMut};
use rankwise_runtime::engine::*;
use rankwise_runtime::*;

use crate::support::*;

/// `copy` is its input. If it has a second output, `positive` is the elements above zero.
#[derive(Clone, Debug)]
struct Sieve {
    ports: Vec<Port>,
    device: Device,
    prepared: Vec<usize>,
    calls: Arc<Mutex<Vec<String>>>,
}

impl Sieve {
    fn new(element_type: impl Into<ElementType>, sieves: bool) -> Arc<Self> {
        let (of, shape) = (element_type.into(), Some(shape!["n"]));
        let mut ports = vec![Port::new("x", of, shape.clone()), Port::new("copy", of, shape)];
        ports.extend(sieves.then(|| Port::new("positive", of, None)));
        Arc::new(Self { ports, device: Device::cpu(), prepared: Vec::new(), calls: Arc::default() })
    }

    fn note(&self, call: String) {
        self.calls.lock().unwrap().push(call);
    }

    fn calls(&self) -> Vec<String> {
        std::mem::take(&mut self.calls.lock().unwrap())
    }
}

impl Format for Sieve {
    fn name(&self) -> &str {
        "sieve"
    }

    fn load(&self, bytes: &[u8]) -> Result<Arc<dyn Model>, EngineError> {
        self.note(format!("load {bytes:?}"));
        Ok(Arc::new(self.clone()))
    }
}

impl Model for Sieve {
    fn format(&self) -> &str {
        "sieve"
    }

    fn to_bytes(&self) -> Result<Cow<'_, [u8]>, EngineError> {
        Ok(vec![4, 2].into())
    }

    fn inputs(&self) -> &[Port] {
        &self.ports[..1]
    }

    fn outputs(&self) -> &[Port] {
        &self.ports[1..]
    }

    fn engine(&self, device: &Device) -> Result<Arc<dyn Engine>, EngineError> {
        self.note("engine".into());
        Ok(Arc::new(Self { device: device.clone(), ..self.clone() }))
    }
}

impl Engine for Sieve {
    fn context(self: Arc<Self>) -> Result<Box<dyn Context>, EngineError> {
        self.note("context".into());
        Ok(Box::new((*self).clone()))
    }
}

impl Context for Sieve {
    fn prepare(&mut self, shapes: &[&[usize]]) -> Result<Needs, EngineError> {
        self.prepared = shapes[0].to_vec();
        let output_shapes = [Some(self.prepared.clone()), None][..self.ports.len() - 1].to_vec();
        Ok(Needs::new(output_shapes, (self.ports.len() == 2).then_some(100)))
    }

    fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        outputs: &mut [Output<'_>],
        workspace: Option<TensorMut<'_>>,
        stream: &Stream,
    ) -> Result<(), EngineError> {
        let x = inputs[0];
        assert!(x.shape() == self.prepared && x.bytes().is_ok());
        assert_eq!(stream.device(), self.device.id());
        if x.shape() == [13] {
            return Err(EngineError::Failed("unlucky".into()));
        }
        assert_eq!(workspace.is_some(), outputs.len() == 1);
        if let Some(mut workspace) = workspace {
            assert_eq!((workspace.shape(), workspace.as_ptr().addr() % 64), (&[100][..], 0));
            workspace.bytes_mut()?.fill(0xFF);
        }
        for output in outputs {
            match output {
                Output::Bound(copy) => {
                    self.note(format!(
                        "run {} {:?} {:?}",
                        x.element_type(),
                        x.as_ptr(),
                        copy.as_ptr()
                    ));
                    copy.reborrow()
                        .view_as(x.element_type(), x.layout().with_offset(0)?)?
                        .copy_from(x)?;
                }
                Output::Dynamic(slot) => {
                    let kept = Vec::from_iter(x.to_vec::<f32>()?.into_iter().filter(|&x| x > 0.0));
                    **slot = Some(Tensor::from_slice(&self.device, &kept, &[kept.len()])?);
                }
            }
        }
        Ok(())
    }
}

#[test]
fn every_type_is_bound_both_ways_without_a_copy() {
    let quantized =
        QuantizedKind::ALL.iter().copied().map(|kind| Quantization::new(kind, 0.5, 1).unwrap());
    let types = rankwise_jit::DTYPES
        .iter()
        .copied()
        .map(ElementType::from)
        .chain(quantized.map(Into::into));
    for element_type in types {
        let (graph, model) = (Graph::new(), Sieve::new(element_type, false));
        let (mut call, mut result_type) = (graph.engine(model.clone()), element_type);
        let x = graph.input("x", element_type, ["length"]);
        if let ElementType::Quantized(quantization) = element_type {
            assert_says(call.call(&[&x]).unwrap_err(), "\"copy\" is quantised; give its scale");
            let own = Quantization::new(quantization.kind(), 2.0, 0).unwrap();
            (call, result_type) = (call.quantized_output("copy", own), own.into());
        }
        let name = define(&[&call.call(&[&x]).unwrap()[0]], &[], &graph);
        let graph = Graph::from_bytes(&graph.to_bytes().unwrap(), &[&*model]).unwrap();
        let data = vec![1; element_type.bytes(5).unwrap()];
        let x = Tensor::from_bytes(&Device::cpu(), element_type, &[5], &data).unwrap();
        let y = session(&graph).run(&name, &feeds!["x" => &x]).unwrap().into_vec().remove(0);
        assert_eq!((y.element_type(), bytes(&y)), (result_type, bytes(&x)));
        let run = format!("run {element_type} {:?} {:?}", x.as_ref().as_ptr(), y.as_ref().as_ptr());
        assert_eq!(model.calls(), ["load [4, 2]", "engine", "context", &run]);
    }
}

#[test]
fn plain_and_quantised_bytes_stand_in_for_each_other() {
    let (graph, halves) = (Graph::new(), Quantization::new(QuantizedKind::I8, 0.5, 0).unwrap());
    let plain = graph.constant(tensor(&[-2i8, 3], &[2]));
    let through = |model, x: &Value| {
        graph.engine(model).quantized_output("copy", halves).call(&[x]).unwrap()[0].clone()
    };
    let y = through(Sieve::new(DType::I8, false), &through(Sieve::new(halves, false), &plain));
    assert_eq!(floats(&compute(&y.dequantize(), &[])), [-1.0, 1.5]);
}

#[test]
fn one_model_serves_several_nodes_and_inputs_are_made_contiguous() {
    let (graph, model) = (Graph::new(), Sieve::new(DType::F32, false));
    let (x, call) = (graph.constant(counting(&[6])), graph.engine(model.clone()));
    let parts = [x.slice_by(0, .., 2), x.slice(0, 4..), x.slice(0, 4..)]
        .map(|it| call.call(&[&it]).unwrap()[0].clone());
    let name = define(&[&graph.concat(&parts.each_ref(), 0)], &[], &graph);
    let mut session = session(&Graph::from_bytes(&graph.to_bytes().unwrap(), &[&*model]).unwrap());
    assert_eq!(floats(&session.run(&name, &[]).unwrap()[0]), [0.0, 2.0, 4.0, 4.0, 5.0, 4.0, 5.0]);
    assert_eq!((session.summary().engines, session.summary().copies), (3, 2));
    assert_eq!(model.calls()[..5], ["load [4, 2]", "engine", "context", "context", "context"]);
    assert_says(
        Graph::from_bytes(&graph.to_bytes().unwrap(), &[]).unwrap_err(),
        "of the format \"sieve\"",
    );
}

#[test]
fn the_operator_checks_its_inputs_and_reports_the_engines_errors() {
    let graph = Graph::new();
    let call = graph.engine(Sieve::new(DType::F32, false)).named("sieve");
    let x = graph.input("x", DType::F32, ["length"]);
    let scale = Quantization::new(QuantizedKind::U8, 1.0, 0).unwrap();
    let refusals = [
        (call.call(&[&x, &x]), "the model takes (x: f32[n]), but got 2 inputs"),
        (call.call_by_name(&[("y", &x)]), "but got: y"),
        (call.call(&[&x.cast(DType::F16)]), "the model takes x: f32[n], not f16[length]"),
        (call.call(&[&x.unsqueeze(0)]), "not f32[1, length]"),
        (call.clone().on(DeviceId::Cuda(0)).call(&[&x]), "is on cuda:0, but its input x is on cpu"),
        (call.clone().quantized_output("y", scale).call(&[&x]), "no output \"y\""),
        (
            call.clone().quantized_output("copy", scale).call(&[&x]),
            "the model gives copy: f32[n], not",
        ),
    ];
    for (refusal, reason) in refusals {
        let error = refusal.unwrap_err();
        assert_says(&error, "node sieve, built at runtime/tests/graph/foreign_engine.rs");
        assert_says(&error, reason);
    }
    let message = failure(&call.call(&[&x]).unwrap()[0], &feeds!["x" => &counting(&[13])]);
    assert!(message.starts_with("node sieve") && message.ends_with(": unlucky"), "{message}");
}

#[test]
fn the_graph_goes_on_after_an_output_whose_shape_depends_on_the_data() {
    let (graph, (device, tracker)) = (Graph::new(), tracked_device());
    let call = graph.engine(Sieve::new(DType::F32, true));
    let (x, total) =
        (graph.input("x", DType::F32, ["n"]), graph.parameter("total", tensor(&[0.0f32], &[])));
    let (early, first) = (x.sum(0), call.call(&[&(&x * 2.0)]).unwrap());
    let second = call.call(&[&(&first["positive"] - 3.0)]).unwrap();
    assert_eq!(second["positive"].fact().unwrap().to_string(), "f32[...]");
    let joined = graph.concat(&[&second["positive"], &first["copy"]], 0);
    let outputs =
        [("joined", &joined), ("positive", &first["positive"]), ("x", &x), ("early", &early)];
    graph.define("main", &outputs, &[]).unwrap();
    graph
        .define("add", &[], &[total.assign(&(&total + second["positive"].sum_all() + &early))])
        .unwrap();

    // The same again, from inside an engine.
    let outer = Graph::new();
    let model = Arc::new(GraphModel::new(&graph, "main").unwrap().with_jit(interpreter()));
    let inner = outer.engine(model).call(&[&outer.input("x", DType::F32, ["n"])]).unwrap();
    outer.define("main", &Vec::from_iter(inner.iter()), &[]).unwrap();

    let cases: [([f32; 3], [&[f32]; 2]); 3] = [
        ([1.0, -1.0, 4.0], [&[5.0, 2.0, -2.0, 8.0], &[2.0, 8.0]]),
        ([0.0, -1.0, 0.0], [&[0.0, -2.0, 0.0], &[]]),
        ([2.0, 3.0, -4.0], [&[1.0, 3.0, 4.0, 6.0, -8.0], &[4.0, 6.0]]),
    ];
    let mut sessions =
        [&graph, &outer].map(|it| builder(it).device(device.clone()).build().unwrap());
    for (x, [joined, positive]) in cases {
        let fed = tensor(&x, &[3]);
        for session in &mut sessions {
            let got = Vec::from_iter(
                session.run("main", &feeds!["x" => &fed]).unwrap().into_vec().iter().map(floats),
            );
            assert_eq!(got, [joined, positive, &x, &[x.iter().sum()]]);
        }
        sessions[0].run("add", &feeds!["x" => &fed]).unwrap();
    }
    assert_eq!(floats(&sessions[0].parameter("total").unwrap()), [9.0 - 1.0 + 5.0]);
    assert_eq!(sessions[0].prepare("main", &[("x", &[3])]).unwrap()["joined"], None);
    drop(sessions);
    assert_eq!(tracker.leaks(), []);
}

#[test]
fn an_output_that_contradicts_its_declaration_is_an_error() {
    for (port, declared, reason) in [
        (1, shape![1], "declares copy: f32[1], which is f32[1] here, but gives [3]"),
        (2, shape!["n"], "declares positive: f32[n], which is f32[3] here, but gives [2]"),
    ] {
        let (graph, mut model) = (Graph::new(), Sieve::new(DType::F32, true));
        Arc::make_mut(&mut model).ports[port].shape = Some(declared);
        let outputs = graph.engine(model).call(&[&graph.constant(counting(&[3]))]).unwrap();
        assert_says(failure(&outputs[0], &[]), reason);
    }
}
