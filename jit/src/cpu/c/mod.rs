//! Prints passes as C, one function each.
//!
//! The code uses the vector types of GCC and Clang, so that it is vectorised by construction and
//! not at the optimiser's discretion. Integer arithmetic is unsigned, and lowering has kept
//! divisors, shift counts and conversions in range, so nothing in it is undefined.

mod printer;

use self::printer::Printer;
use crate::lower::{Body, Pass, Primitive};

const PRELUDE: &str = include_str!("prelude.h");

/// They come last, so that they hold whatever `CC` says.
pub(crate) const FLAGS: [&str; 7] = [
    // Where the prelude names every instruction, more optimisation only takes longer.
    if cfg!(target_arch = "x86_64") { "-O1" } else { "-O2" },
    // GCC needs this to clear the upper halves of the vector registers before it returns.
    "-fexpensive-optimizations",
    "-fno-fast-math",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-w",
    // Plain `-lm` needs glibc's development files, which a compiler can be installed without.
    if cfg!(target_env = "gnu") { "-l:libm.so.6" } else { "-lm" },
];

/// The function for the pass at this index, which is an `Entry`.
pub(crate) fn entry_name(pass: usize) -> String {
    format!("rankwise_pass_{pass}")
}

pub(crate) fn source(passes: &[Pass]) -> String {
    let mut text = PRELUDE.to_owned();
    for (index, pass) in passes.iter().enumerate() {
        let is_wide = pass.body.instructions.iter().any(|instruction| instruction.lane.is_wide());
        let name = entry_name(index);
        let slow = pass.body.rare_bodies();
        for (number, body) in slow.iter().enumerate() {
            text += &slow_function(&Printer::new(body, is_wide, &name, &[]), number);
        }
        text += &pass_function(&Printer::new(&pass.body, is_wide, &name, &slow), pass);
    }
    text
}

fn slow_function(printer: &Printer<'_>, number: usize) -> String {
    let instructions = &printer.body.instructions;
    let vector = printer.vector(instructions[instructions.len() - 1].lane);
    let statements =
        (0..instructions.len()).map(|index| format!("  {}\n", printer.statement(index, 0)));
    format!(
        "\nstatic __attribute__((noinline)) {vector} {}_slow_{number}({vector} a, {vector} b) {{\n  \
         {vector} result;\n  \
         char *p0 = (char *)&a, *p1 = (char *)&b, *p2 = (char *)&result;\n{}  return result;\n}}\n",
        printer.name,
        String::from_iter(statements),
    )
}

/// How many vectors are computed side by side. A polynomial is one long chain, which alone
/// leaves most of the processor idle.
fn copies(body: &Body) -> usize {
    let chained = body.instructions.iter().filter(|it| it.primitive == Primitive::Fma).count();
    match body.instructions.len() {
        ..=120 if chained >= 4 => 4,
        ..=400 => 2,
        _ => 1,
    }
}

fn pass_function(printer: &Printer<'_>, pass: &Pass) -> String {
    let (kind, copies) = (printer.kind, copies(printer.body));
    let [mut once, mut each_row, mut each_step, mut advance] = [const { String::new() }; 4];
    for (k, operand) in pass.operands.iter().enumerate() {
        let bits = format!("u{}", 8 * operand.dtype.size());
        once += &format!("  const size step{k} = tiles[{k}].column * {copies} * LANES_{kind};\n");
        each_row += &format!("    char *p{k} = tiles[{k}].first + row * tiles[{k}].row;\n");
        advance += &format!(" p{k} += step{k};");
        if !operand.is_written {
            // An element that repeats is read from a buffer, so one loop serves both cases.
            let targets = String::from_iter((0..copies).map(|copy| format!("same{k}[{copy}] = ")));
            each_row += &format!(
                "    {bits}{kind} same{k}[{copies}];\n    if (!step{k}) {{\n      \
                 {bits} element;\n      __builtin_memcpy(&element, p{k}, sizeof element);\n      \
                 {targets}({bits}{kind}){{0}} + element;\n      p{k} = (char *)same{k};\n    }}\n"
            );
        }
    }
    for index in 0..printer.body.instructions.len() {
        if printer.is_uniform(index) {
            once += &format!("  {}\n", printer.statement(index, 0));
        } else {
            each_step.extend(
                (0..copies).map(|copy| format!("      {}\n", printer.statement(index, copy))),
            );
        }
    }
    format!(
        "\nvoid {}(const tile *tiles, const u64 *scalars, size rows, size columns) {{\n{once}  \
         for (size row = 0; row < rows; row++) {{\n{each_row}    \
         for (size left = columns; left; left -= {copies} * LANES_{kind}) {{\n\
         {each_step}     {advance}\n    }}\n  }}\n}}\n",
        printer.name
    )
}
