//! Statistics, and how figures are written.

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// `values` must not be empty.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// Repeats a measurement of several figures, and returns the median of each.
pub fn medians<Figures: AsRef<[f64]>>(
    rounds: usize,
    measure: impl FnMut() -> anyhow::Result<Figures>,
) -> anyhow::Result<Vec<f64>> {
    let rounds: Vec<_> = std::iter::repeat_with(measure).take(rounds).collect::<Result<_, _>>()?;
    let of_figure = |index| median(rounds.iter().map(|round| round.as_ref()[index]).collect());
    Ok((0..rounds.first().map_or(0, |round| round.as_ref().len())).map(of_figure).collect())
}

pub fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

/// Three significant digits, or all whole ones.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&bound| value.abs() < bound).count();
    let mut text = format!("{value:.decimals$}");
    if value >= 0.0 && decimals == 0 {
        (1..text.len()).rev().skip(2).step_by(3).for_each(|at| text.insert(at, ','));
    }
    text
}

pub fn size(bytes: usize) -> String {
    let units = [(MIB, "MiB"), (KIB, "KiB")];
    let unit = units.into_iter().find(|(unit, _)| bytes > 0 && bytes.is_multiple_of(*unit));
    let (unit, name) = unit.unwrap_or((1, "B"));
    format!("{} {name}", bytes / unit)
}

/// A change in percent, with its sign.
pub fn change(percent: f64) -> String {
    format!("{percent:+.1}%")
}

pub fn rounds(count: usize) -> String {
    if count == 1 { "one round".into() } else { format!("the median of {count} rounds") }
}

/// A Markdown table, whose columns but the first hold figures.
#[derive(Debug)]
pub struct Table(String);

impl Table {
    pub fn new(corner: &str, headings: impl IntoIterator<Item = impl ToString>) -> Self {
        let mut table = Self(String::new());
        table.row(corner, headings);
        table.0 += &format!("|---|{}\n", "---:|".repeat(table.0.matches('|').count() - 2));
        table
    }

    pub fn row(&mut self, label: &str, cells: impl IntoIterator<Item = impl ToString>) {
        self.0 += &row(label, cells);
    }

    /// Adds a row for each label, and shares `figures` among them, row after row.
    pub fn with_rows(mut self, labels: &[&str], figures: &[f64]) -> Self {
        for (label, figures) in labels.iter().zip(figures.chunks(figures.len() / labels.len())) {
            self.row(label, figures.iter().copied().map(figure));
        }
        self
    }
}

/// One line of a table.
pub fn row(label: &str, cells: impl IntoIterator<Item = impl ToString>) -> String {
    let cells = cells.into_iter().map(|cell| format!(" {} |", cell.to_string()));
    format!("| {label} |{}\n", cells.collect::<String>())
}

impl std::fmt::Display for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statistics() {
        assert_eq!(median(vec![9.0, 1.0, 2.0]), 2.0);
        let mut rounds = [[1.0, 40.0], [3.0, 10.0]].into_iter();
        assert_eq!(medians(2, || Ok(rounds.next().unwrap())).unwrap(), [2.0, 25.0]);
        assert!((geometric_mean(&[1.0, 4.0, 16.0]) - 4.0).abs() < 1e-12);
    }

    #[test]
    fn figures_and_sizes() {
        let figures = [0.456, 12.34, 123.4, 1234.0, 123_456.0, 1_234_567.0, -0.5].map(figure);
        assert_eq!(figures, ["0.46", "12.3", "123", "1,234", "123,456", "1,234,567", "-0.50"]);
        assert_eq!([0, 8, 64 * KIB, 25 * MIB].map(size), ["0 B", "8 B", "64 KiB", "25 MiB"]);
    }
}
