//! QEMU's control protocol: one JSON object a line.

use std::io;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::error::{Error, Result};

const MAX_LINE_BYTES: usize = 64 << 10;

pub struct Qmp {
    stream: BufReader<UnixStream>,
    /// Kept here, so that a cancelled read loses nothing.
    line: Vec<u8>,
    last_id: u64,
    running: bool,
    shut_down_by_guest: bool,
}

impl Qmp {
    pub async fn open(stream: UnixStream) -> Result<Self> {
        let stream = BufReader::new(stream);
        let mut qmp = Self {
            stream,
            line: Vec::new(),
            last_id: 0,
            running: false,
            shut_down_by_guest: false,
        };
        qmp.call("qmp_capabilities", json!({})).await?;
        Ok(qmp)
    }

    pub async fn call(&mut self, command: &str, arguments: Value) -> Result<Value> {
        self.last_id += 1;
        let request = json!({ "execute": command, "arguments": arguments, "id": self.last_id });
        self.stream.write_all(request.to_string().as_bytes()).await.map_err(Error::Connection)?;
        loop {
            let mut message = self.receive().await.map_err(Error::Connection)?;
            if message["id"] != self.last_id {
                continue;
            }
            return match message.get_mut("return") {
                Some(value) => Ok(value.take()),
                None => Err(Error::Refused {
                    request: command.into(),
                    reason: message["error"]["desc"].to_string(),
                }),
            };
        }
    }

    pub async fn until_running(&mut self) -> Result<()> {
        while !self.running {
            self.receive().await.map_err(Error::Connection)?;
        }
        Ok(())
    }

    /// Reads the last events of a process that has ended.
    pub async fn shut_down_by_guest(&mut self) -> bool {
        while self.receive().await.is_ok() {}
        self.shut_down_by_guest
    }

    async fn receive(&mut self) -> io::Result<Value> {
        let room = (MAX_LINE_BYTES - self.line.len()) as u64;
        (&mut self.stream).take(room).read_until(b'\n', &mut self.line).await?;
        if !self.line.ends_with(b"\n") {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let message: Value = serde_json::from_slice(&std::mem::take(&mut self.line))?;
        match message["event"].as_str() {
            Some("RESUME") => self.running = true,
            Some("STOP") => self.running = false,
            Some("SHUTDOWN") => self.shut_down_by_guest = message["data"]["guest"] == true,
            _ => {}
        }
        Ok(message)
    }
}
