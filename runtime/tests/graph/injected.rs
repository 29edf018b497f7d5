//! What only the model of NVIDIA's libraries can check.

use rankwise_runtime::DeviceId;

use crate::gpu::check_across;

/// The model ends a process that gives a context to any other card.
#[test]
#[ignore = "needs the model of NVIDIA's libraries"]
fn a_graph_on_another_card_leaves_the_first_alone() {
    if std::env::var_os("CUDA_MODEL_CONTEXTS").is_some() {
        return check_across(DeviceId::Cuda(1), DeviceId::Cpu);
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args(["--ignored", "--exact", std::thread::current().name().unwrap()]);
    let output = child.env("CUDA_MODEL_CONTEXTS", "1").output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}
