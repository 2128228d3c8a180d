//! The pipes or terminal between envd and a command.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::fs::{OpenOptionsExt, fchown},
    },
    sync::Arc,
};

use coppice_proto::v1::{ExecRequest, TerminalSize};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::termios::{InputFlags, SetArg, tcgetattr, tcsetattr},
};
use tokio::io::{Interest, unix::AsyncFd};

use crate::{accounts::User, descriptor, errors::invalid};

/// More than a terminal's buffers hold.
const TERMINAL_BYTES: usize = 128 << 10;

/// envd's end of a pipe or terminal.
pub type Pipe = AsyncFd<OwnedFd>;

pub struct Stdio {
    pub input: Option<Arc<Pipe>>,
    /// Stdout, and stderr unless on a terminal.
    pub outputs: Vec<Arc<Pipe>>,
    /// Keeps a terminal from ending while its command has it closed, only to open `/dev/tty`.
    pub peer: Option<OwnedFd>,
}

nix::ioctl_write_ptr_bad!(set_window, libc::TIOCSWINSZ, libc::winsize);
nix::ioctl_write_ptr_bad!(set_terminal_lock, libc::TIOCSPTLCK, libc::c_int);
nix::ioctl_write_int_bad!(open_peer, libc::TIOCGPTPEER);

/// Returns envd's ends and the command's. Those belong to its user, who could not otherwise open
/// `/dev/stdout`.
pub fn open(request: &ExecRequest, user: &User) -> io::Result<(Stdio, [OwnedFd; 3])> {
    if let Some(size) = request.terminal {
        return terminal(&window(size).map_err(io::Error::other)?, user);
    }
    let pipe = || {
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
        fchown(&reader, Some(user.uid), Some(user.gid))?;
        io::Result::Ok((reader, writer))
    };
    let (stdin, input) = if request.keep_stdin_open || !request.stdin.is_empty() {
        let (reader, writer) = pipe()?;
        (reader, Some(register(writer, Interest::WRITABLE)?))
    } else {
        (File::open("/dev/null")?.into(), None)
    };
    let ((first, stdout), (second, stderr)) = (pipe()?, pipe()?);
    let outputs = vec![register(first, Interest::READABLE)?, register(second, Interest::READABLE)?];
    Ok((Stdio { input, outputs, peer: None }, [stdin, stdout, stderr]))
}

fn terminal(size: &libc::winsize, user: &User) -> io::Result<(Stdio, [OwnedFd; 3])> {
    let master =
        File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open("/dev/ptmx")?;
    // SAFETY: the master is open, and the second request returns a new descriptor.
    let peer = unsafe {
        set_terminal_lock(master.as_raw_fd(), &0)?;
        let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
        OwnedFd::from_raw_fd(open_peer(master.as_raw_fd(), flags)?)
    };
    fchown(&peer, Some(user.uid), None)?;
    let mut settings = tcgetattr(&peer)?;
    settings.input_flags |= InputFlags::IUTF8;
    tcsetattr(&peer, SetArg::TCSANOW, &settings)?;
    resize(&master, size)?;
    let master = register(master.into(), Interest::READABLE | Interest::WRITABLE)?;
    let stdio =
        Stdio { input: Some(master.clone()), outputs: vec![master], peer: Some(peer.try_clone()?) };
    Ok((stdio, [peer.try_clone()?, peer.try_clone()?, peer]))
}

fn register(end: OwnedFd, interest: Interest) -> io::Result<Arc<Pipe>> {
    fcntl(&end, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(Arc::new(descriptor::register(end, interest)?))
}

pub fn window(size: TerminalSize) -> tonic::Result<libc::winsize> {
    match (u16::try_from(size.columns), u16::try_from(size.rows)) {
        (Ok(ws_col @ 1..), Ok(ws_row @ 1..)) => {
            Ok(libc::winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })
        }
        _ => Err(invalid("a terminal has 1 to 65535 columns and rows")),
    }
}

pub fn resize(master: &impl AsRawFd, size: &libc::winsize) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the request reads a `winsize`.
    unsafe { set_window(master.as_raw_fd(), size) }?;
    Ok(())
}

/// The most that can have been written and not yet read.
pub fn capacity(pipe: &Pipe) -> usize {
    fcntl(pipe, FcntlArg::F_GETPIPE_SZ).map_or(TERMINAL_BYTES, |bytes| bytes as usize)
}
