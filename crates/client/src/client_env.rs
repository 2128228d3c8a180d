//! Files of `NAME=value` lines: the local server's `client.env`, and the CLI's profiles.

use std::{
    env,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use crate::{
    Error, Result, Settings,
    settings::{API_KEY, CA_FILE, URL},
};

const DATA_DIR: &str = "COPPICE_DATA_DIR";
const DEFAULT_DATA_DIR: &str = "/var/lib/coppice";
const LARGEST_FILE: usize = 64 << 10;

/// A file of settings, such as the `client.env` that `coppiced` writes for clients on its machine.
pub struct ClientEnv {
    path: PathBuf,
    variables: Vec<(String, String)>,
}

impl ClientEnv {
    /// In `COPPICE_DATA_DIR`, or else in `/var/lib/coppice`.
    pub fn path() -> PathBuf {
        let directory = env::var_os(DATA_DIR).filter(|directory| !directory.is_empty());
        Path::new(&directory.unwrap_or(DEFAULT_DATA_DIR.into())).join("client.env")
    }

    pub fn read(path: &Path) -> Result<Self> {
        let text = File::open(path)
            .and_then(|file| io::read_to_string(file.take(LARGEST_FILE as u64 + 1)))
            .map_err(|error| unreadable(path, &error))?;
        Self::parse(path, &text)
    }

    /// In the file's order. Names are valid in a shell.
    pub fn variables(&self) -> &[(String, String)] {
        &self.variables
    }

    pub fn settings(&self) -> Result<Settings> {
        self.settings_with(self.require(API_KEY)?)
    }

    pub(crate) fn settings_with(&self, api_key: String) -> Result<Settings> {
        let ca_file = self.require(CA_FILE).ok().map(|name| self.path.with_file_name(name));
        Ok(Settings { url: self.require(URL)?, api_key, ca_file })
    }

    fn require(&self, name: &str) -> Result<String> {
        match self.variables.iter().rfind(|(other, _)| other == name) {
            Some((_, value)) if !value.is_empty() => Ok(value.clone()),
            _ => Err(Error::Settings(format!("{} does not set {name}", self.path.display()))),
        }
    }

    /// `path` is where `text` came from. A relative `COPPICE_CA_FILE` starts beside it.
    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        let problem = |what: String| Error::Settings(format!("{}: {what}", path.display()));
        if text.len() > LARGEST_FILE {
            return Err(problem(format!("larger than {} KiB", LARGEST_FILE >> 10)));
        }
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let lines = text.split(['\n', '\r']).map(str::trim).zip(1..);
        let variables = lines
            .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
            // The line itself stays out of the message, as it may hold the key.
            .map(|(line, number)| {
                assignment(line).ok_or_else(|| problem(format!("line {number} is not NAME=value")))
            })
            .collect::<Result<_>>()?;
        Ok(Self { path: path.into(), variables })
    }
}

/// Nothing is expanded. A value may be quoted, and ` #` outside quotes begins a comment.
fn assignment(line: &str) -> Option<(String, String)> {
    let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=')?;
    let (name, value) = (name.trim(), value.trim());
    let value = match value.chars().next() {
        Some(quote @ ('"' | '\'')) => {
            let (quoted, rest) = value[1..].split_once(quote)?;
            uncommented(rest).is_empty().then_some(quoted)?
        }
        _ => uncommented(value),
    };
    let valid = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
        && !value.contains(char::is_control);
    valid.then(|| (name.into(), value.into()))
}

fn uncommented(text: &str) -> &str {
    text.split_once(" #").map_or(text, |(before, _)| before).trim_end()
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    let remedy = match error.kind() {
        io::ErrorKind::NotFound => {
            format!("start coppiced, point {DATA_DIR} at its data directory")
        }
        io::ErrorKind::PermissionDenied => "run as the user that runs coppiced".into(),
        io::ErrorKind::InvalidData => "save it as UTF-8".into(),
        _ => "restart coppiced to write it again".into(),
    };
    Error::Settings(format!(
        "cannot read {}: {error}; {remedy}, or set {URL} and {API_KEY}",
        path.display()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(file: &str) -> Result<String> {
        let Settings { url, api_key, .. } =
            ClientEnv::parse("client.env".as_ref(), file)?.settings()?;
        Ok(format!("{url} {api_key}"))
    }

    #[test]
    fn the_file_reads_the_same_however_it_was_saved() {
        for file in [
            "\u{feff}COPPICE_URL=http://local:1\r\n\r\nCOPPICE_API_KEY=secret",
            "# mine\n  COPPICE_URL = \"http://local:1\" \nexport COPPICE_API_KEY='secret'\n\n",
            "COPPICE_URL=http://local:1  # checked\rCOPPICE_API_KEY='secret' # it's new\r",
            "COPPICE_URL=http://old:1\nCOPPICE_API_KEY=secret\nCOPPICE_URL=http://local:1\n",
        ] {
            assert_eq!(read(file).unwrap(), "http://local:1 secret");
        }
    }

    #[test]
    fn a_bad_line_is_named_by_number_and_not_shown() {
        for line in ["secret", "KEY=\"secret", "A;B=secret", "=secret", "A='a'secret"] {
            let error = read(&format!("A=a\nB=b\n{line}")).unwrap_err().to_string();
            assert_eq!(error, "client.env: line 3 is not NAME=value");
        }
    }
}
