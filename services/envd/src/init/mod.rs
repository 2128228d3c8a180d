//! From the kernel's hand-over to a machine with a root disk and a network.

pub mod etc;
mod mounts;
mod network;

use std::{fs, fs::File, io, path::PathBuf};

use coppice_proto::guest::BUILDER_ARGUMENT;
use nix::{
    errno::Errno,
    sys::resource::{Resource, setrlimit},
};

use crate::errors::Explain;

pub use mounts::CGROUP_ROOT;

/// Commands inherit these.
const OPEN_FILES: (u64, u64) = (1 << 16, 1 << 20);

/// What the services need of the boot.
pub struct Machine {
    /// The disk is this process's root with nothing mounted on it, so every path stays on it.
    pub builder: bool,
    pub root: File,
    pub random: File,
}

pub fn boot() -> io::Result<Machine> {
    mounts::kernel_filesystems()?;
    let arguments = fs::read_to_string("/proc/cmdline").doing("reading the kernel's arguments")?;
    let builder = arguments.split_whitespace().any(|argument| argument == BUILDER_ARGUMENT);
    load_modules()?;
    network::configure()?;
    setrlimit(Resource::RLIMIT_NOFILE, OPEN_FILES.0, OPEN_FILES.1)
        .doing("raising the file limit")?;
    let random = File::open("/dev/urandom").doing("opening /dev/urandom")?;
    mounts::switch_to_disk(builder)?;
    if !builder {
        mounts::sandbox_filesystems()?;
        // A guest whose disk is full must still boot, so that someone can make room.
        if let Err(error) = etc::prepare() {
            eprintln!("envd: {error}");
        }
    }
    Ok(Machine { builder, root: File::open("/").doing("opening the root")?, random })
}

fn load_modules() -> io::Result<()> {
    let mut modules = match fs::read_dir("/modules") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<PathBuf>>>()?,
    };
    modules.sort();
    for path in modules {
        let file = File::open(&path)?;
        let descriptor = std::os::fd::AsRawFd::as_raw_fd(&file);
        // SAFETY: the descriptor is open and the parameters are a C string.
        let loaded = unsafe { libc::syscall(libc::SYS_finit_module, descriptor, c"".as_ptr(), 0) };
        match Errno::result(loaded) {
            // Built in already, or made for hardware that this machine lacks.
            Ok(_) | Err(Errno::EEXIST | Errno::ENODEV) => {}
            Err(error) => return Err(error).doing(format_args!("loading {}", path.display())),
        }
        // The initramfs is guest memory.
        fs::remove_file(path)?;
    }
    Ok(())
}
