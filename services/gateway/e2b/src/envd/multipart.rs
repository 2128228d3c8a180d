//! Reads `multipart/form-data` in bounded memory.
//!
//! `multer`, which axum uses, buffers for as long as its source is ready, and a gzip decoder
//! can be ready for gigabytes.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use coppice_proto::CHUNK_BYTES;
use futures::Stream;
use memchr::memmem;
use tokio::io::{AsyncRead, AsyncReadExt};

const MAX_HEADER_BYTES: usize = 16 << 10;

pub struct Form<R> {
    source: R,
    buffer: BytesMut,
    delimiter: Vec<u8>,
    /// The buffer begins just after a delimiter.
    between_parts: bool,
}

#[derive(Debug, PartialEq)]
pub struct Part {
    pub name: String,
    /// A whole path, as E2B's clients send it.
    pub filename: String,
}

impl<R: AsyncRead + Unpin> Form<R> {
    pub fn new(source: R, content_type: &str) -> io::Result<Self> {
        let boundary =
            parameter(content_type, "boundary").filter(|it| (1..=70).contains(&it.len()));
        let boundary =
            boundary.ok_or_else(|| io::Error::other("the form has no valid boundary"))?;
        let delimiter = format!("\r\n--{boundary}").into();
        // The first delimiter has no line break of its own.
        Ok(Self { source, buffer: BytesMut::from("\r\n"), delimiter, between_parts: false })
    }

    pub async fn next_part(&mut self) -> io::Result<Option<Part>> {
        while self.chunk().await?.is_some() {}
        let length = loop {
            if self.buffer.starts_with(b"--") {
                return Ok(None);
            }
            match memmem::find(&self.buffer, b"\r\n\r\n") {
                Some(length) if length <= MAX_HEADER_BYTES => break length,
                None if self.buffer.len() <= MAX_HEADER_BYTES => self.fill().await?,
                _ => return Err(io::Error::other("a part's headers are too long")),
            }
        };
        let headers = self.buffer.split_to(length + 4);
        self.between_parts = false;
        let headers = str::from_utf8(&headers).map_err(io::Error::other)?;
        let disposition = (headers.split("\r\n").filter_map(|line| line.split_once(':')))
            .find(|(name, _)| name.eq_ignore_ascii_case("content-disposition"))
            .map_or("", |(_, value)| value);
        let [name, filename] =
            ["name", "filename"].map(|key| parameter(disposition, key).unwrap_or_default());
        // Browsers and both SDKs escape these three, and nothing else.
        let filename = filename.replace("%22", "\"").replace("%0D", "\r").replace("%0A", "\n");
        Ok(Some(Part { name, filename }))
    }

    /// The rest of the current part.
    pub fn contents(&mut self) -> impl Stream<Item = io::Result<Bytes>> {
        futures::stream::try_unfold(self, async |form| {
            Ok(form.chunk().await?.map(|data| (data, form)))
        })
    }

    async fn chunk(&mut self) -> io::Result<Option<Bytes>> {
        while !self.between_parts {
            let length = match memmem::find(&self.buffer, &self.delimiter) {
                Some(0) => {
                    self.buffer.advance(self.delimiter.len());
                    self.between_parts = true;
                    break;
                }
                Some(length) => length,
                // The tail may be the beginning of a delimiter.
                None => self.buffer.len().saturating_sub(self.delimiter.len()),
            };
            if length > 0 {
                return Ok(Some(self.buffer.split_to(length).freeze()));
            }
            self.fill().await?;
        }
        Ok(None)
    }

    async fn fill(&mut self) -> io::Result<()> {
        let room = CHUNK_BYTES - self.buffer.len();
        self.buffer.reserve(room);
        match self.source.read_buf(&mut (&mut self.buffer).limit(room)).await? {
            0 => Err(io::Error::other("the form ends before its last boundary")),
            _ => Ok(()),
        }
    }
}

