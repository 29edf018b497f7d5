//! The debugger's server and its jobs, as different users of one host.

use anyhow::{Result, ensure};

use crate::lab::{Lab, Need, test_command};
use crate::shell::output;

const TARGETS: &[&str] = &["--lib"];
const TESTS: &str = "server::tests::access::users::";
pub const NEEDS: &[Need] = &[Need::Root, Need::Tests(TARGETS)];

pub fn users(_: &Lab) -> Result<()> {
    let report = output(test_command(TARGETS).args(["--", "--ignored", TESTS]))?;
    ensure!(report.contains(TESTS), "no test was run:\n{report}");
    Ok(())
}
