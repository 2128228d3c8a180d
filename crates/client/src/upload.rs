//! Turns a reader into the request stream of a call, in flat memory.

use std::{future, sync::Arc};

use bytes::Bytes;
use coppice_proto::CHUNK_BYTES;
use futures::stream::{self, BoxStream};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::{Mutex, mpsc},
};

use crate::{Client, Raw, Result, retry::Repeat};

/// `message` is given each chunk and whether it is the last. There is always at least one.
pub(crate) async fn send<Message, Reply, Call>(
    client: &Client,
    mut reader: impl AsyncRead + Unpin,
    mut message: impl FnMut(Bytes, bool) -> Message,
    call: impl Fn(Raw, BoxStream<'static, Message>) -> Call,
) -> Result<Reply>
where
    Message: Send + 'static,
    Call: Future<Output = tonic::Result<tonic::Response<Reply>>>,
{
    let (sender, receiver) = mpsc::channel(2);
    // An attempt that finds no gateway takes no message, so the next one can have them all.
    let receiver = Arc::new(Mutex::new(receiver));
    let messages = || {
        stream::unfold(Some(receiver.clone()), |receiver| async {
            let receiver = receiver?;
            let next = receiver.lock().await.recv().await;
            match next {
                Some((message, true)) => Some((message, None)),
                Some((message, false)) => Some((message, Some(receiver))),
                // The upload was abandoned. Ending here would pass a part off as the whole, so the
                // stream waits to be reset along with its call.
                None => future::pending().await,
            }
        })
    };
    let feed = async move {
        loop {
            let mut chunk = Vec::with_capacity(CHUNK_BYTES);
            let last =
                (&mut reader).take(CHUNK_BYTES as u64).read_to_end(&mut chunk).await? < CHUNK_BYTES;
            if sender.send((message(chunk.into(), last), last)).await.is_err() || last {
                return future::pending().await;
            }
        }
    };
    let attempt = || {
        let reply = call(client.raw(), Box::pin(messages()));
        async { Ok(reply.await?.into_inner()) }
    };
    tokio::select! {
        reply = client.retry(Repeat::Unsent, attempt) => reply,
        failed = feed => failed,
    }
}
