//! NVIDIA's compiler, with no GPU, on every kind of kernel. `cargo xtask interop nvrtc` runs these.

use std::ptr::without_provenance_mut;

use rankwise_devices::DType::{self, BF16, Bool, F16, F32, F64, I8, I64, U8};
use rankwise_devices::Layout;

use super::nvrtc::Nvrtc;
use super::outline::Outline;
use super::plan::Plan;
use super::source::source;
use super::variant::{Span, Variant};
use crate::Reduction::{self, Max, Mean, Sum};
use crate::lower::Schedule;
use crate::native::{Cache, CacheOptions};
use crate::shapes::Shape;
use crate::strides::Strides;
use crate::{Error, Expr, Op, Program};

/// An H100's.
const MULTIPROCESSORS: usize = 132;
const ARCHITECTURES: [(u32, u32); 2] = [(8, 0), (9, 0)];

/// What a call with these inputs and contiguous outputs would compile.
fn generate(program: &Program, inputs: &[Layout]) -> (Variant, String) {
    let outline = Outline::new(program, &Schedule::new(program)).unwrap();
    let shape = Shape::new(inputs.iter().map(Layout::shape), program.axis).unwrap();
    let outputs = program.outputs.iter().map(|output| {
        let layout = Layout::contiguous(&Vec::from_iter(shape.output(output.is_reduced))).unwrap();
        (layout, program.nodes[output.node].dtype)
    });
    let inputs = inputs.iter().zip(&program.inputs).map(|(it, dtype)| (*it, dtype.unwrap_or(U8)));
    let mut strides = Strides::default();
    strides.begin(inputs.len() + outputs.len(), shape.lengths().len());
    for (index, (layout, dtype)) in inputs.chain(outputs).enumerate() {
        let first = without_provenance_mut(256 + layout.offset() * dtype.size());
        strides.set(index, first, dtype.size(), &layout);
    }
    let variant =
        Plan::new(&outline, &strides, shape.lengths(), shape.axis, MULTIPROCESSORS).variant();
    let source = source(&outline, &variant);
    (variant, source)
}

struct Report {
    variant: Variant,
    /// For the last architecture.
    ptx: String,
}

impl Report {
    /// The sizes in bytes of the instructions that begin so.
    fn sizes(&self, instruction: &str) -> Vec<usize> {
        let words = self.ptx.split_whitespace().filter(|word| word.starts_with(instruction));
        let sizes = words.map(|word| {
            let number = |part: &str| part[1..].parse::<usize>().ok();
            word.split('.').filter_map(number).product::<usize>() / 8
        });
        sizes.collect()
    }

    fn count(&self, instruction: &str) -> usize {
        self.sizes(instruction).len()
    }
}

/// Compiles for each architecture, and checks that no value leaves the registers.
fn compile(program: &Program, inputs: &[Layout]) -> Report {
    let ((variant, source), mut ptx) = (generate(program, inputs), String::new());
    for architecture in ARCHITECTURES {
        let mut nvrtc = Nvrtc::new(architecture).unwrap();
        nvrtc.options.push("--ptxas-options=--verbose".into());
        let compiled = nvrtc.compile(&source).unwrap_or_else(|error| panic!("{error}\n{source}"));
        let log = compiled.log().unwrap();
        let frames = Vec::from_iter(log.lines().filter(|line| line.contains("stack frame")));
        let clean = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
        assert!(
            !frames.is_empty() && frames.iter().all(|it| it.ends_with(clean)),
            "{variant:?}\n{log}"
        );
        assert!(!log.contains("warning"), "{variant:?}\n{log}");
        let cubin = compiled.read(c"nvrtcGetCUBINSize", c"nvrtcGetCUBIN").unwrap();
        assert!(cubin.starts_with(b"\x7fELF"));
        ptx =
            String::from_utf8(compiled.read(c"nvrtcGetPTXSize", c"nvrtcGetPTX").unwrap()).unwrap();
    }
    let report = Report { variant, ptx };
    // Without a rounding mode the assembler could contract them.
    let loose = ["add.f32", "mul.f32", "add.f64", "mul.f64"].map(|it| report.count(it));
    assert_eq!(loose, [0; 4], "{}", report.ptx);
    report
}

fn dense<const N: usize>(shapes: [&[usize]; N]) -> [Layout; N] {
    shapes.map(|shape| Layout::contiguous(shape).unwrap())
}

fn program(axis: isize, outputs: impl IntoIterator<Item = Expr>) -> Program {
    outputs
        .into_iter()
        .fold(Program::builder().axis(axis), |all, it| all.output(it))
        .build()
        .unwrap()
}

fn softmax(dtype: DType, axis: isize) -> Program {
    let x = Expr::input(0, dtype).cast(F32) * 0.125;
    let e = (&x - x.reduce(Max)).exp();
    program(axis, [(&e / e.reduce(Sum)).cast(dtype)])
}

