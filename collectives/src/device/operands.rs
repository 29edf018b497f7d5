//! Where a call's buffers lie, once any of them is more than plain host memory.

use rankwise_devices::{Buffer, BufferMut, DType, DeviceId, Stream, StreamView, View};

use crate::ArgumentError;
use crate::operation::{Buffers, Checked, Extent};

/// One buffer, which whoever holds this keeps borrowed or owned.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operand {
    pub(crate) address: usize,
    pub(crate) dtype: DType,
    pub(crate) len: usize,
}

impl Extent for Operand {
    fn extent(&self) -> (DType, usize) {
        (self.dtype, self.len)
    }
}

impl Operand {
    pub(crate) fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }

    pub(crate) fn pointer(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Operands {
    /// Empty for an operation in place.
    pub(crate) inputs: Vec<Operand>,
    pub(crate) outputs: Vec<Operand>,
    is_list: bool,
    /// The streams that order them, each once.
    pub(crate) homes: Vec<Stream>,
    has_host_data: bool,
    refusal: Option<ArgumentError>,
}

impl Operands {
    /// `None` for plain host memory.
    #[inline(always)]
    pub(crate) fn of(buffers: &mut Buffers<'_, impl Buffer, impl BufferMut>) -> Option<Self> {
        (!buffers.are_on_host()).then(|| {
            let empty = Self { is_list: buffers.is_list, ..Self::default() };
            buffers
                .outputs
                .iter_mut()
                .fold(buffers.inputs.iter().fold(empty, Self::input), Self::output)
        })
    }

    pub(crate) fn buffers(&mut self) -> Buffers<'_, Operand, Operand> {
        Buffers { inputs: &self.inputs, outputs: &mut self.outputs, is_list: self.is_list }
    }

    fn input(mut self, buffer: &impl Buffer) -> Self {
        let operand = match buffer.on_stream() {
            Some(view) => view.map(|view| self.on_stream(view.as_ptr(), &view)),
            None => Ok(self.on_host(buffer.view())),
        };
        match operand {
            Ok(operand) => self.inputs.push(operand),
            Err(reason) => self.refuse(reason),
        }
        self
    }

    fn output(mut self, buffer: &mut impl BufferMut) -> Self {
        let on_stream = buffer.on_stream_mut().map(|view| {
            let mut view = view.map_err(|error| error.to_string())?;
            let start = view.as_mut_ptr().ok_or("its buffer does not lend it for writing")?;
            Ok::<_, String>(self.on_stream(start, &view))
        });
        match on_stream.unwrap_or_else(|| Ok(self.on_host(buffer.view()))) {
            Ok(operand) => self.outputs.push(operand),
            Err(reason) => self.refuse(reason),
        }
        self
    }

    fn on_stream(&mut self, start: *const u8, view: &StreamView<'_>) -> Operand {
        if !self.homes.contains(view.stream()) {
            self.homes.push(view.stream().clone());
        }
        Operand { address: start.expose_provenance(), dtype: view.dtype(), len: view.len() }
    }

    /// An empty one is welcome, as for a buffer that only the root needs.
    fn on_host(&mut self, view: View<'_>) -> Operand {
        self.has_host_data |= !view.is_empty();
        Operand { address: 0, dtype: view.dtype(), len: 0 }
    }

    fn refuse(&mut self, reason: impl ToString) {
        self.refusal.get_or_insert(ArgumentError::Tensor { reason: reason.to_string() });
    }

    /// The refusal of an operation that takes only host buffers.
    pub(crate) fn not_on_host(&self) -> ArgumentError {
        let reason = "this operation takes only buffers that the host can read".into();
        self.refusal.clone().unwrap_or(ArgumentError::Tensor { reason })
    }

    /// Whether work on any of their streams would go into a CUDA graph.
    pub(crate) fn is_captured(&self) -> Checked<bool> {
        // CUDA's code for using the legacy default stream while another is being captured.
        const IMPLICIT: i32 = 906;
        self.homes.iter().try_fold(false, |any, home| match home.is_capturing() {
            Err(rankwise_devices::Error::Cuda { code: IMPLICIT, .. }) => {
                Err(ArgumentError::Capture { reason: "its buffers are on the default stream" })
            }
            // A device that has failed says so again.
            answer => Ok(any || answer.unwrap_or(false)),
        })
    }

    /// The one device that all lie on.
    pub(crate) fn device(&self) -> Checked<DeviceId> {
        if let Some(refusal) = &self.refusal {
            return Err(refusal.clone());
        }
        let fickle = || ArgumentError::Tensor { reason: "its buffer keeps changing".into() };
        let mut devices = self.homes.iter().map(Stream::device);
        let expected = devices.next().ok_or_else(fickle)?;
        let stray = devices.find(|&it| it != expected);
        match stray.or(self.has_host_data.then_some(DeviceId::Cpu)) {
            Some(device) => {
                Err(ArgumentError::Device { device, others: "another of the call is", expected })
            }
            None => Ok(expected),
        }
    }
}
