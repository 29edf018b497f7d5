//! A bad argument is named, nothing is written, and a group whose ranks all refused goes on.

use std::time::Duration;

use rankwise_collectives::ReduceOp::{Avg, ScaledSum, Sum, Xor};
use rankwise_collectives::store::MemoryStore;
use rankwise_collectives::{ArgumentError, DType, Error, HostBuffer, ProcessGroup, Transport};
use rankwise_devices::{Buffer, BufferMut, Device, RawBuffer, Tensor, View, ViewMut};

use crate::cluster::{options, over_both};

/// Checks each call's message, and that the group then still adds up.
macro_rules! refused {
    ($group:ident: $($call:expr => $message:expr,)*) => {$(
        let Err(error) = $call.map_err(Error::from) else { panic!("{} went through", stringify!($call)) };
        assert!(matches!(error, Error::Argument(_)), "{}: {error}", stringify!($call));
        assert_eq!(error.to_string(), $message, "{}", stringify!($call));
        assert_eq!($group.start_all_reduce([1u8], Sum).wait().unwrap(), [3]);
    )*};
}

fn host(dtype: DType, len: usize) -> HostBuffer {
    HostBuffer::zeroed(dtype, len).unwrap()
}

#[test]
fn ranks_out_of_range() {
    over_both(3, |g| {
        let (data, root) = (&mut [7u8; 3], "root 3 is out of range for a group of 3");
        refused! { g:
            g.broadcast(data, 3) => root,
            g.start_broadcast([0u8], 3).wait() => root,
            g.broadcast_coalesced(&mut [[0u8]], 3) => root,
            g.reduce(data, Sum, 3) => root,
            g.gather(&[0], data, 3) => root,
            g.scatter_uneven(&[0u8; 3], &mut data[..1], &[1; 3], 3) => root,
            g.broadcast(data, 1 << 32) => "root 4294967296 is out of range for a group of 3",
            g.send(data, 3, 0) => "destination 3 is out of range for a group of 3",
            g.start_send([0u8], usize::MAX, 0).wait() => format!("destination {} is out of range for a group of 3", usize::MAX),
            g.recv(data, 4, 0) => "source 4 is out of range for a group of 3",
            g.start_recv([0u8], 5, 0).wait() => "source 5 is out of range for a group of 3",
            g.subgroup(&[0, 6]) => "rank 6 is out of range for a group of 3",
            g.subgroup(&[1, 2, 1]) => "rank 1 is listed twice",
        }
        assert_eq!(*data, [7; 3]);
        assert!(g.host_name(3).is_none() && g.address(3).is_none() && !g.shares_memory_with(3));
    });
}

#[test]
fn lengths_that_do_not_fit() {
    over_both(3, |g| {
        let (two, five, six) = (&mut [7u16; 2], &mut [7u16; 5], &mut [7u16; 6]);
        let (rank, most) = (g.rank(), isize::MAX as usize / 2);
        refused! { g:
            g.all_gather(two, five) => "the output has 5 elements, but must have 6",
            g.start_all_gather([0u8], [0u8; 4]).wait() => "the output has 4 elements, but must have 3",
            g.all_gather_in_place(five) => "the buffer has 5 elements, which 3 ranks cannot share evenly",
            g.all_gather_uneven(two, six, &[2, 4]) => "the list of counts has 2 elements, but must have 3",
            g.all_gather_uneven(two, six, &[]) => "the list of counts has 0 elements, but must have 3",
            g.all_gather_uneven(five, six, &[2; 3]) => "the input has 5 elements, but must have 2",
            g.all_gather_uneven(two, six, &[usize::MAX, 2, 5]) => format!("the sum of the counts is over the limit of {most}"),
            g.gather(two, five, rank) => "the root's output has 5 elements, but must have 6",
            g.gather_uneven(two, six, &[1; 3], 0) => "the input has 2 elements, but must have 1",
            g.scatter(five, two, rank) => "the root's input has 5 elements, but must have 6",
            g.scatter_uneven(six, two, &[3; 3], 1) => "the output has 2 elements, but must have 3",
            g.reduce_scatter(five, two, Sum) => "the input has 5 elements, but must have 6",
            g.reduce_scatter_uneven(five, two, &[2; 3], Sum) => "the input has 5 elements, but must have 6",
            g.all_to_all(five, six) => "the input has 5 elements, which 3 ranks cannot share evenly",
            g.all_to_all(six, five) => "the output has 5 elements, but must have 6",
            g.all_to_all_uneven(five, six, &[2; 3], &[2; 3]) => "the input has 5 elements, but must have 6",
            g.all_to_all_uneven(six, five, &[2; 3], &[2; 3]) => "the output has 5 elements, but must have 6",
            g.all_to_all_uneven(six, five, &[2; 4], &[2; 3]) => "the list of counts has 4 elements, but must have 3",
            g.all_to_all_uneven(&[0; 3], six, &[1; 3], &[2; 3]) => "the part that this rank sends to itself has 1 elements, but must have 2",
            g.all_gather_coalesced(&[*two, *two], &mut [*six]) => "the list of outputs has 1 elements, but must have 2",
            g.all_gather_coalesced(&[*two], &mut [*five]) => "an output of the list has 5 elements, but must have 6",
            g.reduce_scatter_coalesced(&[*five], &mut [*two], Sum) => "an input of the list has 5 elements, but must have 6",
            g.shared_buffer::<u16>(usize::MAX) => format!("the length of a shared buffer is over the limit of {}", most / 6),
        }
        assert_eq!((*two, *five, *six), ([7; 2], [7; 5], [7; 6]));
    });
}

