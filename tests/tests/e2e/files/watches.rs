use coppice_client::{Reason, Sandbox, v1};
use coppice_tests::{SandboxExt, assert_fails, sandbox};

struct Watch<'a> {
    sandbox: &'a Sandbox,
    id: String,
}

impl<'a> Watch<'a> {
    async fn create(sandbox: &'a Sandbox, path: &str, recursive: bool) -> tonic::Result<Self> {
        let v1::PathRequest { sandbox_id, path, user } = super::at(sandbox, path);
        let request = v1::CreateWatchRequest { sandbox_id, path, user, recursive, with_info: true };
        let id = sandbox.client().raw().files().create_watch(request).await?.into_inner().id;
        Ok(Self { sandbox, id })
    }

    async fn read(&self, wait: bool) -> tonic::Result<v1::ReadWatchResponse> {
        let (sandbox_id, watch_id) = (self.sandbox.id().into(), self.id.clone());
        let request = v1::ReadWatchRequest { sandbox_id, watch_id, wait };
        Ok(self.sandbox.client().raw().files().read_watch(request).await?.into_inner())
    }

    async fn changes(&self) -> Vec<String> {
        let events = self.read(false).await.unwrap().events;
        events.iter().map(|event| format!("{:?} {}", event.change(), event.name)).collect()
    }
}

#[tokio::test]
async fn a_watch_has_every_change_that_has_returned_until_it_is_removed() {
    let sandbox = sandbox().await;
    assert_fails(Watch::create(&sandbox, "missing", false).await, Reason::FileNotFound);
    assert_fails(Watch::create(&sandbox, "/etc/passwd", false).await, Reason::GuestRefused);
    let watch = Watch::create(&sandbox, "~", false).await.unwrap();
    for contents in super::small_and_large() {
        sandbox.write_file("a", contents).await.unwrap();
        let changes = watch.changes().await;
        assert!(changes[0] == "Created a" && changes.contains(&"Written a".into()), "{changes:?}");
        sandbox.sh("chmod 600 a; mv a b; rm b").await;
        assert_eq!(watch.changes().await, ["Attributes a", "Renamed a", "Created b", "Removed b"]);
    }

    let (waited, _) = tokio::join!(watch.read(true), sandbox.sh("mkdir c; : >c/unseen"));
    assert_eq!(waited.unwrap().events[0].info.as_ref().unwrap().path, "/home/user/c");
    let request =
        v1::RemoveWatchRequest { sandbox_id: sandbox.id().into(), watch_id: watch.id.clone() };
    let mut files = sandbox.client().raw().files();
    let (waited, removed) = tokio::join!(watch.read(true), files.remove_watch(request));
    removed.unwrap();
    assert_fails(waited, Reason::FileNotFound);
}

#[tokio::test]
async fn a_recursive_watch_follows_directories_as_they_are_made_and_moved() {
    let sandbox = sandbox().await;
    let watch = Watch::create(&sandbox, "~", true).await.unwrap();
    sandbox.write_file("a/b/file", "x").await.unwrap();
    assert!(watch.changes().await.contains(&"Written a/b/file".into()));
    sandbox.sh("mv a moved").await;
    assert_eq!(watch.changes().await, ["Renamed a", "Created moved"]);
    sandbox.sh("echo y >>moved/b/file").await;
    assert_eq!(watch.changes().await, ["Written moved/b/file"]);
}

mod heavy {
    use super::*;

    #[tokio::test]
    async fn a_watch_that_nobody_reads_says_that_it_overflowed() {
        let sandbox = sandbox().await;
        let watch = Watch::create(&sandbox, "/dev/shm", false).await.unwrap();
        sandbox.sh("cd /dev/shm; for name in {1..4200}; do : >$name; done").await;
        let changes = watch.read(false).await.unwrap();
        assert!(changes.overflowed && changes.events.len() == 4096);
        assert!(!watch.read(false).await.unwrap().overflowed);
    }
}
