//! `cargo install` keeps only programs, so this one carries the scripts that `make assets` runs.

use std::{
    env,
    fs::{self, Permissions},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{self, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use clap::Parser;

macro_rules! scripts {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../../", $name)))),*] };
}

const MAIN: &str = "deploy/install/assets/make";
const SCRIPTS: [(&str, &str); 8] = scripts![
    "deploy/install/assets/make",
    "scripts/lib.sh",
    "scripts/packages",
    "scripts/assets/base",
    "scripts/assets/firecracker",
    "scripts/assets/initramfs",
    "scripts/assets/kernel",
    "scripts/assets/vmlinux"
];

/// Make the guest kernel, initramfs and base image, and fetch Firecracker.
///
/// Run it as root on Debian 12 or Ubuntu 24.04, and again after each upgrade. It installs the apt
/// packages that it and coppiced need, and keeps what is already there.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// Where they go [default: ../assets from this program, where coppiced looks]
    #[arg(long, env = "COPPICE_ASSETS")]
    assets: Option<PathBuf>,
    /// The guest's agent, linked statically [default: beside this program]
    #[arg(long)]
    envd: Option<PathBuf>,
}

fn main() -> Result<()> {
    let (options, this) = (Options::parse(), env::current_exe()?);
    let assets =
        path::absolute(options.assets.unwrap_or_else(|| this.with_file_name("../assets")))?;
    let envd = path::absolute(options.envd.unwrap_or_else(|| this.with_file_name("envd")))?;
    ensure!(envd.is_file(), "{} is missing; `cargo install` coppice-envd too", envd.display());

    let checkout = assets.join("build");
    for (name, text) in SCRIPTS {
        let path = checkout.join(name);
        let written = fs::create_dir_all(path.parent().unwrap_or(&checkout))
            .and_then(|()| fs::write(&path, text))
            .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o755)));
        written.with_context(|| format!("cannot write {}; run this as root", path.display()))?;
    }
    Err(Command::new(checkout.join(MAIN)).arg(envd).exec()).context("cannot run bash")
}
