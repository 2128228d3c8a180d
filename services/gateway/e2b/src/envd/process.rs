//! `process.Process`, on the native `Commands`.

use axum::{Json, response::Response};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use coppice_proto::{
    CHUNK_BYTES, Reason, time,
    v1::{
        AttachRequest, Command, ExecRequest, KillRequest, ListCommandsRequest, ResizeRequest,
        TerminalSize, WriteStdinRequest,
    },
};
use futures::stream;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};
use tonic::Status;

use super::{
    Guest,
    connect::{Call, Code, Error, Reply, Result, Unary, only},
    events,
    frames::{self, Messages},
};
use crate::wire::{Strings, non_empty, without_nulls};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Start {
    process: Program,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Program {
    cmd: String,
    args: Vec<String>,
    envs: Strings,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Size {
    cols: u32,
    rows: u32,
}

impl From<Pty> for TerminalSize {
    fn from(Pty { size }: Pty) -> Self {
        // The CLI passes on its own terminal's size, which is zero where nobody has set one.
        let or = |given, usual| if given == 0 { usual } else { given };
        Self { columns: or(size.cols, 80), rows: or(size.rows, 24) }
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selected {
    process: Selector,
}

pub async fn start(mut call: Call, messages: Messages) -> Response {
    // The guest keeps the time, so the command is killed whether or not a client is attached.
    let (guest, user, timeout) = (call.guest.clone(), call.user.clone(), call.timeout.take());
    let exec = async move {
        let Start { process, pty, tag, stdin } = only(messages).await?;
        let request = ExecRequest {
            sandbox_id: guest.id(),
            argv: [process.cmd].into_iter().chain(process.args).collect(),
            user,
            directory: process.cwd.unwrap_or_default(),
            env: guest.variables().into_iter().chain(process.envs).collect(),
            timeout: timeout.map(time::span),
            keep_stdin_open: stdin.unwrap_or(true),
            terminal: pty.map(Into::into),
            tag: tag.unwrap_or_default(),
            ..Default::default()
        };
        let events = guest.commands().exec(request).await;
        Ok(events.map_err(recode(Reason::FileNotFound, Code::INVALID))?.into_inner())
    };
    call.stream(events::translate(exec), events::keepalive()).await
}

/// Follows a running or finished command, beginning with the output that nobody has read.
pub async fn connect(call: Call, messages: Messages) -> Response {
    let guest = call.guest.clone();
    let attach = async move {
        let Selected { process } = only(messages).await?;
        let request = AttachRequest {
            sandbox_id: guest.id(),
            command_id: find(&guest, &process).await?.id,
            unread_only: true,
            ..Default::default()
        };
        Ok(guest.commands().attach(request).await?.into_inner())
    };
    call.stream(events::translate(attach), events::keepalive()).await
}

pub async fn list(Call { guest, .. }: Call, _: Unary<IgnoredAny>) -> Reply {
    let added = guest.variables();
    let running = commands(&guest).await?.into_iter().filter(|command| command.exit.is_none());
    let processes = running.map(|mut command| {
        command.env.retain(|name, _| !added.contains_key(name));
        let config = json!({
            "cmd": command.argv.first(),
            "args": command.argv.get(1..),
            "envs": command.env,
            "cwd": non_empty(&command.directory),
        });
        let tag = non_empty(&command.tag);
        without_nulls(json!({ "pid": command.pid, "tag": tag, "config": without_nulls(config) }))
    });
    Ok(Json(json!({ "processes": processes.collect::<Value>() })))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Update {
    process: Selector,
    pty: Option<Pty>,
}

pub async fn update(Call { guest, .. }: Call, Unary(update): Unary<Update>) -> Reply {
    let command_id = find_running(&guest, &update.process).await?;
    if let Some(pty) = update.pty {
        let request = ResizeRequest { sandbox_id: guest.id(), command_id, size: Some(pty.into()) };
        guest.commands().resize(request).await?;
    }
    Ok(Json(json!({})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendSignal {
    process: Selector,
    signal: Value,
}

pub async fn send_signal(Call { guest, .. }: Call, Unary(send): Unary<SendSignal>) -> Reply {
    let signal = match send.signal {
        // The native zero is the SIGKILL that waits for the whole tree to be gone.
        signal if signal == "SIGNAL_SIGKILL" || signal == 9 => 0,
        signal if signal == "SIGNAL_SIGTERM" || signal == 15 => 15,
        signal => return Err(Code::INVALID.error(format!("{signal} is not SIGKILL or SIGTERM"))),
    };
    let command_id = find_running(&guest, &send.process).await?;
    guest.commands().kill(KillRequest { sandbox_id: guest.id(), command_id, signal }).await?;
    Ok(Json(json!({})))
}

/// In base64. The command, not the sender, decides whether it is a terminal that gets it.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendInput {
    process: Selector,
    input: Input,
}

pub async fn send_input(Call { guest, .. }: Call, Unary(send): Unary<SendInput>) -> Reply {
    write_input(&guest, &find_running(&guest, &send.process).await?, send.input).await?;
    Ok(Json(json!({})))
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InputEvent {
    Start(Selected),
    Data { input: Input },
    Keepalive(IgnoredAny),
}

pub async fn stream_input(call: Call, mut messages: Messages) -> Response {
    let guest = call.guest.clone();
    let feed = async move {
        let mut command_id = None;
        while let Some(event) = messages.next().await? {
            match (event, &command_id) {
                (InputEvent::Start(start), _) => {
                    command_id = Some(find_running(&guest, &start.process).await?)
                }
                (InputEvent::Data { input }, Some(id)) => write_input(&guest, id, input).await?,
                (InputEvent::Data { .. }, None) => {
                    return Err(Code::INVALID.error("`start` must come before `data`"));
                }
                (InputEvent::Keepalive(_), _) => {}
            }
        }
        Ok(frames::encoded("{}"))
    };
    call.stream(stream::once(feed), json!({})).await
}

pub async fn close_stdin(Call { guest, .. }: Call, Unary(close): Unary<Selected>) -> Reply {
    write(&guest, &find_running(&guest, &close.process).await?, Bytes::new(), true).await?;
    Ok(Json(json!({})))
}

async fn write_input(guest: &Guest, command_id: &str, input: Input) -> Result<()> {
    let (Input::Stdin(text) | Input::Pty(text)) = input;
    let data = BASE64_STANDARD.decode(text);
    let data = Bytes::from(data.map_err(|error| Code::INVALID.error(format!("`input`: {error}")))?);
    for chunk in data.chunks(CHUNK_BYTES) {
        write(guest, command_id, data.slice_ref(chunk), false).await?;
    }
    Ok(())
}

async fn write(guest: &Guest, command_id: &str, data: Bytes, close: bool) -> Result<()> {
    let (sandbox_id, command_id) = (guest.id(), command_id.into());
    let request = WriteStdinRequest { sandbox_id, command_id, offset: None, data, close };
    let written = guest.commands().write_stdin(request).await;
    written.map(drop).map_err(recode(Reason::GuestRefused, Code::REFUSED))
}

async fn commands(guest: &Guest) -> Result<Vec<Command>> {
    let request = ListCommandsRequest { sandbox_id: guest.id() };
    Ok(guest.commands().list(request).await?.into_inner().commands)
}

/// Pids and tags get reused, so a running command beats a finished one, and a newer an older.
async fn find(guest: &Guest, selector: &Selector) -> Result<Command> {
    let matching = commands(guest).await?.into_iter().filter(|command| match selector {
        Selector::Pid(pid) => command.pid == *pid,
        Selector::Tag(tag) => non_empty(&command.tag) == Some(tag),
    });
    matching.max_by_key(|command| command.exit.is_none()).ok_or_else(|| selector.not_found())
}

async fn find_running(guest: &Guest, selector: &Selector) -> Result<String> {
    let command = find(guest, selector).await?;
    command.exit.is_none().then_some(command.id).ok_or_else(|| selector.not_found())
}

impl Selector {
    fn not_found(&self) -> Error {
        Code::NOT_FOUND.error(match self {
            Self::Pid(pid) => format!("process with pid {pid} not found"),
            Self::Tag(tag) => format!("process with tag {tag} not found"),
        })
    }
}

/// For the calls where E2B gives one reason another code than usual.
fn recode(reason: Reason, code: Code) -> impl Fn(Status) -> Error {
    move |error| match Reason::of(&error) {
        Some(given) if given == reason => code.error(error.message()),
        _ => error.into(),
    }
}
