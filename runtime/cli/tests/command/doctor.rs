//! `rankwise doctor`.

use std::process::Command;

use crate::support::*;

/// A rank started by hand.
fn by_hand(port: &Port, rank: usize, size: usize) -> Command {
    let mut command = rankwise("doctor");
    command.envs([("RANK", rank), ("WORLD_SIZE", size)].map(|(name, n)| (name, n.to_string())));
    command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.number.to_string());
    command
}

#[test]
fn alone_it_describes_a_group_of_one() {
    finish(rankwise("doctor").env("CUDA_VISIBLE_DEVICES", ""))
        .exits(0)
        .prints("launcher     none")
        .prints("gpu          none: ")
        .prints("1 rank on 1 host")
        .prints("Nothing to change.");
}

#[test]
fn under_a_launcher_rank_0_reports_for_all_and_hides_the_token() {
    let done =
        finish(rankwise("run -n 3").args([RANKWISE, "doctor"]).env("RANKWISE_TOKEN", "s3cret"))
            .exits(0)
            .prints("rankwise run, with 3 ranks")
            .prints("served by the launcher at 127.0.0.1:")
            .prints("transport    shared memory")
            .prints(" at 127.0.0.1: ranks 0-2")
            .prints("RANKWISE_TOKEN=(hidden)");
    assert!(done.stdout.lines().all(|line| line.starts_with("[0]") && !line.contains("s3cret")));
    let link = done.stdout.lines().find(|line| line.ends_with("(ranks 0 and 1)")).unwrap();
    let figures: Vec<f64> = link.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    assert!(figures[..2].iter().all(|figure| figure.is_finite()) && figures[0] > 0.0, "{link}");
}

#[test]
fn doubtful_settings_get_warnings() {
    finish(rankwise("doctor -n 2").env("RANKWISE_TRANSPORT", "tcp").env("RANKWISE_TOKN", "s3cret"))
        .exits(0)
        .prints("fix: unset RANKWISE_TRANSPORT")
        .prints("RANKWISE_TOKN=(hidden)")
        .prints("warning: RANKWISE_TOKN is set");
    let jit = [("RANKWISE_JIT_THREADS", "3"), ("RANKWISE_JIT_CACH", "off")];
    let done = finish(rankwise("doctor").envs(jit)).prints("warning: RANKWISE_JIT_CACH is set");
    assert!(!done.stdout.contains("RANKWISE_JIT_THREADS is set"));
    finish(rankwise("doctor").env("SLURM_NTASKS", "4").env("SLURM_PROCID", "0"))
        .exits(0)
        .prints("fix: start it with srun");
    let cores = std::thread::available_parallelism().unwrap().get();
    finish(&mut rankwise(&format!("doctor -n {}", cores + 1))).prints("fix: start fewer ranks");
}

#[test]
#[cfg(feature = "cuda")]
fn a_driver_that_is_old_or_incomplete_is_named_and_nothing_panics() {
    let version =
        |number| format!("int cuDriverGetVersion(int* it) {{ *it = {number}; return 0; }}");
    let init = "int cuInit(int flags) { return 0; }";
    for (source, reason) in [
        (format!("{init} {}", version(11080)), "it is for CUDA 11.8, and 12.0 or later is needed"),
        (format!("{init} {}", version(13000)), "libcuda.so.1 has no function cuGetErrorName"),
        (init.to_owned(), "libcuda.so.1 has no function cuDriverGetVersion"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("driver.c"), source).unwrap();
        let mut compile = Command::new("cc");
        compile.args(["-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1"]).current_dir(&folder);
        assert!(compile.status().unwrap().success());
        finish(rankwise("doctor").env("RANKWISE_CUDA_LIBRARIES", folder.path()))
            .exits(0)
            .prints(reason)
            .prints("Nothing to change.");
    }
}

#[test]
fn a_bad_variable_is_named() {
    for (name, value) in [("RANKWISE_TIMEOUT", "soon"), ("RANK", "0")] {
        finish(rankwise("doctor").env(name, value)).exits(1).complains(name).complains("fix: ");
    }
}

#[test]
fn a_missing_rank_is_named() {
    finish(by_hand(&Port::reserve(), 0, 2).env("RANKWISE_TIMEOUT", "2"))
        .exits(1)
        .prints("served by rank 0 at 127.0.0.1:")
        .complains("rank 1 of 2 did not join")
        .complains("fix: see that those ranks were started");
}

#[test]
fn a_wait_is_reported_and_names_the_other_job() {
    let port = Port::reserve();
    let _first = Running::start(
        by_hand(&port, 0, 2).envs([("RANKWISE_JOB", "a"), ("RANKWISE_TIMEOUT", "5m")]),
    );
    eventually("the store", || std::net::TcpStream::connect(("127.0.0.1", port.number)).is_ok());
    finish(by_hand(&port, 1, 2).envs([("RANKWISE_JOB", "b"), ("RANKWISE_TIMEOUT", "6")]))
        .exits(1)
        .complains("rank 1 has waited")
        .complains(r#"came for the job "a", but this is the job "b""#);
}

#[test]
fn ranks_that_disagree_on_the_size_are_told_what_to_set() {
    let port = Port::reserve();
    let ranks =
        [(0, 2), (1, 3)].map(|(rank, size)| Running::start(&mut by_hand(&port, rank, size)));
    for rank in ranks {
        rank.finish().exits(1).complains("fix: give every rank the same WORLD_SIZE");
    }
}

#[test]
#[ignore = "needs root, to be two users"]
fn ranks_of_two_users_with_a_token_are_said_to_use_tcp() {
    use std::os::unix::fs::PermissionsExt;
    use std::os::unix::process::CommandExt;

    // The build's folder may be closed to the other user.
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, std::fs::Permissions::from_mode(0o755)).unwrap();
    let copy = folder.path().join("rankwise");
    assert!(Command::new("cp").arg(RANKWISE).arg(&copy).status().unwrap().success());
    for (arguments, said) in
        [("doctor", "transport    TCP"), ("bench barrier --json", r#""transport":"TCP""#)]
    {
        let port = Port::reserve();
        let [first, second] = [0, 1].map(|rank| {
            let (model, mut command) = (by_hand(&port, rank, 2), Command::new(&copy));
            command.envs(model.get_envs().filter_map(|(name, value)| Some((name, value?))));
            command.args(arguments.split(' ')).env("RANKWISE_TOKEN", "shared").current_dir("/");
            Running::start(command.uid(rank as u32 * 12345))
        });
        first.finish().exits(0).prints(said);
        second.finish().exits(0);
    }
}
