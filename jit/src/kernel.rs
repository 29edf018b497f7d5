//! A program that can be called, and the checks that make calling it safe.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use rankwise_devices::{DType, DeviceId, TensorMut, TensorRef};

use crate::cpu::{self, Call, Entry, Geometry, Interpreter, Lease, Pool, Routine, recycled};
use crate::lower::Schedule;
use crate::native::{Cache, Compiler, Library};
use crate::shapes::{Shape, count};
use crate::{Error, Program, Result, Scalar};

/// A [`Program`], ready to run on tensors of any shape and layout. Cloning is cheap, and any number
/// of threads may call it at once.
#[derive(Clone)]
pub struct Kernel(Arc<Loaded>);

struct Loaded {
    program: Program,
    schedule: Schedule,
    routines: Vec<Routine>,
    /// Where a call passes each of the program's inputs.
    arguments: Vec<Argument>,
    /// Primitives an element.
    cost: usize,
    pool: Arc<Pool>,
    /// Holds the code of compiled routines.
    library: Option<Library>,
}

#[derive(Clone, Copy)]
enum Argument {
    Input(usize),
    Output(usize),
}

#[derive(Default)]
struct Arguments {
    scalars: Vec<u64>,
    geometry: Geometry,
}

recycled!(Arguments);

impl Kernel {
    /// Without a compiler, it is interpreted.
    pub(crate) fn new(
        program: &Program,
        schedule: Schedule,
        native: Option<&(Compiler, Cache)>,
        pool: Arc<Pool>,
    ) -> Result<Self> {
        // SAFETY: the generated source runs nothing when it is loaded or unloaded. The compiler
        // and the cache are trusted, as `Options` says.
        let load = |(compiler, cache): &(_, Cache)| unsafe {
            cache.load(compiler, &cpu::c::source(&schedule.passes))
        };
        let library = native.map(load).transpose()?;
        let routines = schedule.passes.iter().enumerate().map(|(index, pass)| match &library {
            Some(library) => {
                // SAFETY: that is the function's type, and the library lives as long as the routine.
                let entry = unsafe { library.symbol::<Entry>(&cpu::c::entry_name(index)) };
                Ok(Routine::Compiled(*entry?))
            }
            None => Ok(Routine::Interpreted(Interpreter::new(&pass.body))),
        });
        let routines = routines.collect::<Result<_>>()?;
        let mut passed = 0..;
        let arguments = Vec::from_iter((0..program.inputs.len()).map(|input| {
            match program.outputs.iter().position(|output| output.updates == Some(input)) {
                Some(output) => Argument::Output(output),
                None => Argument::Input(passed.next().unwrap_or_default()),
            }
        }));
        let (program, cost) = (program.clone(), schedule.primitives().max(4));
        Ok(Self(Arc::new(Loaded { program, schedule, routines, arguments, cost, pool, library })))
    }

    /// What it computes.
    pub fn program(&self) -> &Program {
        &self.0.program
    }

    /// Whether it is machine code, and not interpreted.
    pub fn is_compiled(&self) -> bool {
        self.0.library.is_some()
    }

    /// The C that it is, or would be, compiled from. Its form may change with any version.
    pub fn source(&self) -> String {
        cpu::c::source(&self.0.schedule.passes)
    }

    /// As [`Program::output_shapes`].
    pub fn output_shapes(&self, inputs: &[&[usize]]) -> Result<Vec<Vec<usize>>> {
        self.0.program.output_shapes(inputs)
    }

