//! A command's events as E2B's process service tells them.

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use coppice_proto::v1::{CommandEvent, Exit, Outcome, Output, command_event::Event};
use futures::Stream;
use serde_json::{Value, json};
use tonic::Streaming;

use super::{
    connect::{Code, Error, Result},
    frames,
};

pub fn keepalive() -> Value {
    json!({ "event": { "keepalive": {} } })
}

/// The frames for the events of the native call that `follow` makes.
pub fn translate(
    follow: impl Future<Output = Result<Streaming<CommandEvent>>>,
) -> impl Stream<Item = Result<Bytes>> {
    async_stream::try_stream! {
        let mut events = follow.await?;
        let (mut stdout, mut stderr) = ("stdout", "stderr");
        while let Some(CommandEvent { event }) = events.message().await? {
            let (name, Output { data, skipped, .. }) = match event {
                Some(Event::Started(started)) => {
                    if started.terminal {
                        (stdout, stderr) = ("pty", "pty");
                    }
                    yield frames::message(&json!({ "event": { "start": { "pid": started.pid } } }));
                    continue;
                }
                Some(Event::Stdout(output)) => (stdout, output),
                Some(Event::Stderr(output)) => (stderr, output),
                Some(Event::Exit(exit)) => {
                    let end = end(exit)?;
                    yield frames::message(&json!({ "event": { "end": end } }));
                    continue;
                }
                None => continue,
            };
            // The protocol has no way to mark a gap, and a silent one would mislead.
            if skipped > 0 {
                let notice = format!("[coppice: {skipped} bytes of {name} were dropped unread]\n");
                yield output(stderr, notice.as_bytes());
            }
            if !data.is_empty() {
                yield output(name, &data);
            }
        }
    }
}

/// Base64 needs no escaping, so the bulk of the traffic skips the JSON encoder.
fn output(stream: &str, data: &[u8]) -> Bytes {
    let data = BASE64_STANDARD.encode(data);
    frames::encoded(&format!(r#"{{"event":{{"data":{{"{stream}":"{data}"}}}}}}"#))
}

/// In the words of Go's `os.ProcessState`, which the CLI matches exactly.
fn end(exit: Exit) -> Result<Value> {
    let status = match exit.outcome() {
        Outcome::TimedOut => {
            return Err(Code::DEADLINE.error("the command timed out and was killed"));
        }
        Outcome::GuestStopped => return Err(Error::NotRunning { paused: false }),
        Outcome::OutOfMemory if exit.signal != 0 => "signal: killed (out of memory)".into(),
        _ => match exit.signal {
            0 => format!("exit status {}", exit.code),
            1 => "signal: hangup".into(),
            2 => "signal: interrupt".into(),
            6 => "signal: aborted".into(),
            9 => "signal: killed".into(),
            11 => "signal: segmentation fault".into(),
            13 => "signal: broken pipe".into(),
            15 => "signal: terminated".into(),
            other => format!("signal: signal {other}"),
        },
    };
    let exited = exit.signal == 0;
    let code = if exited { exit.code } else { -1 };
    let mut end = json!({ "exitCode": code, "exited": exited, "status": status });
    if code != 0 {
        end["error"] = status.into();
    }
    Ok(end)
}