/// The value of `; key=value` or `; key="value"` in a header.
fn parameter(header: &str, key: &str) -> Option<String> {
    let mut rest = header;
    loop {
        let (name, tail) = rest.split_once(';')?.1.split_once('=')?;
        let value;
        (value, rest) = match tail.strip_prefix('"') {
            Some(quoted) => unquote(quoted)?,
            None => {
                let (token, rest) = tail.split_at(tail.find(';').unwrap_or(tail.len()));
                (token.trim().into(), rest)
            }
        };
        if name.trim().eq_ignore_ascii_case(key) {
            return Some(value);
        }
    }
}

/// The text up to the closing quote, and what follows that.
fn unquote(quoted: &str) -> Option<(String, &str)> {
    let (mut value, mut characters) = (String::new(), quoted.chars());
    loop {
        match characters.next()? {
            '"' => return Some((value, characters.as_str())),
            // Python escapes a backslash and JavaScript does not, so a lone one stands for itself.
            '\\' if characters.as_str().starts_with(['\\', '"']) => value.extend(characters.next()),
            other => value.push(other),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::{TryStreamExt, executor::block_on, stream};
    use proptest::{collection::vec, prelude::*, sample::select};
    use tokio_util::io::StreamReader;

    use super::*;

    const CONTENT_TYPE: &str = "multipart/form-data; boundary=b0";

    fn parse(body: &[u8], step: usize) -> io::Result<Vec<(String, Vec<u8>)>> {
        let source = StreamReader::new(stream::iter(body.chunks(step).map(io::Result::Ok)));
        let (mut form, mut files) = (Form::new(source, CONTENT_TYPE)?, vec![]);
        while let Some(part) = block_on(form.next_part())? {
            let chunks: Vec<_> = block_on(form.contents().try_collect())?;
            files.push((part.filename, chunks.concat()));
        }
        Ok(files)
    }

    fn part(filename: &str, contents: &[u8]) -> Vec<u8> {
        let head = format!(
            "--b0\r\nContent-Disposition: form-data; name=file; filename=\"{filename}\"\r\n\r\n"
        );
        [head.as_bytes(), contents, b"\r\n"].concat()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_mangled_form_reads_the_same_however_it_is_cut(
            pieces in vec(select(vec![
                &b"--b0"[..], b"\r\n--b0\r\n", b"\r\n--b0--", b"\r\n", b"\r\n\r\n", b"--", b"x", b"\xff",
                b"Content-Disposition:", b"; filename=", b";", b"=", b"\"", b"\\", "é".as_bytes(),
            ]), 0..30),
            step in 1..9usize,
        ) {
            let body = [b"--b0\r\n", &pieces.concat()[..]].concat();
            prop_assert_eq!(parse(&body, step).ok(), parse(&body, body.len()).ok());
        }

        #[test]
        fn files_full_of_near_boundaries_come_out_whole_however_the_body_is_cut(
            files in vec(vec(select(&["\r\n", "\r\n--b1", "--", "-", "x"]), 0..12), 0..4),
            step in 1..40usize,
        ) {
            let files: Vec<_> = files.iter().map(|it| ("d/f".to_owned(), it.concat().into_bytes())).collect();
            let mut body: Vec<_> = files.iter().flat_map(|(name, data)| part(name, data)).collect();
            body.extend(b"--b0--");
            prop_assert_eq!(parse(&body, step).unwrap(), files);
            prop_assert!(parse(&body[..body.len() - 1], step).is_err());
        }
    }

    #[test]
    fn a_filename_keeps_its_directories_quotes_and_semicolons() {
        let body = [&part(r"/a; name=b/%22é\\c\d", b"")[..], b"--b0--"].concat();
        assert_eq!(parse(&body, 7).unwrap()[0].0, r#"/a; name=b/"é\c\d"#);
    }

    #[test]
    fn endless_contents_come_in_bounded_chunks_and_endless_headers_are_refused() {
        let endless = |start: &'static [u8]| {
            Form::new(AsyncReadExt::chain(start, tokio::io::repeat(b'x')), CONTENT_TYPE).unwrap()
        };
        assert!(block_on(endless(b"--b0\r\n").next_part()).is_err());
        let mut form = endless(b"--b0\r\n\r\n");
        block_on(form.next_part()).unwrap();
        for _ in 0..3 {
            assert!(block_on(form.chunk()).unwrap().unwrap().len() <= CHUNK_BYTES);
        }
    }
}
