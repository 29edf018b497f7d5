//! One run: a plan for the input shapes, and another after each shape that was unknown.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rankwise_devices::Tensor;

use super::cache::Key;
use super::checks::Checks;
use super::execute::{Execution, Progress};
use super::memory::Memory;
use super::store::Provided;
use super::{Feed, Session, feed};
use crate::graph::operation::Operation;
use crate::graph::shapes::Bindings;
use crate::packed::is_packed;
use crate::plan::order::Order;
use crate::plan::{Plan, Request};
use crate::{Error, Fact, Result, Summary, ValueId};

/// The function's outputs, and what one plan leaves for the next.
type Carried = BTreeMap<ValueId, Tensor>;

impl Session<'_> {
    pub(crate) fn step(
        &mut self,
        function: usize,
        feeds: &[(&str, Feed<'_>)],
        provided: Provided<'_>,
    ) -> Result<Carried> {
        let order = self.order(function);
        let mut feeds = feed::arrange(&self.graph, &order, feeds)?;
        let copies = self.pack(&order, &feeds)?;
        for (place, copy) in &copies {
            feeds[*place] = copy.into();
        }

        self.steps += 1;
        let readied = self.before_run(function, &order, &feeds);
        let order = self.order(function);
        let old = self.about_to_set(function, &order);
        let has_updates = !self.graph.functions[function].updates.is_empty();
        let mut progress =
            Progress { order: &order, has_updates, started: 0, written: Arc::default() };
        let outcome = self
            .announce(function, &order, |observer, step| observer.step_started(step))
            .and(readied)
            .and_then(|()| self.stages(function, &feeds, provided, &mut progress))
            .inspect_err(|error| progress.abandon(&self.resources, error))
            .and_then(|results| self.have_set(old).map(|()| results));
        let error = outcome.as_ref().err();
        self.after_run(function, error.is_some(), progress.written.load(Ordering::Relaxed));
        if error.is_none() {
            self.note_success(function, &order);
        }
        let verdict = self.announce(function, &order, |it, step| it.step_ended(step, error));
        match outcome {
            Err(stop @ Error::Stopped(_)) => Err(stop),
            outcome => verdict.and(outcome),
        }
    }

    fn note_success(&mut self, function: usize, order: &Order) {
        let updates = &self.graph.functions[function].updates;
        match (updates.len(), order.collectives) {
            (0, _) => {}
            (_, 0) => self.age.note_change(),
            _ => self.age.note_step(),
        }
        if let Some(group) = self.resources.groups().next().filter(|_| order.collectives > 0) {
            group.count_step();
        }
        if !self.replicas.is_steady(function) {
            self.replicas.has_run(&self.graph, function, order);
            self.outdated.add(updates.iter().map(|&(id, _)| self.graph.node(id)));
        }
    }

    /// Copies of the feeds that are strided, or on the host though their inputs are on a GPU.
    fn pack(&mut self, order: &Order, feeds: &[Feed<'_>]) -> Result<Vec<(usize, Tensor)>> {
        let mut copies = Vec::new();
        for (place, feed) in feeds.iter().enumerate() {
            let value = order.feeds[place].0.into();
            let device = self.graph.fact(value).device;
            if let Feed::Tensor(tensor) = *feed
                && !(is_packed(tensor) && tensor.device() == device)
            {
                let device = self.resources.device(device);
                let mut copy =
                    self.store.spare(value, device, tensor.element_type(), tensor.shape())?;
                copy.as_mut()?.copy_from(tensor)?;
                self.store.keep(value, &copy);
                copies.push((place, copy));
            }
        }
        Ok(copies)
    }

    fn stages(
        &mut self,
        function: usize,
        feeds: &[Feed<'_>],
        mut provided: Provided<'_>,
        progress: &mut Progress<'_>,
    ) -> Result<Carried> {
        let order = progress.order;
        let (mut carried, mut next) = (Carried::new(), Some(0));
        self.summary = Summary::default();
        while let Some(start) = next {
            carried.retain(|value, _| order.last_use.get(value) >= Some(&start));
            let fed = order.feeds.iter().zip(feeds).filter_map(|((node, _), feed)| match feed {
                Feed::Tensor(tensor) => Some((ValueId::from(*node), tensor.shape().to_vec())),
                Feed::Number(_) => None,
            });
            let known = carried.iter().map(|(&value, tensor)| (value, tensor.shape().to_vec()));
            let plan = self.plan(function, order, start, fed.chain(known).collect())?;
            self.summary.add(plan.summary());

            let mut results = self.store.provide(&self.graph, &plan, &self.resources, &provided)?;
            let bindings = self.store.bind(&plan, feeds, &carried, &mut results, &mut provided)?;
            let streams = self.resources.gpu_streams();
            let mut execution = Execution {
                graph: &self.graph,
                function,
                plan: &plan,
                feeds,
                resources: &mut self.resources,
                progress,
                observer: self.observer.as_deref_mut(),
                profiler: self.profiler.as_mut(),
                dynamic: Vec::new(),
                checks: Checks::default(),
            };
            Memory::with(&plan, bindings, &streams, |memory| execution.run(memory))??;
            let dynamic = execution.dynamic;
            results.iter().for_each(|(value, tensor)| self.store.keep(*value, tensor));
            carried.extend(results.into_iter().chain(dynamic));
            next = plan.flow().resume;
        }
        if self.observer.is_some() {
            let is_sharded = |update| order.updates.iter().any(|it| it.targets.contains(update));
            let updates = self.graph.functions[function].updates.iter();
            for (parameter, value) in updates.filter(|update| !is_sharded(update)) {
                self.store.held.extend(carried.get(value).map(|new| (*parameter, new.clone())));
            }
        }
        Ok(carried)
    }

    pub(crate) fn first_plan(
        &mut self,
        function: usize,
        given: &[(&str, &[usize])],
    ) -> Result<Arc<Plan>> {
        let order = self.order(function);
        let (mut shapes, mut bindings) = (BTreeMap::new(), Bindings::default());
        for (id, name) in &order.feeds {
            let node = self.graph.node(*id);
            let fact = &node.outputs[0];
            let shape = given.iter().find(|it| it.0 == name).map(|it| it.1.to_vec());
            let shape = shape.or_else(|| fact.fixed_shape());
            let shape = shape.ok_or_else(|| node.error("its shape is not given".to_owned()))?;
            let given = Fact::fixed(fact.element_type, &shape, fact.device);
            feed::check_fact(fact, &given, &mut bindings).map_err(|reason| node.error(reason))?;
            if matches!(node.operation, Operation::Input(_)) {
                shapes.insert((*id).into(), shape);
            }
        }
        self.plan(function, &order, 0, shapes)
    }

    fn plan(
        &mut self,
        function: usize,
        order: &Order,
        start: usize,
        shapes: BTreeMap<ValueId, Vec<usize>>,
    ) -> Result<Arc<Plan>> {
        let watched = self.observer.is_some().then(|| self.watched.clone());
        let key = Key { function, start, shapes, watched };
        if let Some(plan) = self.plans.get(&key) {
            return Ok(plan);
        }
        let request = Request {
            graph: &self.graph,
            function: &self.graph.functions[function],
            order,
            start,
            shapes: &key.shapes,
            optimize: self.optimize,
            watched: key.watched.as_ref(),
        };
        let plan = Arc::new(Plan::new(&request, &mut self.resources)?);
        self.resources.equip(&self.graph, &plan)?;
        self.plans.insert(key, plan.clone());
        Ok(plan)
    }
}
