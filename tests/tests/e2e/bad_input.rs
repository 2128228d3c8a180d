//! What callers send that they should not, and what they send that nobody else may see.

mod limits;
mod secrets;

use coppice_tests::Server;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

fn variable(server: &Server, name: &str) -> String {
    server.variables().into_iter().find(|it| it.0 == name).unwrap().1
}

/// Returns the whole response. The server may answer before it has read all of the request.
async fn http(address: &str, line: &str, headers: &[String], body: &[u8]) -> String {
    let mut socket = TcpStream::connect(address.trim_start_matches("http://")).await.unwrap();
    let headers: String = headers.iter().flat_map(|header| [header, "\r\n"]).collect();
    let head = format!(
        "{line} HTTP/1.1\r\nHost: here\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n",
        body.len()
    );
    let (request, mut response) = ([head.as_bytes(), body].concat(), Vec::new());
    let (mut from, mut to) = socket.split();
    let _ = tokio::join!(to.write_all(&request), from.read_to_end(&mut response));
    String::from_utf8_lossy(&response).into()
}
