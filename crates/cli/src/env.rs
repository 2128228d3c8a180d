use std::io::{self, Write};

use anyhow::Result;
use coppice_client::ClientEnv;

pub fn run() -> Result<()> {
    let local = ClientEnv::read(&ClientEnv::path())?;
    // A file without them would leave clients pointing wherever they did before.
    local.settings()?;
    for (name, value) in local.variables() {
        writeln!(io::stdout(), "export {name}='{}'", value.replace('\'', r"'\''"))?;
    }
    Ok(())
}
