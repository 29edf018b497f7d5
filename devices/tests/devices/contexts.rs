//! Which cards get a context. Each check needs a process that has opened no other card.
#![allow(unsafe_code)]

use std::process::Command;

use rankwise_devices::cuda::{Card, Library};
use rankwise_devices::{Counter, Device, DeviceId};

use crate::ordering::{self, is_ramp, ramp};

fn cards_with_a_context() -> Vec<i32> {
    type Ask = unsafe extern "C" fn(i32, &mut u32, &mut i32) -> i32;
    let is_active = |&ordinal: &i32| {
        let mut is_active = 0;
        // SAFETY: the function has this type, and a device's handle is its ordinal.
        unsafe {
            let ask = Library::driver().unwrap().symbol::<Ask>(c"cuDevicePrimaryCtxGetState");
            assert_eq!(ask.unwrap()(ordinal, &mut 0, &mut is_active), 0);
        }
        is_active != 0
    };
    (0..Card::all().unwrap().len() as i32).filter(is_active).collect()
}

/// Runs the calling test again in a process of its own, and `body` there.
fn in_new_process(body: fn()) {
    if std::env::var_os("IS_CHILD").is_some() {
        return body();
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--ignored", "--exact", std::thread::current().name().unwrap()]);
    let output = child.env("IS_CHILD", "1").output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

mod gpu {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn asking_about_the_cards_makes_no_context() {
        in_new_process(|| {
            assert!(DeviceId::Cuda(0).is_available());
            let _any_may_be_missing = [Library::nvrtc(), Library::cublas(), Library::nccl()];
            Card::all().unwrap().iter().for_each(Card::empty_cache);
            assert!(is_ramp(&ramp(&Device::cpu(), 10)));
            assert_eq!(cards_with_a_context(), []);
        });
    }
}

mod two_cards {
    use super::*;

    #[test]
    #[ignore = "needs two GPUs"]
    fn no_thread_gives_a_context_to_a_card_that_was_not_opened() {
        in_new_process(|| {
            let (device, cpu) = (Device::open(DeviceId::Cuda(1)).unwrap(), Device::cpu());
            ordering::host_and_stream_take_turns(&device);
            ordering::one_stream_waits_for_another(&cpu, &device);
            ordering::a_started_copy_owns_its_tensors(device.stream(), &device, &device.host());
            let things = (ramp(&device, 10), ramp(&device.host(), 10), Counter::new(&device));
            let elsewhere = move || {
                assert!(is_ramp(&things.0));
                drop((things, device));
                Card::all().unwrap().iter().for_each(Card::empty_cache);
            };
            std::thread::spawn(elsewhere).join().unwrap();
            assert_eq!(cards_with_a_context(), [1]);
        });
    }
}
