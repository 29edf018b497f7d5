use std::sync::mpsc;

use rankwise_runtime::*;

use crate::support::*;

/// Writes down all that it is shown.
#[derive(Default)]
struct Diary {
    watch: Vec<&'static str>,
    lines: Vec<String>,
}

fn describe(event: &Event<'_>) -> String {
    let names = Vec::from_iter(event.nodes().iter().map(|node| node.name()));
    let values = |seen: &[Seen<'_>]| {
        Vec::from_iter(seen.iter().map(|it| it.tensor.to_vec::<f32>().unwrap()[0]))
    };
    format!("{} {:?} {:?}", names.join("+"), values(event.inputs()), values(event.outputs()))
}

impl Observer for Diary {
    fn step_started(&mut self, step: &mut Step<'_>) -> Result<(), Stop> {
        for node in step.nodes().iter().filter(|node| self.watch.contains(&&*node.name())) {
            if step.number() == 1 { step.watch(node.id()) } else { step.unwatch(node.id()) }
        }
        self.lines.push(format!("start {} of {}", step.number(), step.function()));
        Ok(())
    }

    fn after(&mut self, event: &Event<'_>) -> Result<(), Stop> {
        self.lines.push(describe(event));
        Ok(())
    }

    fn step_ended(&mut self, step: &mut Step<'_>, error: Option<&Error>) -> Result<(), Stop> {
        let w = step.nodes().iter().find(|node| node.is_parameter()).unwrap().id();
        self.lines.push(format!(
            "end {:?} {}",
            step.tensor(w).unwrap().to_vec::<f32>()?,
            error.is_some()
        ));
        Ok(())
    }
}

fn small() -> Graph {
    let graph = Graph::new();
    let (x, w) =
        (graph.input("x", DType::F32, [1, 1]), graph.parameter("w", tensor(&[3.0f32], &[1, 1])));
    let a = ((&x + 1.0).named("add") * 2.0).named("mul");
    let product = a.matmul(&w).named("product");
    let new = (&w - (&product / &x).named("div")).named("new");
    graph.define("f", &[("y", &product.squeeze(0).named("y"))], &[w.assign(&new)]).unwrap();
    graph
}

