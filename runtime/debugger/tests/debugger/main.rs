//! Watches through the debugger's own names, in jobs that the environment sets up.

#[path = "../../examples/overflow/job.rs"]
mod job;

use std::fs;

use rankwise_debugger::{Debugger, Error, Finding, Options, Probe};
use rankwise_harness::Job;
use rankwise_runtime::{
    Device, Event, Node, Observer, ProcessGroup, Recording, Session, Step, Stop, TensorRef, feeds,
    npy,
};
use tempfile::TempDir;

use self::job::{BAD_RANK, BAD_STEP};

#[test]
fn both_ranks_name_the_overflow_in_the_fusion_and_not_the_all_reduce() {
    let dumps = (!rankwise_harness::is_rank()).then(|| TempDir::new().unwrap());
    let folder = dumps.as_ref().map(|dumps| dumps.path().to_owned()).unwrap_or_default();
    let job = Job::new(2).only("auto").env("RANKWISE_WATCH", "nan");
    job.env("RANKWISE_WATCH_DIR", &folder).run(|me| {
        let world = &ProcessGroup::from_env().unwrap();
        let unwatched = job::train(world, &Debugger::new(Default::default()).unwrap(), 8).unwrap();
        assert!(unwatched[5].is_finite() && unwatched[7].is_nan(), "{unwatched:?}");

        let error = job::train(world, &Debugger::from_env().unwrap(), 10).unwrap_err();
        let found = Error::of(error.downcast_ref().unwrap()).and_then(Error::finding).unwrap();
        assert_eq!((found.rank, found.step, &*found.node), (BAD_RANK, BAD_STEP, "head/scale"));
        assert!(found.location.contains("overflow/job.rs:"));
        assert!(error.to_string().starts_with("rank 1, step 7: head/scale (exp, at "), "{error}");
        let file = found.folder.as_ref().unwrap().join(found.tensors[0].file.as_ref().unwrap());
        let mut reader = npy::Reader::new(fs::File::open(file).unwrap()).unwrap();
        let input = reader.read_rows(0..16, &Device::cpu()).unwrap().to_vec::<f32>().unwrap();
        assert!(input.iter().all(|x| x.is_finite()) && input.iter().any(|x| x.exp().is_infinite()));
        assert!(world.barrier().unwrap_err().to_string().contains("rank 1, step 7: head/scale"));
        me.meet("checked", 0..2);
    });
    let left = fs::read_dir(folder).unwrap().map(|it| Finding::load(it.unwrap().path()).unwrap());
    assert_eq!(
        Vec::from_iter(left.map(|it| (it.rank, it.node))),
        [(BAD_RANK, "head/scale".into())]
    );
}

#[test]
fn a_threshold_on_the_head_is_hit_inside_its_fusion_and_changes_no_bit() {
    Job::new(2).only("auto").run(|_| {
        let world = &ProcessGroup::from_env().unwrap();
        let train = |watch: &str, steps| {
            let mut options = Options::default();
            (options.watch, options.folder) = (Some(watch.into()), "".into());
            job::train(world, &Debugger::new(options).unwrap(), steps)
        };
        assert_eq!(train("off", 6).unwrap(), train("overflow, max>1e3@head", 6).unwrap());
        let error = train("max>4@head", 6).unwrap_err();
        let found = Error::of(error.downcast_ref().unwrap()).and_then(Error::finding).unwrap();
        assert_eq!((found.step, &*found.node), (2, "head/mul#12"), "{found}");
    });
}

struct Recorder<'a>(&'a mut Recording);

impl Observer for Recorder<'_> {
    fn step_started(&mut self, step: &mut Step<'_>) -> Result<(), Stop> {
        *self.0 = Recording::new(step, usize::MAX);
        Ok(())
    }

    fn after(&mut self, event: &Event<'_>) -> Result<(), Stop> {
        self.0.record(event);
        Ok(())
    }

    fn allows_sharding(&self) -> bool {
        false
    }
}

#[test]
fn every_node_of_the_example_has_a_value() {
    Job::new(2).only("auto").run(|_| {
        let (world, mut recording) = (ProcessGroup::from_env().unwrap(), Recording::default());
        let mut session = Session::builder(&job::graph().unwrap()).world(&world).build().unwrap();
        session.set_observer(Some(Box::new(Recorder(&mut recording))));
        let x = TensorRef::from_slice(&[0f32; 16 * 8], &[16, 8]).unwrap();
        let y = TensorRef::from_slice(&[0f32; 16], &[16, 1]).unwrap();
        session.run("train", &feeds! { "x" => x, "y" => y }).unwrap();
        let nodes = session.nodes().to_vec();
        drop(session);
        let absence = |it: &Node| Some((it.name(), recording.find(it.id().into()).unwrap().err()?));
        assert_eq!((nodes.len(), Vec::from_iter(nodes.iter().filter_map(absence))), (55, vec![]));
    });
}

/// Notes, for each kernel that computes `head/scale`, whether it is fused with nodes on both sides.
struct Neighbours<'a>(&'a mut Vec<bool>);

impl Observer for Neighbours<'_> {
    fn after(&mut self, event: &Event<'_>) -> Result<(), Stop> {
        let nodes = event.nodes();
        if let Some(scale) = nodes.iter().find(|node| node.name() == "head/scale") {
            let has_input = nodes.iter().any(|node| node.id() == scale.inputs()[0].node);
            let has_reader = nodes.iter().any(|node| node.inputs().contains(&scale.id().into()));
            self.0.push(event.is_fused() && has_input && has_reader);
        }
        Ok(())
    }

    fn allows_sharding(&self) -> bool {
        false
    }
}

#[test]
fn the_node_that_overflows_in_the_example_lies_inside_a_fusion() {
    Job::new(2).only("auto").run(|_| {
        let (world, mut kernels) = (ProcessGroup::from_env().unwrap(), Vec::new());
        let mut session = Session::builder(&job::graph().unwrap()).world(&world).build().unwrap();
        session.set_observer(Some(Box::new(Neighbours(&mut kernels))));
        let x = TensorRef::from_slice(&[0f32; 16 * 8], &[16, 8]).unwrap();
        let y = TensorRef::from_slice(&[0f32; 16], &[16, 1]).unwrap();
        session.run("train", &feeds! { "x" => x, "y" => y }).unwrap();
        drop(session);
        assert_eq!(kernels, [true]);
    });
}

#[test]
fn a_probe_names_its_callers_line_and_takes_both_variables() {
    let (port, _reserved) = rankwise_harness::reserve_port();
    let job = Job::new(1).only("auto").env("RANKWISE_DEBUGGER", format!("127.0.0.1:{port}"));
    job.env("RANKWISE_WATCH", "nan").env("RANKWISE_WATCH_DIR", "off").run(|me| {
        let world = ProcessGroup::from_env().unwrap();
        let mut probe = Probe::from_env(Some(&world)).unwrap();
        probe.report_slice("x", &[1.0f32], &[1]).and_then(|()| probe.end_step()).unwrap();
        let (line, outcome) = (line!(), probe.report_slice("x", &[f32::NAN], &[1]));
        let found = outcome.unwrap_err().finding().unwrap().clone();
        assert!(found.location.starts_with(&format!("{}:{line}:", file!())), "{found}");
        assert_eq!((found.step, found.folder), (2, None));
        drop(world);
        assert!(me.output(0).contains("goes on without the debugger"));
        assert!(!me.output(0).contains("has not attached"));
    });
}
