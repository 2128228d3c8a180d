use std::collections::HashSet;

use coppice_client::{Command, Sandbox, v1};
use coppice_tests::{SandboxExt, sandbox, tenant};
use futures::{TryStreamExt, future::join_all};

use crate::support::{FORGET_CACHE, Memory, pairs, pause_and_resume};

#[tokio::test]
async fn children_keep_processes_memory_and_unsynced_writes() {
    let parent = sandbox().await;
    let memory = Memory::start(&parent).await;
    memory.add(&parent, "before").await;
    parent.sh("sudo sysctl -q vm.dirty_writeback_centisecs=0; echo unsynced > note").await;
    for child in parent.children(2).await {
        assert_eq!(memory.add(&child, child.id()).await, format!("before {}", child.id()));
        assert_eq!(child.sh("cat note").await, "unsynced");
    }
    assert_eq!(memory.add(&parent, "after").await, "before after");
}

#[tokio::test]
async fn children_differ_in_id_and_random_bytes() {
    let parent = sandbox().await;
    let mut family = parent.children(3).await;
    family.push(parent.clone());
    let mut seen = HashSet::new();
    for member in &family {
        let random = member.sh("od -An -tx8 -N16 /dev/urandom").await;
        assert!(seen.insert(random) && seen.insert(member.id().into()));
        assert_eq!(member.sh("hostname").await, member.id());
    }
    assert_eq!(family[0].info().await.unwrap().parent_id, parent.id());
}

#[tokio::test]
async fn children_never_see_each_others_writes() {
    let parent = sandbox().await;
    parent.sh("echo parent | tee note > /dev/shm/note; sync").await;
    let mut family = parent.children(2).await;
    family.push(parent.clone());
    join_all(family.iter().map(|member| member.sh("hostname | tee -a note >> /dev/shm/note")))
        .await;
    for member in &family {
        let notes = member.sh(format!("{FORGET_CACHE}; cat note /dev/shm/note")).await;
        assert_eq!(notes, format!("parent\n{0}\nparent\n{0}", member.id()));
    }
}

#[tokio::test]
async fn a_child_cannot_reach_its_siblings_server() {
    let parent = sandbox().await;
    let [first, second] = parent.children(2).await.try_into().unwrap();
    let address = first.sh("hostname -I | cut -d' ' -f1").await;
    let serve = "import socket, time; s = socket.create_server(('', 8000)); print(flush=True); time.sleep(600)";
    first.spawn(Command::argv(["python", "-c", serve])).await.unwrap().next().await.unwrap();
    let connect = format!("echo > /dev/tcp/{address}/8000");
    first.sh(&*connect).await;
    assert!(!second.exec(connect).await.unwrap().success());
}

#[tokio::test]
async fn a_running_command_goes_on_in_the_parent_and_in_each_child() {
    let parent = sandbox().await;
    let script = "echo before; until [ -e go ]; do sleep 0.2; done; cat go; exit 7";
    let running = parent.spawn(script).await.unwrap();
    let child = parent.child().await;
    for (member, command) in [(&child, child.attach(running.id())), (&*parent, running)] {
        member.sh("hostname > name; mv name go").await;
        let output = command.output().await.unwrap();
        assert_eq!(output.stdout_text(), format!("before\n{}\n", member.id()));
        assert_eq!(output.exit.code, 7);
    }
}

#[tokio::test]
async fn a_paused_sandbox_forks_and_stays_paused() {
    let parent = sandbox().await;
    let memory = Memory::start(&parent).await;
    memory.add(&parent, "before").await;
    parent.pause().await.unwrap();
    for child in parent.children(2).await {
        assert_eq!(memory.add(&child, "child").await, "before child");
    }
    assert_eq!(parent.info().await.unwrap().state(), v1::SandboxState::Paused);
    parent.resume().await.unwrap();
    assert_eq!(memory.add(&parent, "parent").await, "before parent");
}

#[tokio::test]
async fn a_snapshot_forks_as_it_was_when_it_was_taken() {
    let parent = sandbox().await;
    let memory = Memory::start(&parent).await;
    memory.add(&parent, "before").await;
    let source = Some(v1::fork_request::Source::Snapshot(parent.snapshot().await.unwrap().id));
    memory.add(&parent, "after").await;
    let children = parent.tenant.fork(v1::ForkRequest { source, count: 2, ..<_>::default() }).await;
    let children: Vec<Sandbox> = children.unwrap().try_collect().await.unwrap();
    assert_eq!(children.len(), 2);
    for child in children {
        assert_eq!(memory.add(&child, "child").await, "before child");
    }
}

#[tokio::test]
async fn a_child_adds_to_its_parents_labels_and_environment() {
    let tenant = tenant().await;
    let options =
        |set| v1::SandboxOptions { labels: pairs(set), env: pairs(set), ..<_>::default() };
    let parent = tenant.sandbox_with(options(&[("A", "parent"), ("B", "parent")])).await;
    let source = Some(v1::fork_request::Source::SandboxId(parent.id().into()));
    let request = v1::ForkRequest {
        source,
        count: 1,
        options: Some(options(&[("B", "child")])),
        ..<_>::default()
    };
    let child = tenant.fork(request).await.unwrap().try_next().await.unwrap().unwrap();
    assert_eq!(child.sh("echo $A $B").await, "parent child");
    assert_eq!(child.info().await.unwrap().labels, pairs(&[("A", "parent"), ("B", "child")]));
    assert_eq!(parent.sh("echo $A $B").await, "parent parent");
}

#[tokio::test]
async fn twenty_generations_of_forks_and_pauses_lose_nothing() {
    let first = sandbox().await;
    let memory = Memory::start(&first).await;
    let mut current = first.clone();
    for generation in 1..=20 {
        memory.add(&current, &generation.to_string()).await;
        // Some generations reach the disk, and some only the guest's page cache.
        let sync = if generation % 3 == 0 { "sync" } else { ":" };
        let write =
            format!("head -c 200000 /dev/urandom > {generation}; md5sum {generation} >> sums");
        current.sh(format!("{write}; {sync}")).await;
        if generation % 2 == 0 {
            pause_and_resume(&current).await;
        } else {
            let child = current.child().await;
            current.delete().await.unwrap();
            current = child;
        }
    }
    let all: Vec<_> = (1..=21).map(|generation| generation.to_string()).collect();
    assert_eq!(memory.add(&current, "21").await, all.join(" "));
    let check = format!("{FORGET_CACHE}; md5sum -c sums | grep -c OK");
    assert_eq!(current.sh(check).await, "20");
}

mod heavy {
    use super::*;

    #[tokio::test]
    async fn a_hundred_children_each_run_a_command() {
        let server = coppice_tests::Server::start(&[]);
        let parent = server.client().await.create("base").await.unwrap();
        parent.sh("echo shared > note").await;
        let children = parent.children(100).await;
        assert_eq!(children.iter().map(Sandbox::id).collect::<HashSet<_>>().len(), 100);
        for child in children {
            assert_eq!(child.sh("echo $(<note) $HOSTNAME").await, format!("shared {}", child.id()));
            child.delete().await.unwrap();
        }
    }
}