    /// Computes the outputs. An input that the program updates is left out of `inputs`, and passed
    /// in `outputs` at the place of its update.
    ///
    /// # Errors
    /// If the number, a dtype, a device or a shape of the arguments is wrong, and then nothing is
    /// written; or [`Error::OutOfMemory`].
    pub fn run(
        &self,
        inputs: &[TensorRef<'_>],
        scalars: &[Scalar],
        outputs: &mut [TensorMut<'_>],
    ) -> Result<()> {
        let Loaded { program, schedule, routines, arguments, cost, pool, .. } = &*self.0;
        let shape = self.check(inputs, outputs)?;
        let mut lease = Lease::<Arguments>::new();
        let Arguments { scalars: bits, geometry } = lease.get();

        count("scalars", program.scalars.len(), scalars.len())?;
        bits.clear();
        for (scalar, dtype) in scalars.iter().zip(&program.scalars) {
            bits.push(dtype.map_or(Ok(0), |dtype| scalar.bits(dtype))?);
        }
        let length = shape.axis_length();
        bits.extend([(length as f32).to_bits().into(), (length as f64).to_bits()]);
        if shape.output(true).any(|length| length == 0) {
            return Ok(());
        }

        geometry.begin(arguments.len() + outputs.len(), shape.lengths().len());
        for (position, (tensor, output)) in outputs.iter_mut().zip(&program.outputs).enumerate() {
            let (first, size) = (tensor.as_mut_ptr(), program.nodes[output.node].dtype.size());
            for index in output.updates.into_iter().chain([arguments.len() + position]) {
                geometry.set(index, first, size, tensor.layout());
            }
        }
        for (index, (argument, dtype)) in arguments.iter().zip(&program.inputs).enumerate() {
            if let (&Argument::Input(position), Some(dtype)) = (argument, dtype) {
                let tensor = &inputs[position];
                geometry.set(index, tensor.as_ptr().cast_mut(), dtype.size(), tensor.layout());
            }
        }
        geometry.arrange(shape.lengths(), shape.axis, schedule.sweeps());
        // SAFETY: the tensors were checked against the program, and are borrowed until the call
        // ends: the outputs exclusively, and with layouts that name no element twice.
        unsafe { Call { schedule, routines, scalars: bits, geometry, cost: *cost }.run(pool) }
    }

    fn check(&self, inputs: &[TensorRef<'_>], outputs: &[TensorMut<'_>]) -> Result<Shape> {
        let Loaded { program, arguments, .. } = &*self.0;
        let updates = program.outputs.iter().filter(|output| output.updates.is_some()).count();
        count("inputs", arguments.len() - updates, inputs.len())?;
        count("outputs", program.outputs.len(), outputs.len())?;
        let shapes = arguments.iter().map(|argument| match *argument {
            Argument::Input(position) => inputs[position].shape(),
            Argument::Output(position) => outputs[position].shape(),
        });
        let shape = Shape::new(shapes, program.axis)?;
        shape.check_reductions(program)?;
        for (index, (argument, dtype)) in arguments.iter().zip(&program.inputs).enumerate() {
            if let (&Argument::Input(position), &Some(dtype)) = (argument, dtype) {
                let tensor = &inputs[position];
                check_kind("input", index, dtype, tensor.element_type(), tensor.device())?;
            }
        }
        for (index, (tensor, output)) in outputs.iter().zip(&program.outputs).enumerate() {
            let dtype = program.nodes[output.node].dtype;
            check_kind("output", index, dtype, tensor.element_type(), tensor.device())?;
            if !shape.output(output.is_reduced).eq(tensor.shape().iter().copied()) {
                let expected = shape.output(output.is_reduced).collect();
                return Err(Error::OutputShape { index, expected, found: tensor.shape().to_vec() });
            }
        }
        Ok(shape)
    }

    /// Whether anything but the [`Jit`](crate::Jit) has it.
    pub(crate) fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

fn check_kind(
    what: &'static str,
    index: usize,
    expected: DType,
    found: rankwise_devices::ElementType,
    device: DeviceId,
) -> Result<()> {
    if found != expected.into() {
        return Err(Error::Type { what, index, expected, found });
    }
    if device != DeviceId::Cpu {
        return Err(Error::Device { what, index, expected: DeviceId::Cpu, found: device });
    }
    Ok(())
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel")
            .field("inputs", &self.0.program.inputs)
            .field("outputs", &self.0.program.output_dtypes())
            .field("is_compiled", &self.is_compiled())
            .finish_non_exhaustive()
    }
}
