//! The user's own terminal.

use std::io;

use coppice_client::v1;
use nix::{
    libc,
    sys::termios::{self, LocalFlags, SetArg, Termios},
};

nix::ioctl_read_bad!(window_size, libc::TIOCGWINSZ, libc::winsize);

/// Never zero: 80 by 24 if it is not known.
pub fn size() -> v1::TerminalSize {
    let of = |descriptor| {
        let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the call writes one `winsize`, and is given one.
        unsafe { window_size(descriptor, &mut size) }.ok()?;
        (size.ws_col > 0 && size.ws_row > 0).then_some((size.ws_col, size.ws_row))
    };
    let (columns, rows) =
        of(libc::STDOUT_FILENO).or_else(|| of(libc::STDIN_FILENO)).unwrap_or((80, 24));
    v1::TerminalSize { columns: columns.into(), rows: rows.into() }
}

/// Puts standard input's terminal back as it was when dropped.
pub struct Mode(Termios);

impl Mode {
    /// Every key reaches the program, Ctrl-C too. `None` without a terminal.
    pub fn raw() -> Option<Self> {
        Self::change(termios::cfmakeraw)
    }

    pub fn without_echo() -> Option<Self> {
        Self::change(|mode| mode.local_flags.remove(LocalFlags::ECHO))
    }

    fn change(change: impl FnOnce(&mut Termios)) -> Option<Self> {
        let before = termios::tcgetattr(io::stdin()).ok()?;
        let mut mode = before.clone();
        change(&mut mode);
        termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &mode).ok()?;
        Some(Self(before))
    }
}

impl Drop for Mode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}
