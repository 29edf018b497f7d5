//! Memory, streams and copies on one GPU.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use proptest::prop_assert;
use proptest::test_runner::{Config, TestRunner};
use rankwise_devices::cuda::cudarc::driver::CudaContext;
use rankwise_devices::cuda::{self, Card, Current, Library, Timer};
use rankwise_devices::{Allocator, Block, Counter, DType, Device, DeviceId, Error, Result};
use rankwise_devices::{Tensor, TensorMut, TrackingAllocator};

use crate::ordering::{self, Gate, is_ramp, ramp};
use crate::tensors::{copies, copy_is_exact};

const GPU: DeviceId = DeviceId::Cuda(0);

/// Tests take turns: they share the cache, and the driver's calls may wait for a held stream.
pub fn alone() -> (MutexGuard<'static, ()>, Device) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    Card::get(GPU).unwrap().empty_cache();
    let device = Device::open(GPU).unwrap();
    // So that no test has to pin a counter's memory while it holds a stream.
    drop([(); 8].map(|()| Counter::new(&device).unwrap()));
    (turn, device)
}

pub fn check_copies(devices: [&Device; 2]) {
    let check = |(layouts, element_type)| {
        prop_assert!(copy_is_exact(layouts, element_type, devices));
        Ok(())
    };
    TestRunner::new(Config { cases: 150, ..crate::seeded() }).run(&copies(), check).unwrap();
}

fn address(tensor: &Tensor) -> usize {
    tensor.as_ref().as_ptr().addr()
}

#[test]
#[ignore = "needs a GPU"]
fn a_card_describes_itself() {
    let (_turn, device) = alone();
    let card = Card::get(GPU).unwrap();
    assert!(DeviceId::available().contains(&GPU) && cuda::driver_version().unwrap() >= (12, 0));
    assert!(!card.name().is_empty() && card.multiprocessors() > 0);
    assert!(card.compute_capability() >= (5, 0) && card.memory_bytes() > 1 << 20);
    assert_eq!((device.uuid(), Device::cpu().uuid()), (Some(card.uuid()), None));
    let message = cuda::check("cuMemAlloc", 2).unwrap_err().to_string();
    assert!(message.contains("cuMemAlloc") && message.contains("OUT_OF_MEMORY"), "{message}");
    assert!(Current::of(Device::cpu().stream()).is_err());
    assert!(device.with_stream(Device::cpu().stream().clone()).is_err());
}

