//! Holds docs/configuration.md to the table of variables, whose crate is packed without the docs.

use std::collections::BTreeSet;

use crate::shell::root;

#[test]
fn the_page_has_a_row_for_each_variable_and_no_other() {
    let page = std::fs::read_to_string(root().join("docs/configuration.md")).unwrap();
    let first_cells = page.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    let rows = BTreeSet::from_iter(first_cells.filter(|name| rankwise_settings::is_ours(name)));
    assert_eq!(rows, BTreeSet::from_iter(rankwise_settings::names()));
}
