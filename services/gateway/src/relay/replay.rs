//! A request's body that can be sent again from its beginning.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use coppice_proto::Reason;
use http_body::Frame;
use parking_lot::Mutex;
use tonic::{Result, body::Body};

/// More than a whole message, and than flow control lets through before a refusal comes back.
const KEPT_BYTES: usize = 8 << 20;

/// Dropping it frees what was kept, and lets the last playing run to the body's end.
pub struct Recording(Arc<Mutex<Tape>>);

struct Tape {
    source: Body,
    kept: Vec<Bytes>,
    /// Of the body so far.
    bytes: usize,
    recording: bool,
    ended: bool,
    /// Counts the rewinds. An earlier playing fails.
    take: usize,
    reader: Option<Waker>,
}

struct Playing {
    tape: Arc<Mutex<Tape>>,
    take: usize,
    backlog: std::vec::IntoIter<Bytes>,
}

impl Recording {
    pub fn new(source: Body) -> Self {
        let kept = Vec::new();
        let tape =
            Tape { source, kept, bytes: 0, recording: true, ended: false, take: 0, reader: None };
        Self(Arc::new(Mutex::new(tape)))
    }

    pub fn play(&self) -> Body {
        let tape = self.0.lock();
        let backlog = tape.kept.clone().into_iter();
        Body::new(Playing { tape: self.0.clone(), take: tape.take, backlog })
    }

    /// Ends the present playing. False if the beginning is no longer kept.
    pub fn rewind(&self) -> bool {
        let mut tape = self.0.lock();
        tape.take += 1;
        tape.reader.take().into_iter().for_each(Waker::wake);
        tape.recording
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.0.lock().stop_recording();
    }
}

impl Tape {
    fn keep(&mut self, data: &Bytes) {
        self.bytes = self.bytes.saturating_add(data.len());
        if self.bytes > KEPT_BYTES {
            self.stop_recording();
        } else if self.recording {
            self.kept.push(data.clone());
        }
    }

    fn stop_recording(&mut self) {
        (self.recording, self.kept) = (false, Vec::new());
    }
}

impl http_body::Body for Playing {
    type Data = Bytes;
    type Error = tonic::Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        if let Some(data) = self.backlog.next() {
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        let mut tape = self.tape.lock();
        if tape.take != self.take {
            return Poll::Ready(Some(Err(Reason::Unavailable.error("the call was sent anew"))));
        }
        if tape.ended {
            return Poll::Ready(None);
        }
        tape.reader = Some(context.waker().clone());
        let frame = ready!(Pin::new(&mut tape.source).poll_frame(context));
        match &frame {
            Some(Ok(frame)) => frame.data_ref().into_iter().for_each(|data| tape.keep(data)),
            // Played again, a broken body would look whole.
            Some(Err(_)) => tape.stop_recording(),
            None => tape.ended = true,
        }
        Poll::Ready(frame)
    }
}

#[cfg(test)]
mod tests {
    use futures::stream;
    use http_body_util::{BodyExt, StreamBody};

    use super::*;

    fn recording(chunks: Vec<Bytes>) -> Recording {
        let frames = chunks.into_iter().map(|data| Result::<_>::Ok(Frame::data(data)));
        Recording::new(Body::new(StreamBody::new(stream::iter(frames))))
    }

    #[tokio::test]
    async fn a_second_playing_is_whole_and_the_first_gets_no_more() {
        let recording = recording(["a", "b", "c"].map(Bytes::from).into());
        let mut first = recording.play();
        first.frame().await.unwrap().unwrap();
        assert!(recording.rewind());
        let second = recording.play();
        drop(recording);
        assert!(first.frame().await.unwrap().is_err());
        assert_eq!(second.collect().await.unwrap().to_bytes(), "abc");
    }

    #[tokio::test]
    async fn a_long_body_passes_whole_but_only_once() {
        let recording = recording(vec![vec![0; KEPT_BYTES].into(); 2]);
        assert_eq!(recording.play().collect().await.unwrap().to_bytes().len(), 2 * KEPT_BYTES);
        assert!(!recording.rewind());
    }
}