#[test]
#[ignore = "needs a GPU"]
fn a_copy_in_any_direction_moves_each_element_and_touches_nothing_else() {
    let (_turn, device) = alone();
    let (cpu, pinned, other) = (Device::cpu(), device.host(), Device::open(GPU).unwrap());
    for pair in
        [[&device, &cpu], [&cpu, &device], [&pinned, &device], [&device; 2], [&device, &other]]
    {
        check_copies(pair);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_long_copy_goes_in_pieces_through_bounded_staging() {
    let (_turn, device) = alone();
    let bytes = Vec::from_iter(0..251u8).repeat(300_000);
    let tensor = Tensor::from_bytes(&device, DType::U8, &[bytes.len()], &bytes).unwrap();
    for host in [Device::cpu(), device.host()] {
        assert!(tensor.to_device(&host).unwrap().as_ref().bytes().unwrap() == bytes);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_host_never_sees_device_memory_or_a_bad_bool() {
    let (_turn, device) = alone();
    let mut bytes = Tensor::from_slice(&device, &[0u8, 7, 1, 255], &[4]).unwrap();
    let refusal = Error::WrongDevice { expected: DeviceId::Cpu, actual: GPU };
    assert_eq!(bytes.as_ref().as_slice::<u8>().unwrap_err(), refusal);
    assert_eq!(bytes.as_mut().unwrap().bytes_mut().unwrap_err(), refusal);
    assert_eq!(bytes.as_mut().unwrap().view_mut().unwrap_err(), refusal);

    let flags = bytes.with_element_type(DType::Bool).unwrap();
    for host in [Device::cpu(), device.host()] {
        let blank = || Tensor::zeros(&host, DType::Bool, &[4]).unwrap();
        let started = device.stream().start_copy(&flags, blank()).unwrap().wait().unwrap();
        assert_eq!(started.as_ref().bytes().unwrap(), [0, 1, 1, 1]);
        assert_eq!(flags.to_device(&host).unwrap().as_ref().bytes().unwrap(), [0, 1, 1, 1]);
    }
    let mut spread = [false; 8];
    let whole = TensorMut::from_slice(&mut spread, &[8]).unwrap();
    let even = whole.layout().slice(0, 0..8, 2).unwrap();
    whole.with_layout(even).unwrap().copy_from(flags.as_ref()).unwrap();
    assert_eq!(spread.map(u8::from), [0, 0, 1, 0, 1, 0, 1, 0]);
}

#[test]
#[ignore = "needs a GPU"]
fn streams_keep_every_order() {
    let (_turn, device) = alone();
    let (cpu, other) = (Device::cpu(), Device::open(GPU).unwrap());
    ordering::host_and_stream_take_turns(&device);
    ordering::an_owner_outlives_the_work_before_it(&device);
    ordering::a_raw_copy_takes_its_turn(&device);
    for (first, second) in [(&device, &other), (&device, &cpu), (&cpu, &device)] {
        ordering::one_stream_waits_for_another(first, second);
    }
    for end in [&cpu, &device.host(), &device] {
        ordering::a_started_copy_owns_its_tensors(other.stream(), &device, end);
        ordering::a_started_copy_owns_its_tensors(other.stream(), end, &device);
    }
    let refusal = device.stream().set_counter(&Counter::new(&cpu).unwrap(), 1);
    assert_eq!(refusal, Err(Error::WrongDevice { expected: GPU, actual: DeviceId::Cpu }));
}

#[test]
#[ignore = "needs a GPU"]
fn a_task_may_use_its_stream_even_behind_a_wait_for_the_host() {
    let (_turn, device) = alone();
    let (cpu, tensor, go) = (Device::cpu(), ramp(&device, 10), Counter::new(&device).unwrap());
    let (gate, signal) = (Gate::on(cpu.stream()), go.clone());
    let task = device.stream().enqueue(move || signal.wait(1, ordering::LONG) && is_ramp(&tensor));
    device.stream().wait(&cpu.stream().record().unwrap()).unwrap();
    go.set(1);
    drop(gate);
    assert_eq!(task.wait(), Ok(true));
}

#[test]
#[ignore = "needs a GPU"]
fn a_busy_block_is_reused_by_its_own_stream_alone() {
    let (_turn, device) = alone();
    let tracker = Arc::new(TrackingAllocator::new(device.allocator().clone()));
    let device = device.with_allocator(tracker.clone()).unwrap();
    let other = device.with_stream(device.new_stream().unwrap()).unwrap();
    let new = |device| Tensor::for_overwrite(device, DType::U32, &[1000]).unwrap();
    let (busy, idle) = (new(&device), new(&other));
    let addresses = [address(&busy), address(&idle)];
    drop(idle);

    let gate = Gate::on(device.stream());
    drop(busy);
    let (theirs, ours) = (new(&other), new(&device));
    assert_eq!([address(&ours), address(&theirs)], addresses);
    drop((ours, gate));
    device.stream().synchronize().unwrap();
    assert_eq!(address(&new(&other)), addresses[0]);
    drop(theirs);
    assert!(tracker.leaks().is_empty());
}

/// Gives out the last block that it got, whoever may be using it.
#[derive(Debug)]
struct Careless(Arc<dyn Allocator>, Mutex<Option<Block>>);

impl Allocator for Careless {
    fn device(&self) -> DeviceId {
        GPU
    }

    fn allocate(&self, bytes: usize, alignment: usize) -> Result<Block> {
        self.1.lock().unwrap().take().map_or_else(|| self.0.allocate(bytes, alignment), Ok)
    }

    fn free(&self, block: Block) {
        *self.1.lock().unwrap() = Some(block);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn dropped_memory_is_not_overwritten_before_its_last_use_whatever_the_allocator() {
    let (_turn, device) = alone();
    let careless = Arc::new(Careless(device.allocator().clone(), Mutex::default()));
    let [writer, reader] = [(); 2].map(|()| Device::open(GPU).unwrap());
    let source = ramp(&device.with_allocator(careless.clone()).unwrap(), 1000);
    let mut target = Tensor::zeros(&reader, DType::U32, &[1000]).unwrap();

    let (gate, place) = (Gate::on(reader.stream()), address(&source));
    target.as_mut().unwrap().copy_from(source.as_ref()).unwrap();
    drop(source);
    let zeros =
        Tensor::zeros(&writer.with_allocator(careless).unwrap(), DType::U32, &[1000]).unwrap();
    std::thread::sleep(Duration::from_millis(20));
    drop(gate);
    assert!(address(&zeros) == place && is_ramp(&target));
    assert_eq!(zeros.to_vec::<u32>().unwrap(), [0; 1000]);
}

#[test]
#[ignore = "needs a GPU"]
fn the_cache_is_emptied_before_memory_runs_out() {
    let (_turn, device) = alone();
    let card = Card::get(GPU).unwrap();
    let take = |bytes| Tensor::for_overwrite(&device, DType::U8, &[bytes]);
    let (mut held, sixteenth) = (Vec::new(), card.memory_bytes() / 16);
    let refusal = loop {
        match take(sixteenth) {
            Ok(tensor) => held.push(tensor),
            Err(error) => break error,
        }
    };
    assert!(refusal.is_out_of_memory() && refusal.to_string().contains("cuda:0"), "{refusal}");
    let count = held.len();
    drop(held);
    assert!(count >= 2 && card.cached_bytes() >= count * sixteenth);
    let large = take(2 * sixteenth).unwrap();
    assert_eq!(card.cached_bytes(), 0);
    assert!(take(usize::MAX / 4).unwrap_err().is_out_of_memory());
    assert!(device.allocator().allocate(1, 1 << 22).unwrap().address().is_multiple_of(1 << 22));
    drop(large);
    let most = card.memory_bytes() / 32 * 31;
    // Another process may be using the card.
    if take(most).is_ok() {
        assert!(card.cached_bytes() >= most);
    }
    card.empty_cache();
}

#[test]
#[ignore = "needs a GPU"]
fn cudarcs_buffers_and_streams_can_be_passed_in() {
    let (_turn, device) = alone();
    let context = CudaContext::new(0).unwrap();
    for theirs in [context.new_stream().unwrap(), context.default_stream()] {
        let stream = cuda::stream_from_cudarc(theirs.clone()).unwrap();
        assert_eq!(Current::of(&stream).unwrap().stream(), theirs.cu_stream().cast());
        let mut buffer = theirs.clone_htod(&[0u32, 1, 2, 9, 9, 9]).unwrap();
        let head = cuda::with_view(buffer.slice(..3), &[3], |view| view.to_tensor(&device));
        let head = head.unwrap().unwrap();
        let fill = |mut view: TensorMut<'_>| view.copy_from(head.as_ref());
        cuda::with_view_mut(buffer.slice_mut(3..), &[3], fill).unwrap().unwrap();
        assert_eq!(theirs.clone_dtoh(&buffer).unwrap(), [0, 1, 2, 0, 1, 2]);
        assert!(cuda::with_view(buffer.as_view(), &[7], |_| ()).is_err());

        let tensor = cuda::tensor_from_cudarc(buffer, &[2, 3]).unwrap();
        assert!(tensor.device().stream() == &stream && &stream != device.stream());
        assert_eq!(tensor.permute(&[1, 0]).unwrap().to_vec::<u32>().unwrap(), [0, 0, 1, 1, 2, 2]);
    }
    assert!(cuda::stream_from_cudarc(context.per_thread_stream()).is_err());
}

#[test]
#[ignore = "needs a GPU"]
#[allow(unsafe_code)]
fn a_raw_stream_is_the_same_stream_and_the_threads_context_is_left_alone() {
    let (_turn, device) = alone();
    let current_context = || {
        let mut context = 0usize;
        // SAFETY: the function has this type.
        unsafe {
            let get: unsafe extern "C" fn(*mut usize) -> i32 =
                Library::driver().unwrap().symbol(c"cuCtxGetCurrent").unwrap();
            assert_eq!(get(&mut context), 0);
        }
        context
    };
    let check = || {
        let current = Current::of(device.stream()).unwrap();
        let (raw, inside) = (current.stream(), current_context());
        drop(current);
        // SAFETY: the device keeps the stream alive.
        let alias = unsafe { cuda::stream_from_raw(GPU, raw).unwrap() };
        assert!(&alias == device.stream() && is_ramp(&ramp(&Device::of(&alias), 5)));
        assert!(inside != 0 && current_context() == 0);
    };
    std::thread::scope(|scope| scope.spawn(check).join().unwrap());
    // SAFETY: the symbol is never called.
    let missing = unsafe { Library::driver().unwrap().symbol::<fn()>(c"cuNothing") };
    assert!(missing.unwrap_err().to_string().contains("has no function cuNothing"));
}

#[test]
#[ignore = "needs a GPU"]
fn a_timer_counts_what_the_stream_waited() {
    let (_turn, device) = alone();
    let mut timer = Timer::start(device.stream()).unwrap();
    device.stream().synchronize().unwrap();
    let gate = Gate::on(device.stream());
    timer.stop().unwrap();
    std::thread::sleep(Duration::from_millis(30));
    drop(gate);
    assert!(timer.elapsed().unwrap() >= Duration::from_millis(25));
}

#[test]
#[ignore = "needs a GPU"]
#[allow(unsafe_code)]
fn a_forked_child_is_refused_and_harms_nothing() {
    let (_turn, device) = alone();
    let (tensor, doomed, mut status) = (ramp(&device, 10), ramp(&device, 10), -1);
    // SAFETY: the child takes no lock that another thread holds, and never calls the driver.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(60);
                let refusals = [
                    Device::open(GPU).err(),
                    tensor.to_vec::<u32>().err(),
                    Tensor::zeros(&device.host(), DType::U8, &[1]).err(),
                    device.stream().synchronize().err(),
                ];
                drop((doomed, device));
                let says_why = |it: &Option<Error>| format!("{it:?}").contains("forked");
                let has_only_cpu = DeviceId::available() == [DeviceId::Cpu];
                libc::_exit(i32::from(!(refusals.iter().all(says_why) && has_only_cpu)));
            }
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    assert!(status == 0 && is_ramp(&tensor) && is_ramp(&doomed));
}