fn diary(watch: &[&'static str], steps: usize) -> Vec<String> {
    let mut diary = Diary { watch: watch.into(), lines: Vec::new() };
    let mut session = builder(&small()).observer(&mut diary).build().unwrap();
    (0..steps)
        .for_each(|_| drop(session.run("f", &feeds!["x" => &tensor(&[2.0f32], &[1, 1])]).unwrap()));
    drop(session);
    diary.lines
}

#[test]
pub fn an_observer_sees_each_nodes_inputs_and_outputs_in_order() {
    let expected = [
        "start 1 of f",
        "x [] [2.0]",
        "w [] [3.0]",
        "add+mul [2.0] [6.0]",
        "product [6.0, 3.0] [18.0]",
        "y [18.0] [18.0]",
        "div+new [18.0, 2.0, 3.0] [-6.0]",
        "end [-6.0] false",
    ];
    assert_eq!(diary(&[], 1), expected);
}

#[test]
pub fn watching_a_value_splits_its_fusion_and_no_other() {
    let lines = diary(&["add"], 2);
    assert_eq!(lines[3..5], ["add [2.0] [3.0]", "mul [3.0] [6.0]"]);
    assert_eq!(lines[5..9], diary(&[], 1)[4..]);
    assert_eq!(lines[12], "add+mul [2.0] [6.0]", "it is fused again once it is not watched");
}

#[test]
fn an_observer_changes_no_fusion() {
    struct Idle;
    impl Observer for Idle {}
    let graph = Graph::new();
    let loss = network(&graph, 3, 4);
    graph.define("train", &[("loss", &loss)], &descend(&loss, Value::clone)).unwrap();
    let mut session = session(&graph);
    let mut kernels = |observer| {
        session.set_observer(observer);
        session.run("train", &feeds!["x" => &random(&[5, 4], 0), "rate" => 0.1]).unwrap();
        session.summary().kernels
    };
    assert_eq!(kernels(None), kernels(Some(Box::new(Idle))));
}

struct Recorder(Recording, usize);

impl Observer for Recorder {
    fn step_started(&mut self, step: &mut Step<'_>) -> Result<(), Stop> {
        self.0 = Recording::new(step, self.1);
        Ok(())
    }

    fn after(&mut self, event: &Event<'_>) -> Result<(), Stop> {
        self.0.record(event);
        Ok(())
    }
}

#[test]
fn a_recording_has_every_value_after_the_run_up_to_its_limit() {
    let graph = Graph::new();
    let loss = network(&graph, 3, 4);
    graph.define("train", &[("loss", &loss)], &descend(&loss, Value::clone)).unwrap();
    let record = |optimize, limit| {
        let mut recorder = Recorder(Recording::default(), limit);
        let mut session =
            builder(&graph).optimize(optimize).observer(&mut recorder).build().unwrap();
        session.run("train", &feeds!["x" => &random(&[5, 4], 0), "rate" => 0.1]).unwrap();
        let ids = Vec::from_iter(session.nodes().iter().map(|node| node.id()));
        drop(session);
        let value = |id: NodeId| recorder.0.value(id.into()).unwrap();
        Vec::from_iter(ids.into_iter().map(|id| value(id).and_then(|it| it.to_vec::<f32>().ok())))
    };
    let (plain, fused, bounded) =
        (record(false, 1 << 20), record(true, 1 << 20), record(true, 100));
    let count = |values: &[Option<Vec<f32>>]| values.iter().flatten().count();
    assert!(fused == plain && count(&bounded) * 2 < count(&fused));
    assert!(bounded.iter().zip(&plain).all(|(value, plain)| value.is_none() || value == plain));
}

#[test]
fn a_recording_computes_what_the_run_did_not_need_or_says_why_it_cannot() {
    let graph = Graph::new();
    let [x, like] = ["x", "like"].map(|name| graph.input(name, DType::F32, [1, 1]));
    let (square, unused) = (x.matmul(&x).named("square"), x.exp());
    let y = (&x + 1.0).broadcast_like(&(square * 2.0).named("twice")).broadcast_like(&like);
    graph.define("f", &[("y", &y.named("y"))], &[]).unwrap();
    let _unused = unused.named("unused");
    let find = |limit, name: &str| {
        let mut recorder = Recorder(Recording::default(), limit);
        let mut session = builder(&graph).observer(&mut recorder).build().unwrap();
        let three = tensor(&[3.0f32], &[1, 1]);
        session.run("f", &feeds!["x" => &three, "like" => &three]).unwrap();
        let id = session.nodes().iter().find(|node| node.name() == name).unwrap().id();
        drop(session);
        assert_eq!(Recording::default().find(id.into()).unwrap().err(), Some(Absence::NotReached));
        recorder.0.find(id.into()).unwrap().map(|it| floats(&it))
    };
    assert_eq!(find(100, "twice"), Ok(vec![18.0]));
    assert_eq!(find(0, "twice"), Err(Absence::LeftOut));
    assert_eq!(find(100, "unused"), Err(Absence::Unused));
    assert_eq!(find(100, "like"), Err(Absence::Unread));
}

/// What a debugger does with no server.
struct Hunter;

impl Observer for Hunter {
    fn after(&mut self, event: &Event<'_>) -> Result<(), Stop> {
        let is_finite = |all: &[Seen<'_>]| {
            all.iter().flat_map(|it| it.tensor.to_vec::<f32>().unwrap()).all(f32::is_finite)
        };
        let mut culprit = None;
        if !is_finite(event.outputs()) {
            event.replay(|inner| {
                if is_finite(inner.inputs()) && !is_finite(inner.outputs()) {
                    culprit.get_or_insert(format!(
                        "{} at {}",
                        describe(inner),
                        inner.node().location()
                    ));
                }
            })?;
            assert_eq!(event.numbers().len(), 0);
        }
        culprit.map_or(Ok(()), |culprit| Err(culprit.into()))
    }
}

#[test]
pub fn an_observer_finds_the_node_inside_a_fusion_and_stops_the_run() {
    let mut session = builder(&small()).observer(Hunter).build().unwrap();
    let error = session.run("f", &feeds!["x" => &tensor(&[0.0f32], &[1, 1])]).unwrap_err();
    assert!(matches!(error, Error::Stopped(_)));
    assert_says(error, "div [6.0, 0.0] [inf] at runtime/tests/graph/observers.rs:");
    assert_eq!(floats(&session.parameter("w").unwrap()), [3.0]);
    session.run("f", &feeds!["x" => &tensor(&[1.0f32], &[1, 1])]).unwrap();
}

#[test]
fn an_observer_can_pause_before_each_node() {
    struct Stepper(mpsc::Sender<String>, mpsc::Receiver<()>);
    impl Observer for Stepper {
        fn before(&mut self, event: &Event<'_>) -> Result<(), Stop> {
            let numbers = Vec::from_iter(event.numbers().iter().map(|it| it.1.to_string()));
            self.0.send(format!("{} {numbers:?}", describe(event)))?;
            Ok(self.1.recv()?)
        }
    }
    let ((report, reports), (proceed, orders)) = (mpsc::channel(), mpsc::channel());
    let mut session = builder(&small()).observer(Stepper(report, orders)).build().unwrap();
    let job = std::thread::spawn(move || session.run("f", &feeds!["x" => &counting(&[1, 1])]));
    (0..2).for_each(|_| proceed.send(()).unwrap());
    assert_eq!(reports.iter().nth(2).unwrap(), r#"add+mul [0.0] [] ["1.0", "2.0"]"#);
    assert!(!job.is_finished());
    drop(proceed);
    assert!(matches!(job.join().unwrap(), Err(Error::Stopped(_))));
    assert_eq!(reports.iter().count(), 0);
}
