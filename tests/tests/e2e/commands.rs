//! Commands act like `docker exec`, and belong to their sandbox.

mod durability;
mod figures;
pub mod heavy;
mod monitor;
mod trees;

use coppice_client::{Command, Event, Execution, Reason, v1};
use coppice_tests::{SandboxExt, assert_fails, sandbox};

/// Reads until stdout has shown `text`, and returns all that it read.
pub async fn read_until(execution: &mut Execution, text: &str) -> String {
    let mut seen = String::new();
    while !seen.contains(text) {
        match execution.next().await.unwrap() {
            Event::Stdout(output) => seen += &String::from_utf8_lossy(&output.data),
            other => panic!("{other:?} came before {text:?}, after {seen:?}"),
        }
    }
    seen
}

fn ending(exit: v1::Exit) -> (v1::Outcome, i32, i32) {
    (exit.outcome(), exit.code, exit.signal)
}

#[tokio::test]
async fn a_command_gives_back_its_raw_bytes_and_how_it_ended() {
    let sandbox = sandbox().await;
    let output = sandbox.exec(r"printf '\0\377'; echo oops >/dev/stderr; exit 3").await.unwrap();
    assert_eq!((&output.stdout[..], &output.stderr[..]), (&b"\0\xff"[..], &b"oops\n"[..]));
    assert_eq!(ending(output.exit), (v1::Outcome::Exited, 3, 0));
    assert_eq!(sandbox.sh(Command::argv(["echo", "$HOME; *"])).await, "$HOME; *");
    for (name, number) in [("PIPE", 13), ("40", 40)] {
        let exit = sandbox.exec(format!("kill -{name} $$")).await.unwrap().exit;
        assert_eq!(ending(exit), (v1::Outcome::Signalled, 128 + number, number));
    }
    for (program, code) in [("no-such-program", 127), ("/etc/passwd", 126), ("/tmp", 126)] {
        let output = sandbox.exec(Command::argv([program])).await.unwrap();
        assert_eq!(ending(output.exit), (v1::Outcome::Exited, code, 0));
        assert!(output.stderr_text().contains(program));
    }
}

#[tokio::test]
async fn a_command_runs_as_its_user_in_its_directory_with_its_variables() {
    let sandbox = sandbox().await;
    let script = || Command::script("echo $UID $USER $HOME $PWD $WORD");
    assert_eq!(sandbox.sh(script()).await, "1000 user /home/user /home/user");
    assert_eq!(
        sandbox.sh(script().user("root").env("WORD", "a=b")).await,
        "0 root /root /root a=b"
    );
    assert_eq!(sandbox.sh(script().user("nobody")).await, "65534 nobody /nonexistent /");
    assert_eq!(sandbox.sh(script().directory("~/..")).await, "1000 user /home/user /home");
    assert_eq!(sandbox.sh(Command::argv(["id", "-G"]).user("77:88")).await, "88");
    let id = sandbox.id();
    let names = "echo $COPPICE_SANDBOX_ID $E2B_SANDBOX_ID $E2B_SANDBOX $HOSTNAME $(</etc/hostname)";
    assert_eq!(sandbox.sh(names).await, format!("{id} {id} true {id} {id}"));
    assert!(sandbox.sh(format!("getent hosts localhost {id}")).await.ends_with(id));
    assert_eq!(sandbox.sh(Command::argv(["ls", "/proc/self/fd"])).await, "0\n1\n2\n3");
}

#[tokio::test]
async fn a_command_that_makes_no_sense_is_refused_by_name() {
    let sandbox = sandbox().await;
    let script = || Command::script("true").id("refused");
    assert!(
        assert_fails(sandbox.exec(script().user("zed")).await, Reason::UserNotFound)
            .contains("zed")
    );
    for command in [
        Command::script(""),
        Command::script("a\0b"),
        Command::script("#".repeat(128 << 10)),
        script().directory("/missing"),
        script().env("A=B", "c"),
        script().terminal(0, 24),
        script().id("x".repeat(129)),
    ] {
        assert_fails(sandbox.exec(command).await, Reason::InvalidArgument);
    }
    assert_fails(sandbox.attach("refused").output().await, Reason::CommandNotFound);
    assert_fails(sandbox.signal("refused", 0).await, Reason::CommandNotFound);
    sandbox.sh(script()).await;
    assert_fails(sandbox.signal("refused", 65).await, Reason::InvalidArgument);
}

#[tokio::test]
async fn input_goes_by_offset_so_a_repeat_adds_nothing() {
    let sandbox = sandbox().await;
    assert_eq!(sandbox.sh(Command::argv(["cat"])).await, "");
    assert_eq!(sandbox.sh(Command::argv(["wc", "-c"]).stdin(vec![0; 200_000])).await, "200000");
    let cat = sandbox.spawn(Command::argv(["cat"]).id("cat").stdin("ab").keep_stdin_open()).await;
    let write = async |offset, data: &'static str, close| {
        let (sandbox_id, command_id) = (sandbox.id().into(), "cat".into());
        let request =
            v1::WriteStdinRequest { sandbox_id, command_id, offset, data: data.into(), close };
        let reply = sandbox.client().raw().commands().write_stdin(request).await;
        reply.map(|reply| reply.get_ref().offset)
    };
    assert_eq!(write(Some(1), "bcd", false).await.unwrap(), 4);
    assert_fails(write(Some(5), "f", false).await, Reason::InvalidArgument);
    assert_eq!(write(None, "e", true).await.unwrap(), 5);
    assert_eq!(cat.unwrap().output().await.unwrap().stdout, "abcde");
    assert_eq!(write(Some(4), "e", true).await.unwrap(), 5);
    assert_fails(write(None, "f", false).await, Reason::GuestRefused);
}

#[tokio::test]
async fn a_terminal_has_a_size_takes_keys_and_interrupts() {
    let sandbox = sandbox().await;
    let script = "stty size >/dev/tty; read -r word; stty size >&2; echo got-$word; exec cat";
    let mut shell =
        sandbox.spawn(Command::script(script).id("shell").terminal(80, 24)).await.unwrap();
    read_until(&mut shell, "24 80\r\n").await;
    let resize = v1::ResizeRequest {
        sandbox_id: sandbox.id().into(),
        command_id: "shell".into(),
        size: Some(v1::TerminalSize { columns: 100, rows: 30 }),
    };
    let mut commands = sandbox.client().raw().commands();
    commands.resize(resize.clone()).await.unwrap();
    let mut keys = shell.stdin();
    keys.write("key\r").await.unwrap();
    assert!(read_until(&mut shell, "got-key").await.contains("30 100"));
    keys.write("\x03").await.unwrap();
    assert_eq!(ending(shell.output().await.unwrap().exit), (v1::Outcome::Signalled, 130, 2));
    assert_fails(commands.resize(resize).await, Reason::GuestRefused);
    let counted = sandbox.sh(Command::argv(["seq", "3000"]).terminal(80, 24)).await;
    assert!(counted.lines().map(str::trim).eq((1..=3000).map(|number| number.to_string())));
}
