//! The kinds of buffer that operations take.

use std::sync::Arc;

use rankwise_collectives::testing::run;
use rankwise_collectives::{DType, HostBuffer, RawBuffer, ReduceOp, Transport};

use crate::cluster::{TRANSPORTS, options, over_both};

#[test]
fn ranks_may_hold_the_same_tensor_in_different_containers() {
    over_both(5, |group| {
        let (ones, sum) = ([1.0f32; 2_000], ReduceOp::Sum);
        let mut shared = group.shared_buffer(ones.len()).unwrap();
        shared.copy_from_slice(&ones);
        let summed = match group.rank() {
            0 => group.start_all_reduce(ones, sum).wait().unwrap().to_vec(),
            1 => group.start_all_reduce(Box::<[f32]>::from(ones), sum).wait().unwrap().to_vec(),
            2 => group.start_all_reduce(shared, sum).wait().unwrap().to_vec(),
            3 => {
                let work = group.start_all_reduce(HostBuffer::from_slice(&ones).unwrap(), sum);
                work.wait().unwrap().as_slice().unwrap().to_vec()
            }
            _ => group.start_all_reduce(ones.to_vec(), sum).wait().unwrap(),
        };
        assert_eq!(summed, [5.0; 2_000]);
    });
}

#[test]
fn one_input_can_serve_several_operations_at_once() {
    over_both(2, |group| {
        let input: Arc<[u8]> = vec![group.rank() as u8; 100_000].into();
        let send = group.start_send(input.clone(), 1 - group.rank(), 0);
        let gather = group.start_all_gather(input.clone(), vec![9; 200_000]);
        let mut theirs = HostBuffer::zeroed(DType::U8, 100_000).unwrap();
        group.recv(&mut theirs, 1 - group.rank(), 0).unwrap();
        assert!(theirs.as_slice::<u8>().unwrap() == [1 - group.rank() as u8; 100_000]);
        assert!(gather.wait().unwrap().1 == [[0; 100_000], [1; 100_000]].concat());
        assert!(Arc::ptr_eq(&send.wait().unwrap(), &input));
    });
}

#[test]
#[allow(unsafe_code)]
fn a_raw_buffer_may_be_misaligned_or_null() {
    over_both(3, |group| {
        let mut shared = group.shared_buffer::<u8>(80_100).unwrap();
        for memory in [&mut vec![0; 80_100][..], &mut shared] {
            let bytes = &mut memory[1 + 2 * group.rank()..][..80_000];
            bytes.copy_from_slice(&1.5f64.to_ne_bytes().repeat(10_000));
            // SAFETY: 10,000 elements, which nothing else uses until the call has returned.
            let mut raw = unsafe { RawBuffer::new(bytes.as_mut_ptr(), 10_000, DType::F64) };
            group.all_reduce(&mut raw, ReduceOp::Sum).unwrap();
            assert!(*bytes == 4.5f64.to_ne_bytes().repeat(10_000));
        }
        // SAFETY: any pointer will do for no elements.
        let null = || unsafe { RawBuffer::new(std::ptr::null_mut(), 0, DType::BF16) };
        group.start_all_gather(null(), null()).wait().unwrap();
        group.send(&null(), group.rank(), 0).unwrap();
        assert_eq!(group.recv_any(&mut null(), 0).unwrap().len, 0);
    });
}

#[test]
#[allow(unsafe_code)]
fn bytes_that_a_peer_calls_bools_arrive_as_valid_ones() {
    over_both(2, |group| {
        if group.rank() == 0 {
            let mut bytes = [0u8, 2, 255];
            // SAFETY: three bytes, which nothing else uses.
            let mut raw = unsafe { RawBuffer::new(bytes.as_mut_ptr(), 3, DType::Bool) };
            (0..2).for_each(|_| group.send(&raw, 1, 0).unwrap());
            return group.broadcast(&mut raw, 0).unwrap();
        }
        let mut all = [[false; 3]; 3];
        group.recv(&mut all[0], 0, 0).unwrap();
        all[1] = group.start_recv(all[1], 0, 0).wait().unwrap().0;
        group.broadcast(&mut all[2], 0).unwrap();
        assert_eq!(bytemuck::cast_slice::<bool, u8>(all.as_flattened()), [0, 1, 1].repeat(3));
    });
}

#[test]
fn a_shared_buffer_starts_zeroed_is_its_ranks_own_and_outlives_its_group() {
    for transport in TRANSPORTS {
        run(3, &options(transport), |group| {
            let own = group.rank() as u64 + 1;
            assert!(group.shared_buffer::<u8>(0).unwrap().is_empty());
            let mut buffer = group.shared_buffer::<u64>(10_000).unwrap();
            assert_eq!(buffer.is_shared(), transport == Transport::Auto);
            assert_eq!(buffer[..], [0; 10_000]);
            buffer.fill(own);

            // To another group it is ordinary memory, as it is where a peer has dropped its own.
            let reversed = group.subgroup(&[2, 1, 0]).unwrap().unwrap();
            reversed.broadcast(&mut buffer[..3_000], 0).unwrap();
            if own == 1 {
                drop(buffer);
                return group.all_reduce(&mut [1u64; 3_000], ReduceOp::Sum).unwrap();
            }
            group.all_reduce(&mut buffer[3_000..6_000], ReduceOp::Sum).unwrap();
            drop((group, reversed));
            buffer[9_999] = 0;
            assert!(buffer[..] == [&[3; 3_000][..], &[6; 3_000], &[own; 3_999], &[0]].concat());
        });
    }
}
