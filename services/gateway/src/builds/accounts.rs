//! Adds a user through the guest's files, since an image may have no program that does it.

use std::collections::HashSet;

use coppice_proto::{
    Link, Reason,
    v1::{PathRequest, ReadFileRequest, UserStep, WriteFileRequest, files_client::FilesClient},
};
use futures::stream;
use tonic::Result;

const FIRST_ID: u32 = 1000;
const MAX_NAME_BYTES: usize = 32;
const MAX_FILE_BYTES: usize = 1 << 20;

struct Guest {
    files: FilesClient<Link>,
    sandbox_id: String,
}

/// False if the user exists.
pub async fn ensure(files: FilesClient<Link>, sandbox_id: String, step: UserStep) -> Result<bool> {
    let mut guest = Guest { files, sandbox_id };
    let name = step.user;
    match guest.exists("/", &name).await {
        Err(error) if Reason::of(&error) == Some(Reason::UserNotFound) && is_plain(&name) => {}
        known => return known.map(|_| false),
    }
    let (passwd, group) = (guest.read("/etc/passwd").await?, guest.read("/etc/group").await?);
    let own_group = ids(&group).find(|(group, _)| *group == name.as_bytes()).map(|(_, id)| id);
    let taken: HashSet<u32> = ids(&passwd).chain(ids(&group)).map(|(_, id)| id).collect();
    let uid = (FIRST_ID..u32::MAX).find(|id| !taken.contains(id)).unwrap_or(FIRST_ID);
    let gid = own_group.unwrap_or(uid);
    let shell = if guest.exists("/bin/bash", "root").await? { "/bin/bash" } else { "/bin/sh" };

    let home = format!("/home/{name}");
    guest.append("/etc/passwd", &format!("{name}:x:{uid}:{gid}::{home}:{shell}"), None).await?;
    if own_group.is_none() {
        guest.append("/etc/group", &format!("{name}:x:{gid}:"), None).await?;
    }
    if guest.exists("/etc/shadow", "root").await? {
        guest.append("/etc/shadow", &format!("{name}:!:::::::"), None).await?;
    }
    if step.sudo {
        // The host name changes with every sandbox, so sudo must not try to resolve it.
        let rules = format!("{name} ALL=(ALL:ALL) NOPASSWD: ALL\nDefaults !fqdn");
        guest.append(&format!("/etc/sudoers.d/{name}"), &rules, Some(0o440)).await?;
    }
    for (path, owner) in [("/home", "root"), (&home, &name)] {
        if !guest.exists(path, "root").await? {
            guest.files.make_directory(guest.path(path, owner)).await?;
        }
    }
    Ok(true)
}

fn is_plain(name: &str) -> bool {
    name.len() <= MAX_NAME_BYTES
        && name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-.".contains(letter))
}

/// The names and ids in a passwd or group file.
fn ids(file: &[u8]) -> impl Iterator<Item = (&[u8], u32)> {
    file.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line.split(|&byte| byte == b':');
        Some((fields.next()?, str::from_utf8(fields.nth(1)?).ok()?.parse().ok()?))
    })
}

impl Guest {
    fn path(&self, path: &str, user: &str) -> PathRequest {
        PathRequest { sandbox_id: self.sandbox_id.clone(), path: path.into(), user: user.into() }
    }

    async fn exists(&mut self, path: &str, user: &str) -> Result<bool> {
        match self.files.stat(self.path(path, user)).await {
            Err(error) if Reason::of(&error) == Some(Reason::FileNotFound) => Ok(false),
            found => found.map(|_| true),
        }
    }

    /// A missing file is empty.
    async fn read(&mut self, path: &str) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        if !self.exists(path, "root").await? {
            return Ok(content);
        }
        let PathRequest { sandbox_id, path, user } = self.path(path, "root");
        let request = ReadFileRequest { sandbox_id, path: path.clone(), user, ..<_>::default() };
        let mut chunks = self.files.read(request).await?.into_inner();
        while let Some(chunk) = chunks.message().await? {
            content.extend(chunk.data);
            if content.len() > MAX_FILE_BYTES {
                return Err(
                    Reason::BuildFailed.error(format!("{path} is too large to add a user to"))
                );
            }
        }
        Ok(content)
    }

    async fn append(&mut self, path: &str, line: &str, mode: Option<u32>) -> Result<()> {
        let mut content = self.read(path).await?;
        if content.last().is_some_and(|&last| last != b'\n') {
            content.push(b'\n');
        }
        content.extend([line.as_bytes(), b"\n"].concat());
        let PathRequest { sandbox_id, path, user } = self.path(path, "root");
        let (data, finish) = (content.into(), true);
        let whole =
            WriteFileRequest { sandbox_id, path, user, mode, data, finish, ..<_>::default() };
        self.files.write(stream::iter([whole])).await.map(drop)
    }
}
