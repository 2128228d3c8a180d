//! The CLI on a real pseudo-terminal.

use std::{fs::File, io::Write, os::fd::OwnedFd};

use coppice_tests::{SandboxExt, eventually, sandbox};
use nix::{
    pty::{Winsize, openpty},
    sys::{
        signal::{Signal, kill},
        termios::tcgetattr,
    },
    unistd::{Pid, setsid},
};
use tokio::{io::AsyncReadExt, net::unix::pipe, process::Child};

use super::{Cli, text};

struct Terminal {
    keyboard: File,
    screen: pipe::Receiver,
    device: OwnedFd,
}

impl Terminal {
    fn new() -> Self {
        let size = Winsize { ws_row: 30, ws_col: 150, ws_xpixel: 0, ws_ypixel: 0 };
        let pty = openpty(&size, None).unwrap();
        let keyboard = File::from(pty.master);
        nix::fcntl::fcntl(&keyboard, nix::fcntl::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK)).unwrap();
        let screen = pipe::Receiver::from_file_unchecked(keyboard.try_clone().unwrap()).unwrap();
        Self { keyboard, screen, device: pty.slave }
    }

    /// As its foreground process, which resizes and Ctrl-C reach.
    fn run(&self, cli: &Cli, arguments: &[&str]) -> Child {
        let device = || self.device.try_clone().unwrap();
        let mut command = cli.command(arguments);
        command.stdin(device()).stdout(device()).stderr(device());
        // SAFETY: all are plain system calls, which are allowed between fork and exec.
        unsafe {
            command.pre_exec(|| {
                // Tests that run in a shell's background inherit it ignored.
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                Ok(setsid().map(|_| libc::ioctl(0, libc::TIOCSCTTY, 0)).map(drop)?)
            })
        };
        command.spawn().unwrap()
    }

    fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    async fn until(&mut self, phrase: &str) -> String {
        let mut shown = Vec::new();
        while !shown.ends_with(phrase.as_bytes()) {
            let next = tokio::time::timeout(coppice_tests::PATIENCE, self.screen.read_u8()).await;
            shown.push(
                next.unwrap_or_else(|_| panic!("no {phrase:?} in {:?}", text(&shown))).unwrap(),
            );
        }
        text(&shown)
    }
}

#[tokio::test]
async fn a_shell_takes_keys_and_resizes_and_puts_the_terminal_back() {
    let sandbox = sandbox().await;
    let (cli, id, mut terminal) = (Cli::of(&sandbox.tenant), sandbox.id(), Terminal::new());
    let modes = |terminal: &Terminal| {
        let now = tcgetattr(&terminal.device).unwrap();
        (now.input_flags, now.output_flags, now.local_flags)
    };
    let before = modes(&terminal);
    let mut shell = terminal.run(&cli, &["shell", id]);
    terminal.until("$ ").await;
    assert_ne!(modes(&terminal), before);
    terminal.press("stty size; until [ \"$(stty size)\" = '40 90' ]; do sleep 0.1; done; ");
    terminal.press("sh -c 'echo $((6 * 7))!; exec sleep 600'\r");
    terminal.until("30 150").await;
    let mut resize = std::process::Command::new("stty");
    resize.args(["rows", "40", "cols", "90"]).stdin(terminal.device.try_clone().unwrap());
    assert!(resize.status().unwrap().success());
    terminal.until("42!").await;
    terminal.press("\x03");
    terminal.until("$ ").await;
    terminal.press("exit 9\r");
    assert_eq!((shell.wait().await.unwrap().code(), modes(&terminal)), (Some(9), before));

    let mut shell = terminal.run(&cli, &["shell", "-u", "root", id]);
    terminal.until("# ").await;
    kill(Pid::from_raw(shell.id().unwrap() as i32), Signal::SIGHUP).unwrap();
    assert_eq!((shell.wait().await.unwrap().code(), modes(&terminal)), (Some(129), before));
    assert!(sandbox.commands().await.unwrap().iter().all(|command| command.exit.is_some()));

    assert_eq!(text(&cli.run(&["shell", id], b"echo piped").await.stdout), "piped\n");
}

#[tokio::test]
async fn tables_have_headings_on_a_terminal_and_top_redraws_until_ctrl_c() {
    let sandbox = sandbox().await;
    let (cli, id, mut terminal) = (Cli::of(&sandbox.tenant), sandbox.id(), Terminal::new());
    sandbox.sh("true").await;
    let mut list = terminal.run(&cli, &["ls"]);
    terminal.until(&format!("{:22}STATE    TEMPLATE", "ID")).await;
    terminal.until(&format!("{id}  running  base")).await;
    assert!(list.wait().await.unwrap().success());

    let mut top = terminal.run(&cli, &["top", "--interval", "50ms"]);
    for phrase in ["yours queued: 0", id, "MiB / ", "\x1b[H", id] {
        terminal.until(phrase).await;
    }
    terminal.press("\x03");
    eventually("top ends", async || top.try_wait().unwrap().is_some()).await;
    assert!(cli.json(&["top"]).await[0]["metric"]["memory_used_bytes"].as_u64() > Some(0));
}
