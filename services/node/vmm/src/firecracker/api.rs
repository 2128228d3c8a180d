//! Sends `firecracker-rs-sdk`'s requests over one connection that lasts as long as the process.

use std::io;

use firecracker_rs_sdk::events::RequestTrait;
use firecracker_rs_sdk::models::InternalError;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::error::{Context, Error, Result};

const MAX_RESPONSE_BYTES: usize = 64 << 10;

pub struct Api {
    stream: UnixStream,
    received: Vec<u8>,
    /// More than one after a cancelled call.
    unanswered: usize,
}

/// A request that the SDK's models cannot express.
pub struct Put(pub &'static str, pub serde_json::Value);

impl RequestTrait for Put {
    type Payload = serde_json::Value;

    fn method(&self) -> &'static str {
        "PUT"
    }

    fn path(&self) -> String {
        self.0.into()
    }

    fn payload(&self) -> &Self::Payload {
        &self.1
    }
}

struct Response {
    success: bool,
    body: Vec<u8>,
}

impl Api {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, received: Vec::new(), unanswered: 0 }
    }

    pub async fn call(&mut self, request: impl RequestTrait + Send) -> Result<()> {
        let name = format!("{} {}", request.method(), request.path());
        let bytes = request.encode().map_err(io::Error::other).context("encode a request")?;
        let response = self.exchange(&bytes).await.map_err(Error::Connection)?;
        if response.success {
            return Ok(());
        }
        let reason = serde_json::from_slice::<InternalError>(&response.body)
            .map_or_else(|_| String::from_utf8_lossy(&response.body).into(), |e| e.fault_message);
        Err(Error::Refused { request: name, reason })
    }

    async fn exchange(&mut self, request: &[u8]) -> io::Result<Response> {
        self.stream.write_all(request).await?;
        self.unanswered += 1;
        loop {
            if let Some(response) = take_response(&mut self.received)? {
                self.unanswered -= 1;
                if self.unanswered == 0 {
                    return Ok(response);
                }
            } else if self.received.len() > MAX_RESPONSE_BYTES {
                return Err(io::Error::other("the response is too long"));
            } else {
                self.received.reserve(512);
                if self.stream.read_buf(&mut self.received).await? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
        }
    }
}

/// The SDK's own decoder panics on a response that is malformed or has not fully arrived.
fn take_response(received: &mut Vec<u8>) -> io::Result<Option<Response>> {
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut head = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(start) = head.parse(received).map_err(io::Error::other)? else {
        return Ok(None);
    };
    let length = match head.headers.iter().find(|h| h.name.eq_ignore_ascii_case("content-length")) {
        Some(header) => String::from_utf8_lossy(header.value).parse().map_err(io::Error::other)?,
        None => 0,
    };
    if received.len() - start < length {
        return Ok(None);
    }
    let success = matches!(head.code, Some(200..300));
    Ok(Some(Response { success, body: received.drain(..start + length).skip(start).collect() }))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use firecracker_rs_sdk::events::PatchVm;
    use firecracker_rs_sdk::models::VM_STATE_PAUSED;

    use super::*;

    #[tokio::test]
    async fn a_call_after_a_cancelled_one_gets_its_own_answer() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        ours.writable().await.unwrap();
        let mut api = Api::new(ours);
        theirs.write_all(b"HTTP/1.0 204 \r\nServer: Fire").await.unwrap();
        let call = api.call(PatchVm(&VM_STATE_PAUSED));
        assert!(tokio::time::timeout(Duration::from_millis(10), call).await.is_err());

        let rest =
            "cracker\r\n\r\nHTTP/1.0 400 \r\nContent-Length: 22\r\n\r\n{\"fault_message\":\"no\"}";
        theirs.write_all(rest.as_bytes()).await.unwrap();
        let error = api.call(PatchVm(&VM_STATE_PAUSED)).await.unwrap_err();
        assert_eq!(error.to_string(), "the hypervisor refused PATCH /vm: no");
    }
}
