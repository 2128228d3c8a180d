//! Users and groups from the image's own files, which may be missing.

use std::{
    fs::File,
    io::Read,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use coppice_proto::Reason;

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_NAME_BYTES: usize = 256;
/// Follows the image's entries, so that root exists in every image.
const FALLBACK_ROOT: &str = "\nroot:x:0:0::/root:";

#[derive(Clone, Debug, PartialEq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: PathBuf,
}

pub struct Accounts {
    passwd: String,
    group: String,
}

/// A line of either file. `rest` is what follows the id.
struct Entry<'a> {
    name: &'a str,
    id: u32,
    rest: &'a str,
}

impl Accounts {
    pub fn load() -> Self {
        Self::new(&read("/etc/passwd"), &read("/etc/group"))
    }

    fn new(passwd: &str, group: &str) -> Self {
        Self { passwd: [passwd, FALLBACK_ROOT].concat(), group: [group, "\nroot:x:0:"].concat() }
    }

    /// Takes `name`, `uid`, or either with `:group`, by Docker's rules: a number needs no entry,
    /// and naming a group leaves out the user's others.
    pub fn user(&self, spec: &str) -> tonic::Result<User> {
        if spec.len() > MAX_NAME_BYTES {
            return Err(crate::errors::invalid(format!("user is over {MAX_NAME_BYTES} bytes")));
        }
        let missing =
            |kind, name| Reason::UserNotFound.error(format!("the guest has no {kind} {name:?}"));
        let (name, group) = spec.split_once(':').unwrap_or((spec, ""));
        let uid = number(name);
        let entry = entries(&self.passwd).find(|entry| entry.name == name || Some(entry.id) == uid);
        let mut user = match (entry, uid) {
            (Some(entry), _) => self.listed_user(&entry),
            (None, Some(uid)) => {
                User { name: name.into(), uid, gid: 0, groups: Vec::new(), home: "/".into() }
            }
            (None, None) => return Err(missing("user", name)),
        };
        if !group.is_empty() {
            let listed = entries(&self.group).find(|entry| entry.name == group);
            let gid = listed.map(|entry| entry.id).or(number(group));
            user.gid = gid.ok_or_else(|| missing("group", group))?;
            user.groups.clear();
        }
        if !user.groups.contains(&user.gid) {
            user.groups.push(user.gid);
        }
        Ok(user)
    }

    fn listed_user(&self, entry: &Entry) -> User {
        let mut fields = entry.rest.split(':');
        let gid = fields.next().and_then(number).unwrap_or(entry.id);
        let home = Path::new("/").join(fields.nth(1).unwrap_or_default());
        let groups = entries(&self.group)
            .filter(|group| group.rest.split(',').any(|member| member == entry.name))
            .map(|group| group.id)
            .collect();
        User { name: entry.name.into(), uid: entry.id, gid, groups, home }
    }

    pub fn user_name(&self, uid: u32) -> String {
        name_of(&self.passwd, uid)
    }

    pub fn group_name(&self, gid: u32) -> String {
        name_of(&self.group, gid)
    }
}

/// The kernel takes the highest id to mean "leave unchanged", which here would mean root.
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

fn name_of(file: &str, id: u32) -> String {
    entries(file)
        .find(|entry| entry.id == id)
        .map_or_else(|| id.to_string(), |entry| entry.name.into())
}

fn entries(file: &str) -> impl Iterator<Item = Entry<'_>> {
    file.lines().filter_map(|line| {
        let mut fields = line.splitn(4, ':');
        Some(Entry { name: fields.next()?, id: number(fields.nth(1)?)?, rest: fields.next()? })
    })
}

fn read(path: &str) -> String {
    let mut bytes = Vec::with_capacity(2048);
    if let Ok(file) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
        // What was read before an error still serves.
        let _ = file.take(MAX_FILE_BYTES).read_to_end(&mut bytes);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accounts() -> Accounts {
        Accounts::new(
            "broken\nann:x:1000:100:Ann:/home/ann:/bin/sh",
            "users:x:100:\nsudo:x:27:bob,ann\nanna:x:5:anna",
        )
    }

    #[test]
    fn a_user_is_found_by_name_or_number_with_all_groups() {
        let ann = accounts().user("ann").unwrap();
        assert_eq!((ann.uid, ann.gid, &ann.groups[..]), (1000, 100, &[27, 100][..]));
        assert_eq!(ann.home, Path::new("/home/ann"));
        assert_eq!(accounts().user("1000").unwrap(), ann);
    }

    #[test]
    fn a_named_group_replaces_the_others() {
        assert_eq!(accounts().user("ann:sudo").unwrap().groups, [27]);
        assert_eq!(accounts().user("7:8").unwrap().gid, 8);
    }

    #[test]
    fn root_exists_in_an_image_without_accounts() {
        let empty = Accounts::new("", "");
        assert_eq!(empty.user("root:root").unwrap().uid, 0);
        assert_eq!((empty.user_name(0), empty.group_name(9)), ("root".into(), "9".into()));
    }

    #[test]
    fn unknown_names_and_the_reserved_id_are_refused() {
        for spec in ["bob", "ann:wheel", "4294967295", "ann:4294967295", ":users"] {
            let error = accounts().user(spec).unwrap_err();
            assert_eq!(Reason::of(&error), Some(Reason::UserNotFound), "{spec}");
        }
    }
}
