//! A command's stdin. Nothing is buffered: a write returns once the guest's kernel has the bytes.

use std::sync::Arc;

use coppice_proto::Reason;
use tokio::io::Interest;

use super::{command::Command, stdio::Pipe};
use crate::errors::invalid;

#[derive(Default)]
pub struct Input {
    pub pipe: Option<Arc<Pipe>>,
    taken: u64,
}

impl Input {
    /// Returns how much the command has been given in all. A cancelled write counts what it gave.
    pub async fn write(
        &mut self,
        command: &Command,
        offset: Option<u64>,
        data: &[u8],
        close: bool,
    ) -> tonic::Result<u64> {
        let offset = offset.unwrap_or(self.taken);
        let repeated = self.taken.checked_sub(offset).ok_or_else(|| {
            invalid(format!("offset {offset} is past the {} bytes of input so far", self.taken))
        })?;
        if close && command.has_terminal {
            return Err(
                Reason::GuestRefused.error("a terminal's input cannot be closed; send Ctrl-D")
            );
        }
        let mut rest = data.get(repeated as usize..).unwrap_or_default();
        while !rest.is_empty() {
            let Some(written) = self.write_some(command, rest).await else {
                self.pipe = None;
                return Err(
                    Reason::GuestRefused.error(format!("command {}'s stdin is closed", command.id))
                );
            };
            self.taken += written as u64;
            rest = &rest[written..];
        }
        if close {
            self.pipe = None;
        }
        Ok(self.taken)
    }

    async fn write_some(&self, command: &Command, data: &[u8]) -> Option<usize> {
        let pipe = self.pipe.as_ref()?;
        let write = pipe.async_io(Interest::WRITABLE, |pipe| Ok(nix::unistd::write(pipe, data)?));
        // A process that was left behind may hold the pipe and never read it.
        tokio::select! {
            biased;
            _ = command.wait_for(|state| state.exit) => None,
            written = write => written.ok(),
        }
    }
}
