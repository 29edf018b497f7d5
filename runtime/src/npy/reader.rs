//! Reading any run of rows.

use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

use rankwise_devices::{Device, DeviceId, Tensor};

use super::header::IS_BIG_ENDIAN;
use super::{Error, Header, parse};

/// In Fortran order a row is spread over the whole file, so this much is read ahead.
const WINDOW_BYTES: usize = 8 << 20;

/// An array in a file, whose rows are its slices along the first axis.
///
/// Tensors come out contiguous and in this machine's byte order.
///
/// ```
/// use std::io::Cursor;
///
/// use rankwise_devices::{DType, Device, TensorRef};
/// use rankwise_runtime::npy::{Reader, Writer};
///
/// let mut writer = Writer::new(Vec::new(), DType::I32, &[3, 2])?;
/// writer.write(TensorRef::from_slice(&[1, 2, 3, 4], &[2, 2])?)?;
/// writer.write(TensorRef::from_slice(&[5, 6], &[1, 2])?)?;
///
/// let mut reader = Reader::new(Cursor::new(writer.finish()?))?;
/// assert_eq!(reader.read_rows(1..3, &Device::cpu())?.to_vec::<i32>()?, [3, 4, 5, 6]);
/// # Ok::<(), rankwise_runtime::npy::Error>(())
/// ```
#[derive(Debug)]
pub struct Reader<R> {
    source: R,
    header: Header,
    start: u64,
    /// Rows of an array in Fortran order, as they lie, and the number of the first.
    window: Option<(usize, Tensor)>,
}

impl<R: Read + Seek> Reader<R> {
    /// Reads the header at the source's position.
    ///
    /// # Errors
    /// If that is no `.npy` file of numbers, or the elements are not all there.
    pub fn new(mut source: R) -> Result<Self, Error> {
        let header = parse::header(&mut source)?;
        Self::with_header(source, header)
    }

    /// Reads bare elements from the source's position, as other formats hold them.
    ///
    /// # Errors
    /// If they are not all there.
    pub fn with_header(mut source: R, header: Header) -> Result<Self, Error> {
        let (start, needed) = (source.stream_position()?, header.bytes()?);
        let found = source.seek(SeekFrom::End(0))?.saturating_sub(start);
        if found < needed as u64 {
            let Header { dtype, shape, .. } = header;
            return Err(Error::Malformed(format!(
                "it is cut short: {dtype}{shape:?} takes {needed} bytes, and {found} are there"
            )));
        }
        Ok(Self { source, header, start, window: None })
    }

    /// The array's dtype and shape.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// The whole array.
    ///
    /// # Errors
    /// If reading fails, or memory runs out.
    pub fn read_all(&mut self, device: &Device) -> Result<Tensor, Error> {
        match self.header.shape.first() {
            Some(&rows) => self.read_rows(0..rows, device),
            None => self.read_runs(&[], [0].into_iter(), device),
        }
    }

    /// Some rows, in memory that doesn't depend on how many more there are.
    ///
    /// # Errors
    /// If the array has no such rows, reading fails, or memory runs out.
    pub fn read_rows(&mut self, rows: Range<usize>, device: &Device) -> Result<Tensor, Error> {
        let mut shape = self.header.shape.clone();
        let total =
            shape.first().copied().filter(|&total| rows.start <= rows.end && rows.end <= total);
        let total = total
            .ok_or_else(|| Error::Argument(format!("the shape {shape:?} has no rows {rows:?}")))?;
        shape[0] = rows.len();
        if shape.contains(&0) {
            return Ok(Tensor::zeros(device, self.header.dtype, &shape)?);
        }
        let row_len: usize = shape[1..].iter().product();
        if !self.header.fortran_order {
            return self.read_runs(&shape, [rows.start * row_len].into_iter(), device);
        }
        let holds = |(first, held): &(usize, Tensor)| {
            *first <= rows.start && rows.end <= first + held.shape()[0]
        };
        let (first, window) = match self.window.take().filter(holds) {
            Some(window) => window,
            None => {
                let ahead = WINDOW_BYTES / (row_len * self.header.dtype.size());
                shape[0] = ahead.clamp(rows.len(), total - rows.start);
                let columns = if shape[0] == total { 1 } else { row_len };
                let starts = (0..columns).map(|column| column * total + rows.start);
                shape.reverse();
                let axes: Vec<usize> = (0..shape.len()).rev().collect();
                (rows.start, self.read_runs(&shape, starts, &Device::cpu())?.permute(&axes)?)
            }
        };
        let tensor = window.slice(0, rows.start - first..rows.end - first, 1)?.to_device(device)?;
        self.window = (rows.end < first + window.shape()[0]).then_some((first, window));
        Ok(tensor)
    }

    /// Fills a tensor that isn't empty with equal runs of elements, which start at these indices.
    fn read_runs(
        &mut self,
        shape: &[usize],
        starts: impl ExactSizeIterator<Item = usize>,
        device: &Device,
    ) -> Result<Tensor, Error> {
        let is_host = device.id() == DeviceId::Cpu;
        let host = if is_host { device.clone() } else { Device::cpu() };
        let mut tensor = Tensor::for_overwrite(&host, self.header.dtype, shape)?;
        let size = self.header.dtype.size();
        tensor.as_mut()?.view_mut()?.write(|bytes| {
            let run_bytes = bytes.len() / starts.len();
            for (run, start) in bytes.chunks_exact_mut(run_bytes).zip(starts) {
                self.source.seek(SeekFrom::Start(self.start + (start * size) as u64))?;
                self.source.read_exact(run)?;
            }
            if self.header.big_endian != IS_BIG_ENDIAN {
                bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
            }
            Ok::<(), Error>(())
        })?;
        Ok(if is_host { tensor } else { tensor.to_device(device)? })
    }
}
