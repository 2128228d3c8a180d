//! Directory watches, streamed or polled. Both kinds are the native watch.

use axum::{Json, response::Response};
use coppice_proto::v1::{
    CreateWatchRequest, FileChange, FileEvent, ReadWatchRequest, RemoveWatchRequest, SandboxRef,
    SandboxState, sandboxes_client::SandboxesClient,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Guest,
    connect::{Call, Code, Reply, Result, Unary, only},
    entry::entry,
    frames::{self, Messages},
};
use crate::wire::without_nulls;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct NewWatch {
    path: String,
    recursive: bool,
    include_entry: bool,
    /// Lifts a restriction that Coppice does not have.
    #[serde(rename = "allowNetworkMounts")]
    _allow_network_mounts: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Watcher {
    watcher_id: String,
}

pub async fn create(Call { guest, user, .. }: Call, Unary(new): Unary<NewWatch>) -> Reply {
    Ok(Json(json!({ "watcherId": start(&guest, user, new).await? })))
}

pub async fn read(Call { guest, .. }: Call, Unary(watcher): Unary<Watcher>) -> Reply {
    Ok(Json(json!({ "events": changes(&guest, watcher.watcher_id, false).await? })))
}

pub async fn remove(Call { guest, .. }: Call, Unary(watcher): Unary<Watcher>) -> Reply {
    stop(&guest, watcher.watcher_id).await?;
    Ok(Json(json!({})))
}

pub async fn follow(call: Call, messages: Messages) -> Response {
    let (guest, user) = (call.guest.clone(), call.user.clone());
    let replies = async_stream::try_stream! {
        let id = start(&guest, user, only(messages).await?).await?;
        let _watch = Streamed { guest: guest.clone(), id: id.clone() };
        yield frames::message(&json!({ "start": {} }));
        loop {
            for change in changes(&guest, id.clone(), true).await? {
                yield frames::message(&json!({ "filesystem": change }));
            }
        }
    };
    call.stream(replies, json!({ "keepalive": {} })).await
}

/// A watch that ends with its stream.
struct Streamed {
    guest: Guest,
    id: String,
}

impl Drop for Streamed {
    fn drop(&mut self) {
        let (guest, id) = (self.guest.clone(), std::mem::take(&mut self.id));
        tokio::spawn(async move {
            // Removing it from a paused sandbox could wake that.
            let mut sandboxes = SandboxesClient::new(guest.link.clone());
            let sandbox = sandboxes.get(SandboxRef { sandbox_id: guest.id() }).await;
            if sandbox.is_ok_and(|sandbox| sandbox.get_ref().state() == SandboxState::Running) {
                let _ = stop(&guest, id).await;
            }
        });
    }
}

async fn start(guest: &Guest, user: String, new: NewWatch) -> Result<String> {
    let NewWatch { path, recursive, include_entry: with_info, .. } = new;
    let request = CreateWatchRequest { sandbox_id: guest.id(), path, user, recursive, with_info };
    Ok(guest.files().create_watch(request).await?.into_inner().id)
}

async fn stop(guest: &Guest, watch_id: String) -> Result<()> {
    guest.files().remove_watch(RemoveWatchRequest { sandbox_id: guest.id(), watch_id }).await?;
    Ok(())
}

async fn changes(guest: &Guest, watch_id: String, wait: bool) -> Result<Vec<Value>> {
    let request = ReadWatchRequest { sandbox_id: guest.id(), watch_id, wait };
    let read = guest.files().read_watch(request).await?.into_inner();
    if read.overflowed {
        return Err(Code::DATA_LOSS.error("changes were dropped because too many went unread"));
    }
    Ok(read.events.iter().map(event).collect())
}

fn event(event: &FileEvent) -> Value {
    let kind = match event.change() {
        FileChange::Created => "EVENT_TYPE_CREATE",
        FileChange::Written => "EVENT_TYPE_WRITE",
        FileChange::Removed => "EVENT_TYPE_REMOVE",
        FileChange::Renamed => "EVENT_TYPE_RENAME",
        FileChange::Attributes => "EVENT_TYPE_CHMOD",
        FileChange::Unspecified => "EVENT_TYPE_UNSPECIFIED",
    };
    without_nulls(
        json!({ "name": event.name, "type": kind, "entry": event.info.as_ref().map(entry) }),
    )
}
