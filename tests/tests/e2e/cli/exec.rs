use coppice_client::Command;
use coppice_tests::{SandboxExt, sandbox};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;
use tokio::io::AsyncReadExt;

use super::{Cli, assert_says, text};
use crate::client::unreliable_proxy;

fn noise(length: usize) -> Vec<u8> {
    (0..length as u32).map(|index| (index.wrapping_mul(2_654_435_761) >> 24) as u8).collect()
}

#[tokio::test]
async fn exec_passes_on_arguments_settings_and_the_exit_code() {
    let sandbox = sandbox().await;
    let (cli, id) = (Cli::of(&sandbox.tenant).with("MINE", "from here"), sandbox.id());
    let echoed = cli.ok(&["exec", id, "echo", "$HOME", "-u", "--help", "--", "a  b"]).await;
    assert_eq!(echoed, "$HOME -u --help -- a  b");
    let script = r#"echo "$USER $PWD $A $MINE""#;
    let flags = ["exec", "-u", "root", "-w", "/tmp", "-e", "A=b=c", "-e", "MINE", id, "-c", script];
    assert_eq!(cli.ok(&flags).await, "root /tmp b=c from here");

    let output = cli.run(&["exec", id, "-c", "cat; echo out; echo err >&2; exit 7"], b"no").await;
    assert_eq!(output.status.code(), Some(7));
    assert_eq!([text(&output.stdout), text(&output.stderr)], ["out\n", "err\n"]);
    assert_says(&cli.fails(127, &["exec", id, "no-such-program"]).await, &["no-such-program"]);
    let late = cli.fails(137, &["exec", "--timeout", "200ms", id, "sleep", "600"]).await;
    assert_says(&late, &["timed out"]);
    assert_says(&cli.fails(125, &["exec", "nothing", "true"]).await, &["SANDBOX_NOT_FOUND"]);
}

#[tokio::test]
async fn a_detached_command_is_listed_read_followed_and_signalled() {
    let sandbox = sandbox().await;
    let (cli, id) = (Cli::of(&sandbox.tenant), sandbox.id());
    let script = "trap 'echo last; exit 3' TERM; echo first; while :; do sleep 0.1; done";
    let command = &cli.ok(&["exec", "-d", "-e", "TOKEN=secret", id, "-c", script]).await;
    let (mut follower, mut lines) = cli.follow(&["logs", "-f", id, command]);
    assert_eq!(lines.next_line().await.unwrap().unwrap(), "first");
    assert_eq!(cli.ok(&["logs", id]).await, "first");
    assert_says(&cli.ok(&["ps", id]).await, &[command, "running", "echo first"]);
    assert!(!cli.json(&["ps", id]).await.to_string().contains("secret"));

    cli.ok(&["kill", "-s", "term", id, command]).await;
    assert_eq!(lines.next_line().await.unwrap().unwrap(), "last");
    assert!(follower.wait().await.unwrap().success());
    assert_says(&cli.ok(&["ps", id]).await, &["exited 3"]);
    assert_says(&cli.fails(1, &["logs", id, "nothing"]).await, &["COMMAND_NOT_FOUND"]);

    let capped = ["exec", "--head", "2", "--tail", "5", id, "seq", "1000"];
    assert_eq!(cli.ok(&capped).await, "1\n1000");
    let events = cli.fails(4, &["exec", "--json", id, "-c", "printf 木; exit 4"]).await;
    let events: Vec<Value> = events.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    assert_eq!(events[0]["stdout"], "木");
    assert_eq!([&events[1]["exit"]["code"], &events[1]["exit"]["stdout_bytes"]], [4, 3]);
    let refusal = cli.fails(125, &["exec", "--json", "-u", "nobody-here", id, "true"]).await;
    assert_says(&refusal, &[r#""reason":"USER_NOT_FOUND""#, r#""started":false"#]);
}

#[tokio::test]
async fn input_that_the_command_leaves_unread_is_no_error() {
    let sandbox = sandbox().await;
    let input = noise(5 << 20);
    let head = ["exec", "-i", sandbox.id(), "head", "-c", "1000"];
    let output = Cli::of(&sandbox.tenant).run(&head, &input).await;
    assert_eq!((output.status.code(), text(&output.stderr)), (Some(0), String::new()));
    assert_eq!(output.stdout, input[..1000]);

    // The library takes more input than fits in one request.
    assert_eq!(sandbox.sh(Command::script("wc -c").stdin(input.clone())).await, "5242880");
    assert_eq!(sandbox.sh(Command::script("echo done").stdin(input)).await, "done");
}

#[tokio::test]
async fn ctrl_c_and_a_closed_pipe_quietly_end_the_whole_command() {
    let sandbox = sandbox().await;
    let cli = Cli::of(&sandbox.tenant);
    for (script, interrupt, code) in [("echo; wait", true, 130), ("yes", false, 141)] {
        let script = format!("sleep 600 & {script}");
        let mut process =
            cli.command(&["exec", "-i", sandbox.id(), "-c", &script]).spawn().unwrap();
        let _open = process.stdin.take();
        process.stdout.as_mut().unwrap().read_u8().await.unwrap();
        if interrupt {
            kill(Pid::from_raw(process.id().unwrap() as i32), Signal::SIGINT).unwrap();
        } else {
            process.stdout = None;
        }
        let output = process.wait_with_output().await.unwrap();
        assert_eq!((output.status.code(), text(&output.stderr)), (Some(code), String::new()));
        assert_eq!(
            sandbox.sh("ps -eo stat,comm | grep -E '^[^Z].* (sleep|yes)$' || true").await,
            ""
        );
    }
}

#[tokio::test]
async fn dropped_connections_lose_and_repeat_nothing() {
    let sandbox = sandbox().await;
    // The first cut falls in the reply to `Exec`.
    let (url, connections) = unreliable_proxy(|nth| if nth == 0 { 100 } else { 600_000 }).await;
    let cli = Cli::of(&sandbox.tenant).with("COPPICE_URL", &url);
    let input = noise(2 << 20);
    let script = "echo once >> runs; tee copy; echo end >&2";
    let output = cli.run(&["exec", "-i", sandbox.id(), "-c", script], &input).await;
    assert_eq!((output.status.code(), text(&output.stderr)), (Some(0), "end\n".into()));
    assert!(output.stdout == input, "{} bytes came back changed", output.stdout.len());
    assert_eq!(sandbox.sh("cat runs").await, "once");
    assert!(connections() > 3);
}

mod heavy {
    use coppice_tests::eventually;

    use super::*;

    #[tokio::test]
    async fn output_that_a_stalled_reader_missed_is_a_failure() {
        let sandbox = sandbox().await;
        let flood = ["exec", sandbox.id(), "-c", "head -c 48M /dev/zero; touch done"];
        let unread = Cli::of(&sandbox.tenant).command(&flood).spawn().unwrap();
        eventually("the command is done", async || sandbox.read_file("done").await.is_ok()).await;
        let output = unread.wait_with_output().await.unwrap();
        assert_eq!(output.status.code(), Some(125));
        assert_says(&text(&output.stderr), &["bytes of stdout were dropped"]);
    }
}
