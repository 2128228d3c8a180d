//! A command outlives the connection that started it.

use coppice_client::{Command, Reason, Sandbox, v1};
use coppice_tests::{SandboxExt, assert_fails, eventually, sandbox};

use super::read_until;
use crate::support::pause_and_resume;

pub async fn listed(sandbox: &Sandbox) -> Vec<v1::Command> {
    let request = v1::ListCommandsRequest { sandbox_id: sandbox.id().into() };
    sandbox.client().raw().commands().list(request).await.unwrap().into_inner().commands
}

pub async fn until_exited(sandbox: &Sandbox, id: &str) {
    let exited = async || {
        listed(sandbox).await.iter().any(|command| command.id == id && command.exit.is_some())
    };
    eventually(&format!("{id} has exited"), exited).await;
}

/// The stdout that an `Attach` to a finished command gives.
async fn replay(sandbox: &Sandbox, stdout_offset: u64, unread_only: bool) -> tonic::Result<String> {
    let (sandbox_id, command_id) = (sandbox.id().into(), "job".into());
    let request =
        v1::AttachRequest { sandbox_id, command_id, stdout_offset, stderr_offset: 0, unread_only };
    let mut events = sandbox.client().raw().commands().attach(request).await?.into_inner();
    let mut text = String::new();
    while let Some(event) = events.message().await? {
        if let Some(v1::command_event::Event::Stdout(output)) = event.event {
            text += &String::from_utf8_lossy(&output.data);
        }
    }
    Ok(text)
}

#[tokio::test]
async fn output_written_while_nobody_is_attached_is_there_on_reconnect() {
    let sandbox = sandbox().await;
    let command = Command::script("echo one; read; echo two; exit 4").id("job").keep_stdin_open();
    let mut job = sandbox.spawn(command).await.unwrap();
    read_until(&mut job, "one\n").await;
    let mut stdin = job.stdin();
    drop(job);
    pause_and_resume(&sandbox).await;
    stdin.write("\n").await.unwrap();
    until_exited(&sandbox, "job").await;
    assert_eq!(replay(&sandbox, 0, true).await.unwrap(), "two\n");
    assert_eq!(replay(&sandbox, 0, true).await.unwrap(), "");
    assert_eq!(replay(&sandbox, 2, false).await.unwrap(), "e\ntwo\n");
    assert_fails(replay(&sandbox, 9, false).await, Reason::InvalidArgument);
    assert_eq!(sandbox.attach("job").output().await.unwrap().exit.code, 4);
}

#[tokio::test]
async fn a_repeated_id_follows_the_first_command_and_starts_nothing() {
    let sandbox = sandbox().await;
    let once = || sandbox.sh(Command::script("echo ran >>runs; echo $SRANDOM").id("once"));
    let (first, racing) = tokio::join!(once(), once());
    assert_eq!([racing, once().await], [first.as_str(); 2]);
    assert_eq!(sandbox.read_file("runs").await.unwrap(), b"ran\n");
    assert_fails(
        sandbox.exec(Command::script("true").id("once")).await,
        Reason::IdempotencyConflict,
    );
}

#[tokio::test]
async fn commands_are_listed_oldest_first_with_their_real_pids() {
    let sandbox = sandbox().await;
    let pid = sandbox.sh(Command::script("echo $$").id("z").env("SECRET", "gone")).await;
    let request =
        v1::ExecRequest { argv: vec!["cat".into()], tag: "mine".into(), ..<_>::default() };
    sandbox.spawn(Command::from(request).id("a").env("A", "b").keep_stdin_open()).await.unwrap();
    let [finished, running] = listed(&sandbox).await.try_into().unwrap();
    assert_eq!((finished.id.as_str(), finished.pid.to_string()), ("z", pid));
    assert!(finished.exit.is_some() && finished.env.is_empty());
    assert_eq!([&running.tag, &running.argv[0], &running.env["A"]], ["mine", "cat", "b"]);
    assert_eq!((running.directory.as_str(), running.exit), ("/home/user", None));
}
