//! The unary calls of `filesystem.Filesystem`, on the native `Files`.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use coppice_proto::v1::{FileInfo, ListFilesRequest, MoveRequest, PathRequest};
use http::header;
use serde::Deserialize;
use serde_json::json;

use super::{
    connect::{Call, Code, Reply, Result, Unary},
    entry::entry,
};

/// A listing is one message, so it has to be held whole.
const MAX_LISTING_BYTES: usize = 64 << 20;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Path {
    path: String,
}

impl Path {
    fn native(self, call: &Call) -> PathRequest {
        PathRequest { sandbox_id: call.guest.id(), path: self.path, user: call.user.clone() }
    }
}

fn described(reply: tonic::Result<tonic::Response<FileInfo>>) -> Reply {
    Ok(Json(json!({ "entry": entry(reply?.get_ref()) })))
}

pub async fn stat(call: Call, Unary(path): Unary<Path>) -> Reply {
    described(call.guest.files().stat(path.native(&call)).await)
}

pub async fn make_directory(call: Call, Unary(path): Unary<Path>) -> Reply {
    described(call.guest.files().make_directory(path.native(&call)).await)
}

pub async fn remove(call: Call, Unary(path): Unary<Path>) -> Reply {
    call.guest.files().remove(path.native(&call)).await?;
    Ok(Json(json!({})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Move {
    source: String,
    destination: String,
}

pub async fn rename(Call { guest, user, .. }: Call, Unary(paths): Unary<Move>) -> Reply {
    let Move { source, destination } = paths;
    let request = MoveRequest { sandbox_id: guest.id(), source, destination, user };
    described(guest.files().r#move(request).await)
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct List {
    path: String,
    depth: u32,
}

pub async fn list(Call { guest, user, .. }: Call, Unary(list): Unary<List>) -> Result<Response> {
    let request =
        ListFilesRequest { sandbox_id: guest.id(), path: list.path, user, depth: list.depth };
    let mut batches = guest.files().list(request).await?.into_inner();
    let (mut json, mut separator) = (String::from(r#"{"entries":["#), "");
    while let Some(batch) = batches.message().await? {
        for info in &batch.entries {
            json.extend([separator, &entry(info).to_string()]);
            separator = ",";
            if json.len() > MAX_LISTING_BYTES {
                let message =
                    format!("the listing is over {MAX_LISTING_BYTES} bytes; lower `depth`");
                return Err(Code::REFUSED.error(message));
            }
        }
    }
    Ok(([(header::CONTENT_TYPE, "application/json")], json + "]}").into_response())
}
