//! The few files that envd keeps on the root disk.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read},
    os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt, symlink},
    path::Path,
};

use coppice_proto::guest::HOST_ADDRESS;

use crate::errors::Explain;

const HOSTS: &str = "/etc/hosts";
const MAX_HOSTS_BYTES: u64 = 4 << 20;
/// Ends each line of `/etc/hosts` that is envd's to replace.
const MARK: &str = " # coppice";
const NAME_BEFORE_HANDSHAKE: &str = "sandbox";

pub fn prepare() -> io::Result<()> {
    ensure_directory("/tmp", 0o1777)?;
    ensure_directory("/etc", 0o755)?;
    // Images often hold links to files that only their own init would make.
    for path in ["/etc/resolv.conf", "/etc/hostname"] {
        let _ = fs::remove_file(path);
    }
    if !Path::new(HOSTS).is_file() {
        let _ = fs::remove_file(HOSTS);
    }
    fs::write("/etc/resolv.conf", format!("nameserver {HOST_ADDRESS}\n"))
        .doing("/etc/resolv.conf")?;
    symlink("/proc/sys/kernel/hostname", "/etc/hostname").doing("/etc/hostname")?;
    if fs::symlink_metadata("/etc/mtab").is_err() {
        symlink("/proc/self/mounts", "/etc/mtab").doing("/etc/mtab")?;
    }
    set_hostname(NAME_BEFORE_HANDSHAKE)
}

/// Leaves an existing directory as it is, and replaces anything else.
pub fn ensure_directory(path: &str, mode: u32) -> io::Result<()> {
    if Path::new(path).is_dir() {
        return Ok(());
    }
    let _ = fs::remove_file(path);
    fs::create_dir(path)
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        .doing(path)
}

/// Names the machine and makes the name resolve.
pub fn set_hostname(name: &str) -> io::Result<()> {
    nix::unistd::sethostname(name).doing("setting the host name")?;
    rewrite_hosts(name).doing(HOSTS)
}

/// Overwrites in place, which needs no new block and waits for no disk.
fn rewrite_hosts(name: &str) -> io::Result<()> {
    let mut options = File::options();
    let file =
        options.read(true).write(true).create(true).custom_flags(libc::O_NONBLOCK).open(HOSTS)?;
    let mut old = String::with_capacity(512);
    if (&file).take(MAX_HOSTS_BYTES).read_to_string(&mut old)? as u64 == MAX_HOSTS_BYTES {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let new = with_own_lines(&old, name);
    if new != old {
        file.write_all_at(new.as_bytes(), 0)?;
    }
    if new.len() < old.len() {
        file.set_len(new.len() as u64)?;
    }
    Ok(())
}

fn with_own_lines(hosts: &str, name: &str) -> String {
    let mut lines: Vec<String> = hosts
        .lines()
        .filter(|line| !line.ends_with(MARK))
        .map(|line| format!("{line}\n"))
        .collect();
    for (address, name) in [("127.0.0.1", "localhost"), ("::1", "localhost"), ("127.0.1.1", name)] {
        let listed = lines.iter().any(|line| {
            let mut words = line.split_whitespace();
            words.next() == Some(address) && words.any(|word| word == name)
        });
        if !listed {
            lines.push(format!("{address} {name}{MARK}\n"));
        }
    }
    lines.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_name_replaces_the_old_one_and_keeps_the_users_lines() {
        let first = with_own_lines("127.0.0.1\tlocalhost", "parent") + "10.0.0.1 db\n";
        assert_eq!(
            with_own_lines(&first, "child"),
            "127.0.0.1\tlocalhost\n10.0.0.1 db\n::1 localhost # coppice\n127.0.1.1 child # coppice\n"
        );
    }
}