#[test]
fn dtypes_that_do_not_go_with_the_reduction_or_each_other() {
    use DType::{F32, I32};
    over_both(3, |g| {
        let mixed = "a tensor of the list is i32, but must be f32";
        refused! { g:
            g.all_reduce(&mut [0f32], Xor) => "xor cannot reduce f32",
            g.all_reduce(&mut [0f64; 0], Xor) => "xor cannot reduce f64",
            g.start_all_reduce([true], Avg).wait() => "avg cannot reduce bool",
            g.reduce(&mut [0i8], ScaledSum(0.5), 0) => "sum scaled by 0.5 cannot reduce i8",
            g.reduce_scatter(&[0f32; 3], &mut [0.0], Xor) => "xor cannot reduce f32",
            g.all_reduce_coalesced(&mut [[0f32]], Xor) => "xor cannot reduce f32",
            g.reduce_scatter_coalesced(&[[0f32; 3]], &mut [[0.0]], Xor) => "xor cannot reduce f32",
            g.all_gather(&host(F32, 1), &mut host(I32, 3)) => "the output is i32, but must be f32",
            g.all_to_all(&host(F32, 3), &mut host(I32, 3)) => "the output is i32, but must be f32",
            g.reduce_scatter(&host(F32, 3), &mut host(I32, 1), Sum) => "the input is f32, but must be i32",
            g.all_reduce_coalesced(&mut [host(F32, 1), host(I32, 1)], Sum) => mixed,
            g.broadcast_coalesced(&mut [host(F32, 1), host(I32, 0)], 0) => mixed,
            g.all_gather_coalesced(&[host(F32, 1)], &mut [host(I32, 3)]) => mixed,
        }
    });
}

#[test]
fn a_group_that_cannot_be_is_refused_at_once() {
    let (store, mut options) = (MemoryStore::new(), options(Transport::Auto));
    for (rank, size, named) in [(7, 2, "7"), (0, 0, "0"), (0, 1 << 40, "1099511627776")] {
        let error = ProcessGroup::from_store(&store, rank, size, options.clone()).unwrap_err();
        assert!(error.to_string().contains(named), "{error}");
    }
    options.timeout = Duration::ZERO;
    let error = ProcessGroup::from_store(&store, 0, 2, options).unwrap_err();
    assert_eq!(error.to_string(), "the timeout must be longer than zero");
}

/// A user's own buffer, written as the documentation shows.
struct Wrapper<B>(B);

impl<B: Buffer> Buffer for Wrapper<B> {
    type Element = B::Element;

    fn view(&self) -> View<'_> {
        self.0.view()
    }
}

impl<B: BufferMut> BufferMut for Wrapper<B> {
    fn view_mut(&mut self) -> ViewMut<'_> {
        self.0.view_mut()
    }
}

#[test]
#[allow(unsafe_code)]
fn a_view_of_what_the_host_cannot_borrow() {
    let device = Device::cpu();
    let matrix = || Tensor::from_slice(&device, &[1.0f32, 2.0, 3.0, 4.0], &[2, 2]).unwrap();
    let refusal = |reason| {
        let error = rankwise_devices::Error::UnusableView { reason };
        ArgumentError::Tensor { reason: error.to_string() }.to_string()
    };
    let is_shared = refusal("its memory has other handles; drop them, or call `make_mut`");
    let is_strided = refusal("it is not contiguous");
    let is_on_a_stream = refusal(
        "it is on a GPU or a stream; pass the tensor itself, or implement `on_stream` and \
         `on_stream_mut` for its wrapper",
    );
    over_both(3, |g| {
        let original = matrix();
        let shared = || Wrapper(original.clone());
        let strided = || Wrapper(matrix().permute(&[1, 0]).unwrap());
        let mut memory = [1.0f32; 4];
        let start = memory.as_mut_ptr().cast();
        // SAFETY: four elements, which nothing else uses.
        let on_stream = || unsafe { RawBuffer::on(device.stream().clone(), start, 4, DType::F32) };
        let all = &mut host(DType::F32, 12);
        refused! { g:
            g.all_reduce(&mut original.clone().view_mut(), Sum) => is_shared,
            g.all_reduce(&mut shared(), Sum) => is_shared,
            g.start_all_reduce(shared(), Sum).wait() => is_shared,
            g.all_reduce_coalesced(&mut [Wrapper(matrix()), shared()], Sum) => is_shared,
            g.all_reduce_update(&matrix(), &mut shared(), Sum, |_| Ok(())) => is_shared,
            g.recv(&mut shared(), 0, 0) => is_shared,
            g.start_recv(shared(), 0, 0).wait() => is_shared,
            g.broadcast(&mut strided(), 0) => is_strided,
            g.all_gather(&strided(), all) => is_strided,
            g.all_gather(&strided().0.view(), all) => is_strided,
            g.send(&strided(), 0, 0) => is_strided,
            g.start_send(strided(), 0, 0).wait() => is_strided,
            g.all_reduce(&mut Wrapper(on_stream()), Sum) => is_on_a_stream,
            g.all_gather(&on_stream().view(), all) => is_on_a_stream,
        }
        // Other handles stand in the way of writing alone.
        g.all_gather(&shared(), all).unwrap();
        assert_eq!(all.as_slice::<f32>().unwrap(), [1.0, 2.0, 3.0, 4.0].repeat(3));
    });
}
