//! `env`.

use std::io::{self, Write};

use anyhow::Result;
use coppice_client::ClientEnv;

use crate::{output::Format, profiles::Choice, text};

pub fn run(server: &Choice, format: Format) -> Result<()> {
    let file = server.profile()?.map_or_else(|| ClientEnv::read(&ClientEnv::path()), Ok)?;
    // A file without a URL and key would leave clients pointing wherever they did before.
    let ca_file = file.settings()?.ca_file.map(|path| path.display().to_string());
    let mut variables = file.variables().to_vec();
    variables.retain(|(name, _)| name != "COPPICE_CA_FILE");
    variables.push(("COPPICE_CA_FILE".into(), ca_file.unwrap_or_default()));
    if format.json {
        return format.value(variables.into_iter().collect());
    }
    for (name, value) in variables {
        writeln!(io::stdout(), "export {name}={}", text::quoted(&value))?;
    }
    Ok(())
}
