//! The guest's name server, and what the node knows about which names have which addresses.

mod directory;
mod recent;
mod resolver;
pub mod server;
mod upstream;

use std::io;

pub use directory::Directory;
pub use resolver::Resolver;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub const PORT: u16 = 53;
/// The largest message over UDP that no common path fragments.
const MAX_DATAGRAM_BYTES: u16 = 1232;

async fn read_message(stream: &mut TcpStream, limit: u16) -> io::Result<Vec<u8>> {
    let length = stream.read_u16().await?;
    if length > limit {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}
