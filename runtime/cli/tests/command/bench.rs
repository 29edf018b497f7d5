//! `rankwise bench`.

use serde_json::Value;

use crate::support::*;

fn rows(arguments: &str) -> Vec<Value> {
    let done = finish(&mut rankwise(&format!("bench {arguments} --json"))).exits(0);
    assert_eq!(done.stderr, "");
    done.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn the_table_has_a_header_and_a_checked_row_for_each_size() {
    let done = finish(rankwise("bench allreduce -n 2 --sizes").arg("0, 1 KiB,64k"))
        .exits(0)
        .prints("# allreduce, 2 ranks on 1 host, transport: shared memory\n")
        .prints(": ranks 0-1\n");
    let rows = done.stdout.lines().filter(|line| !line.starts_with('#'));
    let cells: Vec<Vec<&str>> = rows.map(|row| row.split_whitespace().collect()).collect();
    let fixed: Vec<_> =
        cells.iter().map(|row| [row[0], row[1], row[2], row[6]].join(" ")).collect();
    assert_eq!(fixed, ["0 0 f32 ok", "1024 256 f32 ok", "65536 16384 f32 ok"]);
}

#[test]
fn every_operation_runs_over_both_transports() {
    for (op, count, bus_factor) in [
        ("allreduce", 25000, 4.0 / 3.0),
        ("broadcast", 25000, 1.0),
        ("allgather", 24999, 2.0 / 3.0),
        ("reduce_scatter", 24999, 2.0 / 3.0),
        ("alltoall", 24999, 2.0 / 3.0),
        ("barrier", 0, 1.0),
        ("pingpong", 25000, 2.0),
    ] {
        for (transport, named) in [("auto", "shared memory"), ("tcp", "TCP")] {
            // The first size has fewer elements than there are ranks.
            let rows = rows(&format!("{op} -n 3 --sizes 8,100001 --transport {transport}"));
            let [_, row] = &rows[..] else { panic!("{rows:?}") };
            assert_eq!((&row["op"], &row["transport"]), (&op.into(), &named.into()));
            let figure = |name: &str| row[name].as_f64().unwrap();
            assert_eq!(["ranks", "bytes", "count"].map(figure), [3.0, 100001.0, count.into()]);
            let algbw = 4.0 * f64::from(count) / figure("median_us") / 1e3;
            assert!((figure("busbw_gb_s") - algbw * bus_factor).abs() < 1e-4 * (1.0 + algbw));
        }
    }
}

#[test]
fn every_dtype_passes_its_check() {
    for &dtype in rankwise_collectives::DType::ALL {
        let rows = rows(&format!("allreduce -n 3 --sizes 4K --dtype {dtype}"));
        assert_eq!(rows[0]["count"], 4096 / dtype.size());
    }
}

#[test]
fn the_asynchronous_form_can_be_timed() {
    assert_eq!(rows("allreduce -n 2 --sizes 1K --async")[0]["async"], true);
}

#[test]
fn a_compressed_mean_is_checked_against_its_bound() {
    for (arguments, form) in
        [("allreduce", "int4"), ("allreduce --dtype f16", "int8"), ("reduce_scatter", "bf16")]
    {
        let row =
            &rows(&format!("{arguments} --compress {form} --transport tcp -n 3 --sizes 9001"))[0];
        assert_eq!((&row["compress"], &row["check"]), (&form.into(), &"ok".into()), "{arguments}");
    }
}

#[test]
fn fresh_data_goes_with_each_kind_of_input_and_output() {
    for arguments in [
        "allreduce --shared-buffers",
        "allreduce --async --dtype bool",
        "broadcast",
        "allgather",
        "reduce_scatter",
        "pingpong",
        "none",
    ] {
        let row = &rows(&format!("{arguments} --fresh -n 3 --sizes 1001"))[0];
        assert_eq!((&row["fresh"], &row["check"]), (&true.into(), &"ok".into()), "{arguments}");
    }
}

#[test]
fn every_operation_runs_in_shared_buffers() {
    for op in
        ["allreduce", "broadcast", "allgather", "reduce_scatter", "alltoall", "barrier", "pingpong"]
    {
        let rows = rows(&format!("{op} -n 2 --sizes 8,1M --shared-buffers"));
        assert_eq!((&rows[1]["shared_buffers"], &rows[1]["check"]), (&true.into(), &"ok".into()));
    }
}

#[test]
fn without_n_it_is_one_rank_of_the_surrounding_job() {
    assert_eq!(rows("allreduce --sizes 8")[0]["ranks"], 1);

    let port = Port::reserve();
    let [one, zero] = [(1, 1), (0, 2)].map(|(node, ranks)| {
        let mut launcher = rankwise(&format!("run {} -n {ranks}", port.node(node, 2)));
        launcher.env(TOKEN, "secret");
        Running::start(launcher.args([RANKWISE, "bench", "alltoall", "--sizes=1K"]))
    });
    zero.finish().exits(0).prints("[0] # alltoall, 3 ranks");
    assert_eq!(one.finish().exits(0).stdout, "");
}

#[test]
fn many_ranks_form_a_group_under_the_usual_descriptor_limit() {
    let script = r#"ulimit -n 1024; exec "$0" run -n 256 -- "$0" bench allreduce --sizes 1K"#;
    finish(&mut shell(script)).exits(0).prints("256 ranks").prints(" ok\n");
}

#[test]
fn a_size_beyond_memory_is_an_error() {
    finish(&mut rankwise("bench allreduce --sizes 4000000T")).exits(1).complains("cannot allocate");
}

#[test]
fn bad_usage_is_status_2() {
    for (arguments, complaint) in [
        ("bench", "<OP>"),
        ("bench sort", "allreduce"),
        ("bench allreduce -n 0", "from 1 to"),
        ("bench allreduce --sizes 8,1X", "'1X'"),
        ("bench allreduce --dtype f8", "f8"),
        ("bench allreduce --transport udp", "auto, tcp"),
        ("bench broadcast --async", "--async is for allreduce"),
        ("bench allreduce --fresh --device cuda", "--fresh is for the CPU"),
        ("bench allreduce --pin", "--ranks"),
        ("bench broadcast --compress int8", "--compress is for allreduce and reduce_scatter"),
        ("bench allreduce --compress int8 --dtype f64", "not f64"),
        ("bench allreduce --compress int2", "expected one of bf16, int8, int4"),
        ("bench none", "without --fresh"),
        ("bench pingpong -n 1", "at least 2 ranks"),
        ("bench pingpong", "at least 2 ranks"),
    ] {
        assert_eq!(finish(&mut rankwise(arguments)).exits(2).complains(complaint).stdout, "");
    }
}

#[test]
fn fusion_checks_and_times_four_kernels() {
    let rows = rows("fusion --elements 3000");
    let cases = Vec::from_iter(rows.iter().map(|row| row["case"].as_str().unwrap()));
    assert_eq!(cases, ["mul_add", "bias_gelu", "softmax", "adam"]);
    for row in &rows {
        assert!(row["peer"] == "rankwise" && row["elements"] == 3000, "{row}");
        assert!(["first_call_us", "median_us"].iter().all(|it| row[it].as_f64() > Some(0.0)));
    }
    finish(rankwise("bench fusion --elements 1").env("RANKWISE_JIT_INTERPRET", "1"))
        .exits(0)
        .prints("first call (us)")
        .prints("  bias_gelu  ");
    for wrong in ["fusion --elements 0", "fusion --threads 0", "fusion -n 2", ""] {
        finish(&mut rankwise(&format!("bench {wrong}"))).exits(2);
    }
    finish(&mut rankwise("bench fusion --device cuda:999")).exits(1).complains("cuda:999");
}

#[test]
fn a_device_that_cannot_be_used_is_named() {
    let fails = |arguments: &str, status, words| {
        let done = finish(&mut rankwise(&format!("bench allreduce {arguments}"))).exits(status);
        assert!(done.stderr.contains(words), "{}", done.stderr);
    };
    fails("--device tpu", 2, "tpu");
    fails("--device cuda --shared-buffers", 2, "is for the CPU, not cuda");
    fails("--device cuda:999", 1, "cuda:999");
}