mod nvrtc {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn aligned_tensors_move_sixteen_bytes_at_a_time() {
        for dtype in [I8, F16, BF16, F32, F64] {
            let [a, b, c] = [0, 1, 2].map(|index| Expr::input(index, dtype));
            let mul_add = Program::new(a * b + c).unwrap();
            let rows = compile(&mul_add, &dense([&[4096, 1024], &[4096, 1024], &[1024]]));
            let depth = rows.variant.depth;
            assert_eq!(rows.sizes("ld.global"), vec![16; 3 * depth], "{}", rows.ptx);
            assert_eq!(rows.sizes("st.global"), vec![16; depth], "{}", rows.ptx);
        }
        let [p, g, m, v] = [0, 1, 2, 3].map(|index| Expr::input(index, F32));
        let bias_gelu = Program::new((&p + &g).gelu()).unwrap();
        let report = compile(&bias_gelu, &dense([&[4096, 1024], &[1024]]));
        assert_eq!(report.sizes("ld.global"), [16; 4]);

        let (m, v) = (m * 0.9 + &g * 0.1, v * 0.999 + &g * &g * 0.001);
        let p = p - Expr::scalar(0, F32) * &m / (v.sqrt() + 1e-8);
        let adam = Program::builder().update(0, p).update(2, m).update(3, v).build().unwrap();
        let flat = compile(&adam, &dense([&[(1 << 32) + 1]; 4].map(|it| &it[..])));
        // The narrow ones are for the last few elements.
        assert_eq!(flat.sizes("ld.global"), [[16; 4], [16; 4], [4; 4]].concat());
        assert_eq!(flat.sizes("st.global"), [[16; 3], [16; 3], [4; 3]].concat());
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn other_layouts_load_single_elements_and_never_divide() {
        let sum = Program::new(Expr::input(0, F32) + Expr::input(1, F32)).unwrap();
        let [row, cube, most, square] = dense([&[1000], &[7, 8, 9], &[2; 12], &[1 << 16; 2]]);
        let reversed = |it: Layout| it.permute(&Vec::from_iter((0..it.rank()).rev())).unwrap();
        let shifted = row.with_offset(1).unwrap();
        for inputs in [
            [row, shifted],
            [reversed(cube); 2],
            [most, reversed(most)],
            [square, reversed(square)],
        ] {
            let report = compile(&sum, &inputs);
            assert_eq!(report.sizes("ld.global"), [4; 8]);
            assert_eq!(report.count("div") + report.count("rem"), 0);
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn every_operation_and_cast() {
        for &dtype in crate::DTYPES {
            let inputs = [0, 1, 2, 3].map(|index| Expr::input(index, dtype));
            let operations = Op::ALL.iter().filter_map(|&op| {
                let mut operands = inputs[..op.arity()].to_vec();
                if op == Op::Select {
                    operands[0] = operands[0].cast(Bool);
                }
                op.result_dtype(&Vec::from_iter(operands.iter().map(Expr::dtype))).ok()?;
                Some(Expr::apply(op, &operands))
            });
            let all = program(
                0,
                operations.chain(crate::DTYPES.iter().copied().map(|to| inputs[0].cast(to))),
            );
            compile(&all, &vec![dense([&[1000]])[0]; all.inputs.len()]);
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn every_reduction_of_every_dtype() {
        for dtypes in crate::DTYPES.chunks(3) {
            let reductions = dtypes.iter().enumerate().flat_map(|(index, &dtype)| {
                let taken = Reduction::ALL.iter().filter(move |it| it.result_dtype(dtype).is_ok());
                taken.map(move |&reduction| Expr::input(index, dtype).reduce(reduction))
            });
            compile(&program(0, reductions), &vec![dense([&[5000]])[0]; dtypes.len()]);
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn sums_of_few_long_rows_many_short_rows_and_columns() {
        for (dtype, shape, axis, bytes, span) in [
            (F32, [1, 1 << 33], 1, 16, Span::Split),
            (BF16, [3, 100_001], 1, 2, Span::Split),
            (F32, [1 << 20, 1024], 1, 16, Span::Streamed),
            (F16, [1 << 20, 64], 1, 16, Span::Held { rounds: 2, blocks: 1 }),
            (I64, [1 << 20, 3], 1, 8, Span::Held { rounds: 3, blocks: 1 }),
            (F32, [16_384, 1024], 0, 4, Span::Split),
            (F64, [2000, 100], 0, 8, Span::Streamed),
            (F32, [5, 1 << 20], 0, 4, Span::Held { rounds: 6, blocks: 1 }),
        ] {
            let sum = program(axis, [Expr::input(0, dtype).reduce(Sum)]);
            let report = compile(&sum, &dense([&shape]));
            let teams = report.variant.teams.unwrap();
            assert_eq!((teams.span, teams.is_across), (span, axis == 0), "{shape:?}");
            assert!(report.sizes("ld.global").contains(&bytes), "{shape:?}: {}", report.ptx);
            assert_eq!(report.count("atom") + report.count("red."), 0);
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn a_line_that_fits_the_registers_is_read_and_computed_once() {
        let exponential = compile(&Program::new(Expr::input(0, F32).exp()).unwrap(), &dense([&[]]));
        let fmas = exponential.count("fma") / exponential.variant.depth;
        for (dtype, shape, axis, elements) in [
            (F32, [4096, 128], 1, 16),
            (F32, [4096, 1024], 1, 32),
            (F32, [4096, 1000], 1, 32),
            (BF16, [4096, 8192], 1, 64),
            (F32, [21, 1 << 16], 0, 6),
        ] {
            let report = compile(&softmax(dtype, axis), &dense([&shape]));
            // The code has the loads twice if a line may end early.
            let copies = if report.variant.teams.unwrap().is_exact { 1 } else { 2 };
            let loaded = report.sizes("ld.global").iter().sum::<usize>();
            assert!(loaded <= copies * elements * dtype.size(), "{shape:?}: {loaded}");
            assert_eq!(report.count("fma"), elements * fmas, "{shape:?}");
            assert!(copies == 2 || report.count("bra") <= 12, "{shape:?}: {}", report.count("bra"));
        }
        for (shape, axis) in [([8, 1 << 17], 1), ([2000, 1 << 14], 0)] {
            compile(&softmax(F16, axis), &dense([&shape]));
        }
        let [x, gain, bias] = [0, 1, 2].map(|index| Expr::input(index, F32));
        let centred = &x - x.reduce(Mean);
        let scale = ((&centred * &centred).reduce(Mean) + 1e-5).rsqrt();
        let layer_norm = program(1, [centred * &scale * gain + bias, scale]);
        for width in [768, 4096] {
            compile(&layer_norm, &dense([&[4096, width], &[width], &[width]]));
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn the_most_inputs_fit_the_parameters_and_a_long_chain_fits_the_stack() {
        let inputs = (0..Program::MAX_ARGUMENTS).map(|index| Expr::input(index, F32));
        let sum = inputs.reduce(|a, b| a + b).unwrap();
        let sum = Program::new((0..8000).fold(sum, |sum, _| sum + 1)).unwrap();
        let (_, source) = generate(&sum, &vec![dense([&[1000]])[0]; Program::MAX_ARGUMENTS]);
        Nvrtc::new(ARCHITECTURES[1]).unwrap().compile(&source).unwrap();
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn a_long_compilation_ends_at_the_time_limit() {
        let chain = (0..8000).fold(Expr::input(0, F32), |x, _| x + 1);
        let (_, source) = generate(&Program::new(chain).unwrap(), &dense([&[1000]]));
        let mut nvrtc = Nvrtc::new(ARCHITECTURES[1]).unwrap();
        nvrtc.timeout = std::time::Duration::from_millis(1);
        let error = nvrtc.compile(&source).map(drop).unwrap_err();
        assert!(matches!(error, Error::Native(crate::native::Error::Timeout { .. })), "{error}");
        Nvrtc::new(ARCHITECTURES[1]).unwrap().compile("__global__ void f() {}").unwrap();
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn a_changed_header_changes_the_cubin() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::open(folder.path().join("cache"), CacheOptions::default()).unwrap();
        let (header, nvrtc) = (folder.path().join("n.h"), Nvrtc::new(ARCHITECTURES[0]).unwrap());
        let source = format!("#include {header:?}\n__global__ void f(int *to) {{ *to = N; }}");
        let [first, second, third] = [1, 2, 1].map(|value| {
            std::fs::write(&header, format!("#define N {value}\n")).unwrap();
            nvrtc.cubin(&cache, &nvrtc.key(&source).unwrap(), &source).unwrap()
        });
        assert!(first != second && first == third);
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn cubins_are_cached_by_architecture_and_a_fault_has_the_log() {
        let folder = tempfile::tempdir().unwrap();
        let (mut options, work) = (CacheOptions::default(), folder.path().join("work"));
        (options.work.parent, options.work.keep) = (Some(work.clone()), true);
        let cache = Cache::open(folder.path().join("cache"), options).unwrap();
        let cubin = |architecture, source: &str| {
            let nvrtc = Nvrtc::new(architecture)?;
            nvrtc.cubin(&cache, &nvrtc.key(source)?, source)
        };
        let source = "extern \"C\" __global__ void f(int *to) { *to = 1; }";
        let [a, b, c] = [(8, 0), (9, 0), (8, 0)].map(|it| cubin(it, source).unwrap());
        assert!(a == c && a != b);
        assert_eq!((cache.stats().compilations, cache.stats().hits), (2, 1));
        let kept = std::fs::read_dir(work).unwrap().next().unwrap().unwrap().path();
        assert_eq!(std::fs::read_to_string(kept.join("kernel.cu")).unwrap(), source);

        for (architecture, source, cause) in [
            ((9, 0), "__global__ void f() { g(); }", "\"g\" is undefined"),
            ((99, 9), source, "architecture"),
        ] {
            let error = cubin(architecture, source).unwrap_err();
            assert!(matches!(&error, Error::Nvrtc { log, .. } if log.contains(cause)), "{error}");
        }
    }
}
