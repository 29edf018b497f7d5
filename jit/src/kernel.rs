//! A program that can be called, and the checks that make calling it safe.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::{Arc, Once, OnceLock};

use rankwise_devices::{DType, DeviceId, ElementType, Stream, TensorMut, TensorRef, float_mode};

use crate::cpu::{self, Call, Geometry, Lease, recycled};
use crate::lower::Schedule;
use crate::native::{Compiler, warn};
use crate::shapes::{Shape, count};
use crate::strides::Strides;
use crate::tools::{Tools, once};
use crate::{Error, Program, Result, Scalar};

/// A compiler's time grows faster than a function's length. This much takes it some seconds.
const MOST_PRIMITIVES_COMPILED: usize = 8192;

/// A [`Program`], ready to run on tensors of any shape and layout, on any device. Cloning is cheap,
/// and any number of threads may call it at once.
///
/// The inputs broadcast, as in NumPy, to one *iteration shape*, and may have any strides. Shapes,
/// strides and scalars are arguments of the code for the CPU, so a new batch size or learning rate
/// compiles nothing.
///
/// The bits of a result depend only on the program and the values. They don't depend on the layout,
/// the threads, the device or the compiler, nor on whether the program is fused. Only a NaN's sign
/// and payload may vary.
///
/// # On the CPU
///
/// Vectors have 256 bits with AVX2 and FMA, and 128 bits otherwise. On an x86-64 processor without
/// FMA, transcendental functions keep their bits but are very slow. A program of over 8,192
/// primitives is interpreted, with a warning. One operation has from one to a few hundred
/// primitives.
///
/// Each thread keeps up to 64 MiB of scratch memory, and within that a steady call allocates
/// nothing. A costly value that is needed again after a reduction, such as softmax's exponentials,
/// takes 4 or 8 bytes for each element of the rows that are processed together. Along a very long
/// axis, those can be the whole tensor.
#[derive(Clone)]
pub struct Kernel(Arc<Loaded>);

struct Loaded {
    program: Program,
    schedule: Schedule,
    /// Where a call passes each of the program's inputs.
    arguments: Vec<Argument>,
    /// Primitives an element.
    cost: usize,
    tools: Arc<Tools>,
    cpu: OnceLock<cpu::Code>,
    #[cfg(feature = "cuda")]
    gpu: OnceLock<crate::cuda::Code>,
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
    /// It has no code yet.
    pub(crate) fn new(program: &Program, tools: Arc<Tools>) -> Self {
        let schedule = float_mode::standard(|| Schedule::new(program));
        let mut passed = 0..;
        let arguments = Vec::from_iter((0..program.inputs.len()).map(|input| {
            match program.outputs.iter().position(|output| output.updates == Some(input)) {
                Some(output) => Argument::Output(output),
                None => Argument::Input(passed.next().unwrap_or_default()),
            }
        }));
        Self(Arc::new(Loaded {
            program: program.clone(),
            cost: schedule.primitives().max(4),
            schedule,
            arguments,
            tools,
            cpu: OnceLock::new(),
            #[cfg(feature = "cuda")]
            gpu: OnceLock::new(),
        }))
    }

    /// Does what can be done for a device before any tensor is known.
    pub(crate) fn prepare(&self, device: DeviceId) -> Result<()> {
        match device {
            DeviceId::Cpu => self.0.cpu().map(drop),
            #[cfg(feature = "cuda")]
            _ => crate::cuda::Code::require_compiler(device).and_then(|()| self.0.gpu().map(drop)),
            #[cfg(not(feature = "cuda"))]
            _ => Err(unsupported(device)),
        }
    }

    /// What it computes.
    pub fn program(&self) -> &Program {
        &self.0.program
    }

    /// Whether on the CPU it is machine code, and not interpreted.
    pub fn is_compiled(&self) -> bool {
        self.0.compiler().is_some()
    }

    /// The C that it is, or would be, compiled from for the CPU. Its form may change with any version.
    pub fn source(&self) -> String {
        cpu::c::source(&self.0.schedule.passes)
    }

