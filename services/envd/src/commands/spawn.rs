//! Starts a process without copying envd's address space, and in its cgroup from birth.
//!
//! The standard library forks once it has to change user, and moving a process into a cgroup later
//! waits for a grace period of the kernel's. `clone3` avoids both, but libc does not wrap it.

use std::{
    arch::asm,
    ffi::{CString, c_char},
    io,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
    ptr,
    sync::atomic::AtomicI32,
};

use nix::errno::Errno;

use crate::accounts::User;

const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

pub struct Program<'a> {
    /// Tried in order, as a search of `PATH` does.
    pub candidates: Vec<CString>,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    pub directory: CString,
    pub user: &'a User,
    pub stdio: [OwnedFd; 3],
    pub terminal: bool,
}

pub enum Failure {
    /// No process could be made or prepared.
    Setup(io::Error),
    /// The program is missing or cannot run.
    Exec(Errno),
}

/// What parent and child share until the child's `execve`.
struct Launch<'a> {
    program: &'a Program<'a>,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    failure: Option<Failure>,
}

/// Blocks until the program is loaded. The kernel writes to `pid` before the child runs.
pub fn spawn(program: &Program, cgroup: BorrowedFd, pid: &AtomicI32) -> Result<u32, Failure> {
    let pointers =
        |strings: &[CString]| strings.iter().map(|s| s.as_ptr()).chain([ptr::null()]).collect();
    let mut launch = Launch {
        program,
        argv: pointers(&program.argv),
        env: pointers(&program.env),
        failure: None,
    };
    let sharing = (libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PARENT_SETTID) as u64;
    let arguments = libc::clone_args {
        flags: sharing | CLONE_CLEAR_SIGHAND | CLONE_INTO_CGROUP,
        parent_tid: pid.as_ptr() as u64,
        exit_signal: libc::SIGCHLD as u64,
        cgroup: cgroup.as_raw_fd() as u64,
        // SAFETY: the rest are integers, and zero leaves each unused.
        ..unsafe { std::mem::zeroed() }
    };
    let result: i64;
    // SAFETY: this thread sleeps until the child has called `execve` or exited, so the child has
    // `launch` and the stack below this frame to itself. It never leaves this block, so it cannot
    // disturb the frames above, and it has no signal handlers that could.
    unsafe {
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, rdx",
            "call {child}",
            "2:",
            child = sym child,
            inlateout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const arguments,
            in("rsi") size_of_val(&arguments),
            in("rdx") &raw mut launch,
            clobber_abi("C"),
        );
    }
    if result < 0 {
        return Err(Failure::Setup(io::Error::from_raw_os_error(-result as i32)));
    }
    launch.failure.map_or(Ok(result as u32), Err)
}

/// Runs in envd's memory beside its other threads, so it must not allocate, lock or panic.
extern "C" fn child(launch: &mut Launch) -> ! {
    launch.failure = Some(match prepare(launch.program) {
        Ok(()) => Failure::Exec(execute(launch)),
        Err(error) => Failure::Setup(error.into()),
    });
    // SAFETY: it ends only this process, and runs none of envd's exit handlers.
    unsafe { libc::_exit(127) }
}

fn prepare(program: &Program) -> nix::Result<()> {
    let User { uid, gid, groups, .. } = program.user;
    // SAFETY: plain system calls on values that outlive them. The ids are set without libc's
    // wrappers, which would set them in every thread of envd.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        Errno::result(libc::setsid())?;
        for (source, target) in program.stdio.iter().zip(0..) {
            Errno::result(libc::dup2(source.as_raw_fd(), target))?;
        }
        if program.terminal {
            Errno::result(libc::ioctl(0, libc::TIOCSCTTY, 0))?;
        }
        Errno::result(libc::chdir(program.directory.as_ptr()))?;
        Errno::result(libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()))?;
        Errno::result(libc::syscall(libc::SYS_setgid, *gid))?;
        Errno::result(libc::syscall(libc::SYS_setuid, *uid))?;
    }
    Ok(())
}

/// Returns only on failure.
fn execute(launch: &Launch) -> Errno {
    let mut verdict = Errno::ENOENT;
    for path in &launch.program.candidates {
        // SAFETY: both arrays hold C strings and end with a null.
        unsafe { libc::execve(path.as_ptr(), launch.argv.as_ptr(), launch.env.as_ptr()) };
        match Errno::last() {
            Errno::ENOENT | Errno::ENOTDIR => {}
            Errno::EACCES => verdict = Errno::EACCES,
            error => return error,
        }
    }
    verdict
}
