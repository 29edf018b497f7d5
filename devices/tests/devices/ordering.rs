//! Counters, kept owners and asynchronous copies. The same checks run on a GPU's streams.

use std::sync::Arc;
use std::time::Duration;

use rankwise_devices::{Counter, DType, Device, Error, Stream, Tensor};

pub const LONG: Duration = Duration::from_secs(60);

/// Holds a stream until it is dropped.
pub struct Gate(Counter);

impl Gate {
    pub fn on(stream: &Stream) -> Gate {
        let counter = Counter::new(&Device::of(stream)).unwrap();
        stream.wait_counter(&counter, 1).unwrap();
        Gate(counter)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.set(1);
    }
}

pub fn ramp(device: &Device, len: usize) -> Tensor {
    Tensor::from_slice(device, &Vec::from_iter(0..len as u32), &[len]).unwrap()
}

pub fn is_ramp(tensor: &Tensor) -> bool {
    tensor.to_vec::<u32>().unwrap().into_iter().eq(0..tensor.layout().len() as u32)
}

pub fn host_and_stream_take_turns(device: &Device) {
    let (stream, counter) = (device.stream(), Counter::new(device).unwrap());
    let start = u32::MAX - 4;
    counter.set(start);
    let step = |turn: u32| start.wrapping_add(turn);
    for turn in (1..20).step_by(2) {
        stream.wait_counter(&counter, step(turn)).unwrap();
        stream.set_counter(&counter, step(turn + 1)).unwrap();
    }
    for turn in (1..20).step_by(2) {
        assert!(!counter.wait(step(turn), Duration::from_millis(1)));
        counter.set(step(turn));
        assert!(counter.wait(step(turn + 1), LONG));
        assert_eq!(counter.get(), step(turn + 1));
    }
    stream.set_counter(&counter, 99).unwrap();
    drop(counter);
    assert_eq!(Counter::new(device).unwrap().get(), 0);
    stream.synchronize().unwrap();
}

pub fn an_owner_outlives_the_work_before_it(device: &Device) {
    let (stream, owner) = (device.stream(), Arc::new(()));
    let gate = Gate::on(stream);
    stream.keep(owner.clone());
    let (event, task) = (stream.record().unwrap(), stream.enqueue(|| 5));
    std::thread::sleep(Duration::from_millis(20));
    assert!(Arc::strong_count(&owner) == 2 && !event.is_completed() && !task.is_completed());
    drop(gate);
    assert_eq!((task.wait(), Arc::strong_count(&owner)), (Ok(5), 1));
    event.synchronize().unwrap();
}

pub fn one_stream_waits_for_another(first: &Device, second: &Device) {
    let counter = Counter::new(second).unwrap();
    let gate = Gate::on(first.stream());
    second.stream().wait(&first.stream().record().unwrap()).unwrap();
    second.stream().set_counter(&counter, 1).unwrap();
    assert!(!counter.wait(1, Duration::from_millis(20)));
    drop(gate);
    assert!(counter.wait(1, LONG));
}

pub fn a_started_copy_owns_its_tensors(stream: &Stream, target: &Device, source: &Device) {
    for transposes in [false, true] {
        let mut matrix = ramp(source, 600).reshape(&[20, 30]).unwrap();
        matrix = if transposes { matrix.permute(&[1, 0]).unwrap() } else { matrix };
        let blank = || Tensor::zeros(target, DType::U32, matrix.shape()).unwrap();
        let (kept, abandoned) = (blank(), blank());
        let pending = stream.start_copy(&matrix, kept).unwrap();
        std::mem::forget(stream.start_copy(&matrix, abandoned).unwrap());
        let expected = matrix.to_vec::<u32>().unwrap();
        drop(matrix);
        let _would_take_freed_memory = Tensor::zeros(source, DType::U32, &[600]).unwrap();
        assert_eq!(pending.wait().unwrap().to_vec::<u32>().unwrap(), expected);
    }
    let shared = ramp(target, 4);
    let refusal = stream.start_copy(&ramp(source, 4), shared.clone()).unwrap_err();
    assert_eq!(refusal, Error::Shared { handles: 2 });
    let refusal = stream.start_copy(&ramp(source, 5), shared).unwrap_err();
    assert!(matches!(refusal, Error::WrongShape { .. }));
}

#[allow(unsafe_code)]
pub fn a_raw_copy_takes_its_turn(device: &Device) {
    let (source, host) = (ramp(device, 100), device.host());
    let (mut target, stream) = (Tensor::zeros(&host, DType::U32, &[100]).unwrap(), device.stream());
    let gate = Gate::on(stream);
    let (to, from) = (target.as_mut().unwrap().as_mut_ptr(), source.as_ref().as_ptr());
    // SAFETY: both have 400 bytes, and outlive the copy, which is held back while the target is read.
    unsafe { stream.copy_raw(to, from, 400).unwrap() };
    assert_eq!(target.to_vec::<u32>().unwrap(), [0; 100]);
    drop(gate);
    stream.synchronize().unwrap();
    assert!(is_ramp(&target));
}

#[test]
fn the_cpus_stream_keeps_every_order() {
    let cpu = Device::cpu();
    host_and_stream_take_turns(&cpu);
    an_owner_outlives_the_work_before_it(&cpu);
    one_stream_waits_for_another(&cpu, &Device::cpu());
    a_started_copy_owns_its_tensors(cpu.stream(), &cpu, &cpu);
    a_raw_copy_takes_its_turn(&cpu);
}

#[test]
fn a_borrower_comes_between_the_home_streams_earlier_and_later_work_even_if_it_panics() {
    let [home, borrower] = [(); 2].map(|()| Device::cpu().stream().clone());
    let (gate, used) = (Gate::on(&home), Counter::new(&Device::cpu()).unwrap());
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        borrower.borrowing([&home, &borrower, &home], || {
            borrower.enqueue(|| std::thread::sleep(Duration::from_millis(20)));
            borrower.set_counter(&used, 1).unwrap();
            panic!("after queueing");
        })
    }));
    assert!(outcome.is_err() && !used.wait(1, Duration::from_millis(50)));
    drop(gate);
    assert_eq!(home.run(|| used.get()), Ok(1));
}

#[test]
#[allow(unsafe_code)]
fn a_foreign_tensor_keeps_its_owner_until_its_last_handle() {
    let owner = Arc::new([1u32, 2, 3, 4]);
    let wrap = |shape: &[usize]| {
        let (start, layout) = (owner.as_ptr().cast_mut().cast(), crate::Layout::contiguous(shape)?);
        // SAFETY: the owner keeps 16 bytes alive, and the test only reads them.
        unsafe {
            Tensor::from_foreign(&Device::cpu(), start, 16, DType::U32, layout, owner.clone())
        }
    };
    assert!(wrap(&[5]).is_err());
    let column = wrap(&[2, 2]).unwrap().slice(1, 1..2, 1).unwrap();
    assert_eq!((column.to_vec::<u32>().unwrap(), Arc::strong_count(&owner)), (vec![2, 4], 2));
    drop(column);
    assert_eq!(Arc::strong_count(&owner), 1);
}