    /// Computes the outputs. An input that the program updates is left out of `inputs`, and passed
    /// in `outputs` at the place of its update.
    ///
    /// All tensors are on one device. On a GPU the call only queues the work, on the first
    /// output's stream and in order with the other tensors' streams. The first call with a new kind
    /// of layout compiles a variant of the kernel for it.
    ///
    /// # Errors
    /// If the number, a dtype, a device or a shape of the arguments is wrong, and then nothing is
    /// written; [`Error::OutOfMemory`]; or as [`Jit::kernel_for`](crate::Jit::kernel_for).
    pub fn run(
        &self,
        inputs: &[TensorRef<'_>],
        scalars: &[Scalar],
        outputs: &mut [TensorMut<'_>],
    ) -> Result<()> {
        float_mode::standard(|| self.call(None, inputs, scalars, outputs))
    }

    /// Runs after what a stream of the tensors' device has been given. On a GPU the work is queued
    /// there, and the tensors' own streams wait for it. On the CPU the call blocks.
    ///
    /// # Errors
    /// As [`run`](Self::run).
    pub fn run_on(
        &self,
        stream: &Stream,
        inputs: &[TensorRef<'_>],
        scalars: &[Scalar],
        outputs: &mut [TensorMut<'_>],
    ) -> Result<()> {
        let mut call =
            || float_mode::standard(|| self.call(Some(stream), inputs, scalars, outputs));
        if stream.device() == DeviceId::Cpu { stream.run(call)? } else { call() }
    }

    fn call(
        &self,
        stream: Option<&Stream>,
        inputs: &[TensorRef<'_>],
        scalars: &[Scalar],
        outputs: &mut [TensorMut<'_>],
    ) -> Result<()> {
        let Loaded { program, schedule, cost, tools, .. } = &*self.0;
        let device = stream.map(Stream::device).or(outputs.first().map(TensorMut::device));
        let device = device.unwrap_or_default();
        let shape = self.check(device, inputs, outputs)?;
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

        self.locate(&mut geometry.strides, &shape, inputs, outputs);
        if device != DeviceId::Cpu {
            #[cfg(not(feature = "cuda"))]
            return Err(unsupported(device));
            #[cfg(feature = "cuda")]
            {
                let read = inputs.iter().filter(|it| it.device() == device).map(TensorRef::stream);
                let homes = outputs.iter().map(TensorMut::stream).chain(read);
                let (Some(stream), false) =
                    (stream.or(outputs[0].stream()), homes.clone().any(|home| home.is_none()))
                else {
                    return Err(rankwise_devices::Error::NoStream { device }.into());
                };
                let code = self.0.gpu()?;
                // SAFETY: as below, and the borrows end in the order of the tensors' streams.
                return unsafe {
                    code.run(stream, homes.flatten(), &shape, &geometry.strides, bits)
                };
            }
        }
        let routines = &self.0.cpu()?.routines;
        geometry.arrange(shape.lengths(), shape.axis, schedule.sweeps());
        // SAFETY: the tensors were checked against the program, and are borrowed until the call
        // ends: the outputs exclusively, and with layouts that name no element twice.
        unsafe {
            Call { schedule, routines, scalars: bits, geometry, cost: *cost }.run(&tools.pool)
        }
    }

    fn locate(
        &self,
        strides: &mut Strides,
        shape: &Shape,
        inputs: &[TensorRef<'_>],
        outputs: &mut [TensorMut<'_>],
    ) {
        let Loaded { program, arguments, .. } = &*self.0;
        strides.begin(arguments.len() + outputs.len(), shape.lengths().len());
        for (position, (tensor, output)) in outputs.iter_mut().zip(&program.outputs).enumerate() {
            let (first, size) = (tensor.as_mut_ptr(), program.nodes[output.node].dtype.size());
            for index in output.updates.into_iter().chain([arguments.len() + position]) {
                strides.set(index, first, size, tensor.layout());
            }
        }
        for (index, (argument, dtype)) in arguments.iter().zip(&program.inputs).enumerate() {
            if let (&Argument::Input(position), Some(dtype)) = (argument, dtype) {
                let tensor = &inputs[position];
                strides.set(index, tensor.as_ptr().cast_mut(), dtype.size(), tensor.layout());
            }
        }
    }

    fn check(
        &self,
        device: DeviceId,
        inputs: &[TensorRef<'_>],
        outputs: &[TensorMut<'_>],
    ) -> Result<Shape> {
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
                check_kind(
                    "input",
                    index,
                    (dtype, device),
                    (tensor.element_type(), tensor.device()),
                )?;
            }
        }
        for (index, (tensor, output)) in outputs.iter().zip(&program.outputs).enumerate() {
            let dtype = program.nodes[output.node].dtype;
            check_kind("output", index, (dtype, device), (tensor.element_type(), tensor.device()))?;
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

impl Loaded {
    fn compiler(&self) -> Option<&Compiler> {
        self.tools.compiler.as_ref().filter(|_| self.cost <= MOST_PRIMITIVES_COMPILED)
    }

    fn cpu(&self) -> Result<&cpu::Code> {
        once(&self.cpu, || {
            if let Some(compiler) = self.compiler() {
                return cpu::Code::compiled(&self.schedule, compiler, self.tools.cache()?);
            }
            static WARNING: Once = Once::new();
            if self.tools.compiler.is_some() {
                WARNING.call_once(|| {
                    warn(format_args!(
                        "a program of {} primitives will be interpreted, because at most \
                         {MOST_PRIMITIVES_COMPILED} are compiled",
                        self.cost
                    ));
                });
            }
            Ok(cpu::Code::interpreted(&self.schedule))
        })
    }

    #[cfg(feature = "cuda")]
    fn gpu(&self) -> Result<&crate::cuda::Code> {
        once(&self.gpu, || {
            crate::cuda::Code::new(&self.program, &self.schedule, self.tools.cache()?)
        })
    }
}

#[cfg(not(feature = "cuda"))]
fn unsupported(device: DeviceId) -> Error {
    let reason = "rankwise-jit was built without its feature `cuda`".to_owned();
    rankwise_devices::Error::DeviceUnavailable { device, reason }.into()
}

fn check_kind(
    what: &'static str,
    index: usize,
    expected: (DType, DeviceId),
    found: (ElementType, DeviceId),
) -> Result<()> {
    if found.0 != expected.0.into() {
        return Err(Error::WrongType { what, index, expected: expected.0, found: found.0 });
    }
    if found.1 != expected.1 {
        return Err(Error::WrongDevice { what, index, expected: expected.1, found: found.1 });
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
