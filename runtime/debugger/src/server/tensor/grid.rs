//! A slice of a tensor laid out in rows and columns, for the table and the heat map.
//!
//! The last free axis runs along the columns, and all the others down the rows. A vector is wrapped.

use serde::Serialize;

use super::array::Values;
use super::number::Number;
use super::slice::{self, Axis};
use super::summary::unravel;

const TABLE_ROWS: usize = 64;
const TABLE_COLUMNS: usize = 32;
const HEAT_MAP_SIDE: usize = 192;

pub struct Grid<'a> {
    values: Values<'a>,
    axes: Vec<Axis>,
    /// Which axis runs along the columns.
    across: Option<usize>,
    is_wrapped: bool,
    len: usize,
    rows: usize,
    columns: usize,
}

/// A window on a grid.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Table {
    rows: usize,
    columns: usize,
    row: usize,
    column: usize,
    row_labels: Vec<String>,
    column_labels: Vec<String>,
    cells: Vec<Vec<String>>,
}

/// A whole grid, with blocks of elements as one cell if it is large.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HeatMap {
    rows: usize,
    columns: usize,
    block_rows: usize,
    block_columns: usize,
    /// A NaN if the block has one, and otherwise its value of the largest magnitude.
    cells: Vec<Vec<Number>>,
}

impl<'a> Grid<'a> {
    pub fn new(values: Values<'a>, slice: &str) -> Result<Self, String> {
        let axes = slice::parse(slice, &values.array.shape)?;
        let len: usize = axes.iter().map(|axis| axis.len).product();
        let across = axes.iter().rposition(|axis| !axis.is_fixed && axis.len > 1);
        let width = across.map_or(1, |axis| axes[axis].len);
        let is_wrapped = width == len && len > TABLE_COLUMNS;
        let columns = if is_wrapped { len.isqrt().next_power_of_two().max(8) } else { width };
        Ok(Self { values, axes, across, is_wrapped, len, rows: len.div_ceil(columns), columns })
    }

    /// The index in the tensor of a row's first element.
    fn start_of(&self, row: usize) -> Vec<usize> {
        let lens = Vec::from_iter(self.axes.iter().map(|axis| axis.len));
        let places = unravel(row * self.columns, &lens);
        self.axes.iter().zip(places).map(|(axis, place)| axis.at(place)).collect()
    }

    /// Where a row's elements lie in the array.
    fn row(&self, row: usize) -> impl Iterator<Item = usize> + use<> {
        let shape = &self.values.array.shape;
        let start =
            self.start_of(row).iter().zip(shape).fold(0, |flat, (at, size)| flat * size + at);
        let stride =
            |axis: usize| self.axes[axis].step * shape[axis + 1..].iter().product::<usize>();
        let stride = self.across.map_or(0, stride);
        (0..self.columns.min(self.len - row * self.columns)).map(move |at| start + at * stride)
    }

    /// The window that starts at this row and column, or the nearest there is.
    pub fn table(&self, row: usize, column: usize) -> Table {
        let row = row.min(self.rows.saturating_sub(1));
        let column = column.min(self.columns - 1);
        let rows = row..self.rows.min(row + TABLE_ROWS);
        let row_label = |row| {
            let index = self.start_of(row).into_iter().enumerate().map(|(axis, at)| {
                if Some(axis) == self.across && !self.is_wrapped {
                    ":".into()
                } else {
                    at.to_string()
                }
            });
            Vec::from_iter(index).join(", ")
        };
        let column_label = |column| match self.across.map(|axis| self.axes[axis]) {
            Some(axis) if self.is_wrapped => format!("+{}", column * axis.step),
            Some(axis) => axis.at(column).to_string(),
            None => String::new(),
        };
        let cells = |row| {
            let shown = self.row(row).skip(column).take(TABLE_COLUMNS);
            shown.map(|index| self.values.text(index)).collect()
        };
        Table {
            rows: self.rows,
            columns: self.columns,
            row,
            column,
            row_labels: rows.clone().map(row_label).collect(),
            column_labels: (column..self.columns).take(TABLE_COLUMNS).map(column_label).collect(),
            cells: rows.map(cells).collect(),
        }
    }

    pub fn heat_map(&self) -> HeatMap {
        let block_rows = self.rows.div_ceil(HEAT_MAP_SIDE).max(1);
        let block_columns = self.columns.div_ceil(HEAT_MAP_SIDE);
        let mut cells = vec![Vec::<Number>::new(); self.rows.div_ceil(block_rows)];
        for row in 0..self.rows {
            let blocks = &mut cells[row / block_rows];
            for (column, index) in self.row(row).enumerate() {
                let value = self.values.get(index);
                match blocks.get_mut(column / block_columns) {
                    Some(block) if value.is_nan() || value.abs() > block.0.abs() => block.0 = value,
                    Some(_) => {}
                    None => blocks.push(Number(value)),
                }
            }
        }
        HeatMap { rows: self.rows, columns: self.columns, block_rows, block_columns, cells }
    }
}

#[cfg(test)]
mod tests {
    use rankwise_devices::DType;

    use super::super::Array;
    use super::*;

    fn counting(shape: &[usize]) -> Array {
        let bytes = (0..shape.iter().product()).flat_map(|at: usize| (at as f32).to_le_bytes());
        Array { dtype: DType::F32, shape: shape.into(), bytes: bytes.collect() }
    }

    fn table(shape: &[usize], slice: &str) -> Table {
        Grid::new(Values::of(&counting(shape)), slice).unwrap().table(0, 0)
    }

    #[test]
    fn a_table_is_labelled_with_the_tensors_own_indices() {
        let table = table(&[2, 3, 4], ":, 1:, 2");
        assert_eq!(table.cells, [["6.0", "10.0"], ["18.0", "22.0"]]);
        assert_eq!(table.row_labels, ["0, :, 2", "1, :, 2"]);
        assert_eq!(table.column_labels, ["1", "2"]);
    }

    #[test]
    fn vectors_wrap_and_scalars_and_empty_tensors_show() {
        let vector = table(&[70], "::2");
        assert_eq!((vector.rows, vector.columns), (5, 8));
        assert_eq!((&*vector.row_labels[4], &*vector.column_labels[1]), ("64", "+2"));
        assert_eq!(vector.cells[4], ["64.0", "66.0", "68.0"]);
        assert_eq!(table(&[], "").cells, [["0.0"]]);
        assert!(table(&[0, 3], "").cells.is_empty());
    }

    #[test]
    fn one_nan_shows_in_the_heat_map_of_a_large_tensor() {
        let mut array = counting(&[400, 200]);
        array.bytes[4 * (300 * 200 + 10)..][..4].copy_from_slice(&f32::NAN.to_le_bytes());
        let map = Grid::new(Values::of(&array), "").unwrap().heat_map();
        assert_eq!((map.block_rows, map.block_columns, map.cells[0][0].0), (3, 2, 401.0));
        assert!(map.cells[100][5].0.is_nan());
        assert_eq!(map.cells.iter().flatten().filter(|cell| cell.0.is_nan()).count(), 1);
    }
}
