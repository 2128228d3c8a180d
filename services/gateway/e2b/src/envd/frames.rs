//! The frames of a Connect stream: a byte of flags, four of big-endian length, then JSON.

use std::io;

use axum::body::Body;
use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures::TryStreamExt;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_util::codec::{Decoder, FramedRead};

use crate::{error::Result, wire};

pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
const HEADER_BYTES: usize = 5;
const MESSAGE: u8 = 0;
const END_OF_STREAM: u8 = 2;

pub fn message(json: &Value) -> Bytes {
    frame(MESSAGE, json.to_string().as_bytes())
}

/// For a message that is already JSON.
pub fn encoded(json: &str) -> Bytes {
    frame(MESSAGE, json.as_bytes())
}

pub fn end(json: &Value) -> Bytes {
    frame(END_OF_STREAM, json.to_string().as_bytes())
}

fn frame(flags: u8, json: &[u8]) -> Bytes {
    let mut frame = BytesMut::with_capacity(HEADER_BYTES + json.len());
    frame.put_u8(flags);
    frame.put_u32(json.len() as u32);
    frame.put_slice(json);
    frame.freeze()
}

/// A request's messages.
pub struct Messages(FramedRead<wire::BodyReader, Frames>);

impl Messages {
    pub fn new(body: Body) -> Self {
        Self(FramedRead::new(wire::reader(body), Frames))
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let json = self.0.try_next().await.map_err(wire::unreadable)?;
        json.map(|json| wire::parse_json(&json)).transpose()
    }
}

struct Frames;

impl Decoder for Frames {
    type Item = BytesMut;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<BytesMut>> {
        let Some(mut header) = buffer.get(..HEADER_BYTES) else { return Ok(None) };
        let (flags, length) = (header.get_u8(), header.get_u32() as usize);
        if flags != MESSAGE {
            return Err(io::Error::other("Coppice does not support compressed messages"));
        }
        if length > MAX_MESSAGE_BYTES {
            let message = format!("a message is larger than {MAX_MESSAGE_BYTES} bytes");
            return Err(io::Error::other(message));
        }
        let whole = HEADER_BYTES + length;
        Ok((buffer.len() >= whole).then(|| buffer.split_to(whole).split_off(HEADER_BYTES)))
    }
}

#[cfg(test)]
mod tests {
    use futures::{executor::block_on, stream};
    use proptest::{collection::vec, prelude::*, sample::Index};
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn messages_survive_arriving_a_byte_at_a_time() {
        let sent = [json!({ "a": 1 }), json!({})];
        let bytes = sent.iter().flat_map(message).map(|byte| io::Result::Ok(vec![byte]));
        let mut messages =
            Messages::new(Body::from_stream(stream::iter(bytes.collect::<Vec<_>>())));
        for expected in sent.map(Some).into_iter().chain([None]) {
            assert_eq!(messages.next::<Value>().await.unwrap(), expected);
        }
    }

    #[tokio::test]
    async fn an_oversized_compressed_or_cut_frame_is_refused() {
        for (bytes, cause) in [
            (&b"\0\xff\0\0\0"[..], "larger than"),
            (b"\x01\0\0\0\x02{}", "compressed"),
            (b"\0\0\0\0\x02{", "remaining"),
        ] {
            let error = Messages::new(bytes.into()).next::<Value>().await.unwrap_err();
            assert!(error.message.contains(cause), "{error:?}");
        }
    }

    /// The messages before the end or the first error, and whether it was the end.
    fn read(bytes: &[u8], step: usize) -> (Vec<Value>, bool) {
        let chunks: Vec<_> = bytes.chunks(step).map(|it| io::Result::Ok(it.to_vec())).collect();
        let (mut messages, mut read) =
            (Messages::new(Body::from_stream(stream::iter(chunks))), vec![]);
        loop {
            match block_on(messages.next()) {
                Ok(Some(message)) => read.push(message),
                last => return (read, last.is_ok()),
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_mangled_stream_reads_the_same_however_it_is_cut(
            texts in vec(".{0,8}", 1..4),
            damage in vec(any::<(Index, u8)>(), 0..3),
            step in 1..9usize,
        ) {
            let sent: Vec<_> = texts.iter().map(|text| json!({ "a": text })).collect();
            let mut bytes: Vec<u8> = sent.iter().flat_map(message).collect();
            prop_assert_eq!(read(&bytes, step), (sent, true));
            damage.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
            prop_assert_eq!(read(&bytes, step), read(&bytes, bytes.len()));
        }
    }
}
