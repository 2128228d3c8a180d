//! Where the server is, and the key to show it.

use std::{env, path::PathBuf};

use crate::{ClientEnv, Error, Result};

pub(crate) const URL: &str = "COPPICE_URL";
pub(crate) const API_KEY: &str = "COPPICE_API_KEY";
pub(crate) const CA_FILE: &str = "COPPICE_CA_FILE";

/// Not `Debug`, because it holds a secret.
#[derive(Clone)]
pub struct Settings {
    /// `http://HOST:PORT` or `https://HOST:PORT`, or several with commas between.
    pub url: String,
    pub api_key: String,
    /// The only certificates to trust, as PEM. `None`: the system's.
    pub ca_file: Option<PathBuf>,
}

impl Settings {
    pub fn new(url: impl Into<String>, api_key: impl Into<String>) -> Self {
        Self { url: url.into(), api_key: api_key.into(), ca_file: None }
    }

    /// Takes `COPPICE_URL` and `COPPICE_API_KEY` from the environment, and what is missing there
    /// from the local server's [`ClientEnv`]. That file's key goes only to that file's URL.
    /// `COPPICE_CA_FILE` names a private CA.
    pub fn from_env() -> Result<Self> {
        let variable = |name| {
            env::var(name).ok().map(|value| value.trim().to_owned()).filter(|set| !set.is_empty())
        };
        let local = || ClientEnv::read(&ClientEnv::path());
        let found = Self::resolve(variable(URL), variable(API_KEY), local)?;
        Ok(Self { ca_file: variable(CA_FILE).map(PathBuf::from).or(found.ca_file), ..found })
    }

    /// Each gateway's URL, of which there is at least one. They are safe to show in errors.
    pub fn urls(&self) -> Result<Vec<&str>> {
        // Checked before the split, since a password can hold a comma.
        if self.url.contains('@') {
            let refusal = "the server's URL must hold no user name or password; an API key logs in";
            return Err(Error::Settings(refusal.into()));
        }
        Ok(self.url.trim().trim_end_matches(',').split(',').map(str::trim).collect())
    }

    fn resolve(
        url: Option<String>,
        api_key: Option<String>,
        local: impl FnOnce() -> Result<ClientEnv>,
    ) -> Result<Self> {
        let same = |a: &str, b: &str| a.trim_end_matches('/') == b.trim_end_matches('/');
        match (url, api_key) {
            (Some(url), Some(api_key)) => Ok(Self::new(url, api_key)),
            (None, Some(api_key)) => local()?.settings_with(api_key),
            (None, None) => local()?.settings(),
            (Some(url), None) => match local().and_then(|local| local.settings()) {
                Ok(local) if same(&local.url, &url) => Ok(local),
                _ => Err(Error::Settings(format!(
                    "{API_KEY} is not set; set it to a key of the server that {URL} names"
                ))),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOCAL: &str = "COPPICE_URL=http://local:1\nCOPPICE_API_KEY=secret\n";

    fn resolve(url: Option<&str>, key: Option<&str>, file: &str) -> Result<String, String> {
        let local = || ClientEnv::parse("client.env".as_ref(), file);
        Settings::resolve(url.map(Into::into), key.map(Into::into), local)
            .map(|settings| format!("{} {}", settings.url, settings.api_key))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn the_environment_wins_and_the_file_fills_the_gaps() {
        assert_eq!(resolve(Some("http://far:2"), Some("k"), "broken").unwrap(), "http://far:2 k");
        assert_eq!(resolve(None, Some("k"), LOCAL).unwrap(), "http://local:1 k");
        assert_eq!(resolve(Some("http://local:1/"), None, LOCAL).unwrap(), "http://local:1 secret");
    }

    #[test]
    fn the_local_key_never_goes_to_another_url() {
        for other in ["http://far:1", "http://local:12", "http://local:1@far"] {
            let error = resolve(Some(other), None, LOCAL).unwrap_err();
            assert!(error.contains(API_KEY) && !error.contains(other), "{error}");
        }
    }
}
