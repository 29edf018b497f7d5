//! The kernels of a program with reductions. Their items are lines, or blocks of lines.

use std::collections::BTreeMap;

use super::{WHOLE, Writer, bits, split_names};
use crate::Reduction;
use crate::cuda::variant::{Span, Teams};
use crate::lower::{Fold, Place, Stage};

impl Writer<'_> {
    pub(super) fn reducing(&mut self, teams: Teams) {
        let schedule = &self.outline.schedule;
        self.line(format!(
            "\nenum {{ TEAM = {}, TEAMS = {}, SLOTS = {}, ACROSS = {}, EXACT = {}, SPLIT = {}, \
             LINE_VALUES = {} }};",
            teams.size,
            teams.blocks(),
            teams.slots(self.variant.width),
            teams.is_across,
            teams.is_exact,
            teams.span == Span::Split,
            schedule.lines
        ));
        self.text += include_str!("folds.h");
        match teams.span {
            Span::Held { rounds, .. } => self.whole(Some(rounds)),
            Span::Streamed => self.whole(None),
            Span::Split => {
                for (index, stage) in schedule.stages.iter().enumerate() {
                    let [sweep, join] = split_names(index);
                    if stage.sweeps() {
                        self.team_kernel(&sweep, |this| this.sweep_blocks(stage));
                    }
                    if let Some(next) = schedule.stages.get(index + 1) {
                        // The 1 tells the assembler not to save registers by waiting for loads.
                        self.kernel(&join, "THREADS, 1", |this| this.join(stage, next));
                    }
                }
            }
        }
    }

    fn team_kernel(&mut self, name: &str, body: impl FnOnce(&mut Self)) {
        self.kernel(name, "THREADS", |this| {
            this.line("[[maybe_unused]] __shared__ u64 exchange[THREADS];");
            this.grid_loop("ITEMS", "a.items", |this| {
                this.line("Member me;");
                this.line("me.find(a, first);");
                this.point("me.line", "me.start", 0..this.outline.slots.len());
                body(this);
            });
        });
    }

    /// All stages in one kernel.
    fn whole(&mut self, rounds: Option<usize>) {
        let outline = self.outline;
        self.team_kernel(WHOLE, |this| {
            if let Some(rounds) = rounds {
                let held = (0..outline.slots.len()).filter(|&slot| outline.slots[slot].readers > 1);
                this.load(&Vec::from_iter(held), rounds, "0");
            }
            for stage in &outline.schedule.stages {
                this.compute_lines(stage, "me.leads()");
                this.sweep(stage, rounds, |fold, _, result| {
                    format!("const {} l{} = {result};", word(fold), fold.line)
                });
            }
        });
    }

    fn sweep_blocks(&mut self, stage: &Stage) {
        for (line, word) in self.line_values(stage.for_elements, false) {
            self.line(format!("const {word} l{line} = line_value<{word}>(a, {line}, me.index);"));
        }
        self.sweep(stage, None, |fold, index, result| {
            format!(
                "const {0} r{index} = {result}; \
                 if (me.leads()) block_results<{0}>(a, {index}, me.index)[me.block] = r{index};",
                word(fold)
            )
        });
    }

    /// Joins the results of a line's blocks, and computes the line's values for the next stage.
    fn join(&mut self, stage: &Stage, next: &Stage) {
        let results = |fold, index| format!("block_results<{}>(a, {index}, index)", word(fold));
        self.line("const u32 joiners = a.joiners, rank = threadIdx.x % joiners;");
        self.grid_loop("(THREADS / joiners)", "a.lines", |this| {
            this.line("const Index index = first + threadIdx.x / joiners;");
            this.block("for (u64 gap = 1; gap < a.blocks; gap *= RADIX)", |this| {
                let head = "for (u64 at = rank * gap * RADIX; index < a.lines && at < a.blocks; \
                            at += joiners * gap * RADIX)";
                this.block(head, |this| {
                    for (index, fold) in stage.folds.iter().enumerate() {
                        let (name, results) = (name(fold), results(fold, index));
                        this.line(format!("join<{name}>({results}, at, gap, a.blocks);"));
                    }
                });
                this.line("__syncthreads();");
            });
            this.block("if (index < a.lines && rank == 0)", |this| {
                let mut earlier = this.line_values(next.for_lines, false);
                let mut new = this.line_values(next.for_lines, true);
                for (index, fold) in stage.folds.iter().enumerate() {
                    let (word, line) = (word(fold), fold.line);
                    this.line(format!("const {word} l{line} = *{};", results(fold, index)));
                    earlier.remove(&line);
                    new.insert(line, word);
                }
                for (line, word) in earlier {
                    this.line(format!(
                        "const {word} l{line} = line_value<{word}>(a, {line}, index);"
                    ));
                }
                this.line("Line line;");
                this.line("line.find(a, index);");
                this.point("line", "0", this.writes(next.for_lines));
                this.compute_lines(next, "true");
                for (line, word) in new {
                    this.line(format!("line_value<{word}>(a, {line}, index) = l{line};"));
                }
            });
        });
    }

    /// The line values that a pass reads, or those that it writes, with their types.
    fn line_values(&self, pass: Option<usize>, are_written: bool) -> BTreeMap<usize, &'static str> {
        let operands = pass.iter().flat_map(|&pass| &self.outline.schedule.passes[pass].operands);
        let values = operands.filter_map(|it| match it.place {
            Place::Line(line) if it.is_written == are_written => Some((line, bits(it.dtype))),
            _ => None,
        });
        values.collect()
    }

    /// Every thread computes its line's values, and one of them stores those that are outputs.
    fn compute_lines(&mut self, stage: &Stage, stores: &str) {
        let Some(pass) = stage.for_lines else { return };
        for (line, word) in self.line_values(Some(pass), true) {
            self.line(format!("{word} l{line};"));
        }
        self.block("EACH(j, 1)", |this| {
            let writes = this.writes(Some(pass));
            for &slot in &writes {
                this.line(format!("{} y{slot};", this.pack_type(slot, "1")));
            }
            this.call(pass, &|_| unreachable!("only sweeps see elements"));
            for slot in writes {
                this.line(format!("if ({stores}) t{slot}.store(y{slot}, 0);"));
            }
        });
    }

    /// Loads `count` packs of each slot, from round `first` on.
    ///
    /// The branch keeps them all in flight together. Given one run of conditional loads and their
    /// uses, the assembler runs out of predicates, and waits for each load in turn.
    fn load(&mut self, slots: &[usize], count: usize, first: &str) {
        for &slot in slots {
            self.line(format!("{} x{slot}[{count}] = {{}};", self.pack_type(slot, "WIDTH")));
        }
        let has_all = format!("if (({first} + {}) * ROUND < me.left)", count - 1);
        let each = format!("if (!EXACT && me.has({first} + k)) ");
        for (head, condition) in [(&*has_all, ""), ("else", &*each)] {
            self.block(head, |this| {
                for slot in slots {
                    let load = format!("t{slot}.load(x{slot}[k], ({first} + k) * ROUND);");
                    this.line(format!("EACH(k, {count}) {condition}{load}"));
                }
            });
        }
    }

    /// Past the block's end it computes on zeros, so that no branch hides from the compiler what
    /// an earlier sweep has computed. `finish` gives the statement that takes a fold's result.
    fn sweep(
        &mut self,
        stage: &Stage,
        rounds: Option<usize>,
        finish: impl Fn(&Fold, usize, &str) -> String,
    ) {
        if !stage.sweeps() {
            return;
        }
        for fold in &stage.folds {
            self.line(format!("Partials<{}> f{};", name(fold), fold.line));
        }
        let outline = self.outline;
        let is_held = |slot: usize| rounds.is_some() && outline.slots[slot].readers > 1;
        let pack = |slot| format!("x{slot}[{}]", if is_held(slot) { "base + k" } else { "k" });
        // Either way a thread knows at compile time which partial results a round feeds.
        let (head, round) = match rounds {
            Some(rounds) => (format!("UNROLL for (int base = 0; base < {rounds}"), "base + k"),
            None => ("_Pragma(\"unroll 1\") for (int base = 0; base * ROUND < me.left".into(), "k"),
        };
        // With a condition on each store, the assembler gives each division a branch of its own.
        let guard = if stage.folds.is_empty() { "if (!EXACT || me.is_active) " } else { "" };
        self.block(format!("{guard}{head}; base += DEPTH)"), |this| {
            let reads = Vec::from_iter(outline.reads(stage).into_iter().filter(|&it| !is_held(it)));
            if !reads.is_empty() {
                this.load(&reads, this.variant.depth, "base");
            }
            this.block("EACH(k, DEPTH)", |this| {
                let writes = this.writes(stage.for_elements);
                for &slot in &writes {
                    this.line(format!("{} y{slot};", this.pack_type(slot, "WIDTH")));
                }
                this.block("EACH(j, WIDTH)", |this| {
                    stage.for_elements.inspect(|&pass| this.call(pass, &pack));
                    for Fold { source, line, .. } in &stage.folds {
                        let value = this.element(*source, false, &pack);
                        this.line(format!(
                            "if (me.has(base + k)) f{line}.add({round}, j, {value});"
                        ));
                    }
                });
                for slot in writes {
                    let store = format!("t{slot}.store(y{slot}, (base + k) * ROUND);");
                    this.line(format!("if (EXACT ? me.is_active : me.has(base + k)) {store}"));
                }
            });
        });
        for (index, fold) in stage.folds.iter().enumerate() {
            self.line(finish(fold, index, &format!("f{}.finish(me, exchange)", fold.line)));
        }
    }
}

fn word(fold: &Fold) -> &'static str {
    bits(fold.lane.dtype())
}

/// One of the folds that `folds.h` defines.
fn name(&Fold { reduction, lane, .. }: &Fold) -> String {
    match reduction {
        Reduction::Max | Reduction::Min => format!("{reduction}_{}", lane.dtype()),
        _ if lane.is_float() => format!("sum_{}", lane.dtype()),
        _ => format!("sum_{}", lane.unsigned().dtype()),
    }
}
