//! `profile`: each is a file like `client.env`, and a link names the one in use.

use std::{
    env,
    fs::{self, DirBuilder},
    io::{self, BufRead, Read, Write},
    os::unix::fs::{DirBuilderExt, symlink},
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use coppice_client::{Client, ClientEnv, Settings};
use serde_json::{Value, json};

use crate::{output::Format, terminal, text};

const IN_USE: &str = "in-use";
const LONGEST_KEY: u64 = 4096;

#[derive(Args)]
pub struct Choice {
    /// The server to use, from `coppice profile ls`
    #[arg(
        long,
        global = true,
        env = "COPPICE_PROFILE",
        value_name = "NAME",
        help_heading = "Global options"
    )]
    profile: Option<String>,
}

impl Choice {
    pub async fn connect(&self) -> Result<Client> {
        Ok(Client::connect_with(&self.settings()?).await?)
    }

    /// A profile is taken whole, so its key goes only to its own URL.
    pub fn settings(&self) -> Result<Settings> {
        let is_set = |name| env::var(name).is_ok_and(|value| !value.trim().is_empty());
        let by_variables =
            self.named().is_none() && (is_set("COPPICE_URL") || is_set("COPPICE_API_KEY"));
        let profile = if by_variables { None } else { self.profile()? };
        Ok(profile.map_or_else(Settings::from_env, |profile| profile.settings())?)
    }

    /// The one that was named, or else the one in use.
    pub fn profile(&self) -> Result<Option<ClientEnv>> {
        let name = self.named().map(String::from).or_else(in_use);
        name.map(|name| Ok(ClientEnv::read(&existing(&name)?)?)).transpose()
    }

    fn named(&self) -> Option<&str> {
        self.profile.as_deref().filter(|name| !name.is_empty())
    }
}

#[derive(Subcommand)]
pub enum Profile {
    /// Add or replace a profile. Its API key is read from standard input
    Add {
        name: String,
        /// Such as https://gateway:7700, or several with commas between
        url: String,
        /// The CA of the server's certificate, if the system does not trust it
        #[arg(long, value_name = "FILE")]
        ca_file: Option<PathBuf>,
    },
    /// List profiles
    Ls,
    /// Use a profile whenever neither --profile nor COPPICE_URL says otherwise
    Use {
        #[arg(required_unless_present = "none")]
        name: Option<String>,
        /// Go back to the local server
        #[arg(long, conflicts_with = "name")]
        none: bool,
    },
    /// Delete a profile
    Rm { name: String },
}

impl Profile {
    pub fn run(self, format: Format) -> Result<()> {
        match self {
            Self::Add { name, url, ca_file } => {
                add(&name, &url, ca_file.as_deref())?;
                format.remark(format_args!(
                    "saved; `coppice profile use {name}` makes it the default"
                ));
                format.value(describe(&name))
            }
            Self::Ls => list(format),
            Self::Use { name, .. } => {
                set_in_use(name.as_deref())?;
                format.value(name.as_deref().map(describe).into())
            }
            Self::Rm { name } => {
                fs::remove_file(existing(&name)?)?;
                if in_use().as_ref() == Some(&name) {
                    set_in_use(None)?;
                }
                format.value(json!({ "name": name }))
            }
        }
    }
}

fn add(name: &str, url: &str, ca_file: Option<&Path>) -> Result<()> {
    let path = path_of(name)?;
    let has_scheme = |url: &str| url.starts_with("http://") || url.starts_with("https://");
    let all_have_one = Settings::new(url, "").urls()?.into_iter().all(has_scheme);
    ensure!(all_have_one, "each URL must begin with http:// or https://");
    let mut text = format!("COPPICE_URL={url}\n");
    if let Some(file) = ca_file {
        ensure!(file.is_file(), "{} is not a file", file.display());
        text += &format!("COPPICE_CA_FILE=\"{}\"\n", path::absolute(file)?.display());
    }
    text += &format!("COPPICE_API_KEY={}\n", read_key()?);
    ClientEnv::parse(&path, &text)?.settings()?;

    let directory = directory()?;
    DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
    // Only its owner can read a temporary file, from the start.
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(text.as_bytes())?;
    file.persist(path)?;
    Ok(())
}

/// Not an argument, which other users and the shell's history would see.
fn read_key() -> Result<String> {
    let (hidden, mut line) = (terminal::Mode::without_echo(), String::new());
    hidden.iter().for_each(|_| eprint!("API key: "));
    io::stdin().lock().take(LONGEST_KEY).read_line(&mut line)?;
    hidden.iter().for_each(|_| eprintln!());
    let key = line.trim_start_matches('\u{feff}').trim();
    ensure!(!key.is_empty(), "standard input holds no API key");
    Ok(key.into())
}

fn list(format: Format) -> Result<()> {
    let files = fs::read_dir(directory()?).into_iter().flatten().flatten();
    let name =
        |file: fs::DirEntry| Some(file.file_name().to_str()?.strip_suffix(".env")?.to_owned());
    let mut names: Vec<_> = files.filter_map(name).collect();
    names.sort();
    let profiles = names.iter().map(|name| describe(name));
    if format.json {
        return format.value(profiles.collect());
    }
    let rows = profiles.map(|it| {
        let cell = |name| text::or_dash(it[name].as_str().unwrap_or_default());
        let in_use = if it["in_use"] == true { "yes" } else { "no" };
        [cell("name"), in_use.into(), cell("url"), cell("ca_file")]
    });
    format.rows(false, ["NAME", "IN USE", "URL", "CA FILE"], rows)
}

/// All but the key. A profile that cannot be read has no URL.
fn describe(name: &str) -> Value {
    let settings = path_of(name).ok().and_then(|path| ClientEnv::read(&path).ok()?.settings().ok());
    let (url, ca_file) = settings.map(|settings| (settings.url, settings.ca_file)).unzip();
    let ca_file = ca_file.flatten().map(|path| path.display().to_string());
    json!({ "name": name, "in_use": in_use().as_deref() == Some(name), "url": url, "ca_file": ca_file })
}

fn in_use() -> Option<String> {
    let target = fs::read_link(directory().ok()?.join(IN_USE)).ok()?;
    Some(target.to_str()?.strip_suffix(".env")?.into())
}

fn set_in_use(name: Option<&str>) -> Result<()> {
    let link = directory()?.join(IN_USE);
    name.map(existing).transpose()?;
    if link.is_symlink() {
        fs::remove_file(&link)?;
    }
    Ok(name.map_or(Ok(()), |name| symlink(format!("{name}.env"), link))?)
}

fn existing(name: &str) -> Result<PathBuf> {
    let path = path_of(name)?;
    ensure!(path.exists(), "there is no profile {name}; see `coppice profile ls`");
    Ok(path)
}

fn path_of(name: &str) -> Result<PathBuf> {
    let valid = name.starts_with(|first: char| first.is_alphanumeric())
        && name.chars().all(|letter| letter.is_alphanumeric() || "._-".contains(letter));
    ensure!(valid, "a profile's name has letters, digits, `.`, `_` and `-`, unlike {name:?}");
    Ok(directory()?.join(format!("{name}.env")))
}

fn directory() -> Result<PathBuf> {
    let chosen = env::var_os("XDG_CONFIG_HOME").filter(|set| !set.is_empty()).map(PathBuf::from);
    let config = chosen.or_else(|| Some(env::home_dir()?.join(".config")));
    Ok(config.context("neither XDG_CONFIG_HOME nor HOME is set")?.join("coppice/profiles"))
}
