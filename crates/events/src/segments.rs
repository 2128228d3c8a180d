//! A log's events are numbered, and lie in files named after their first number. Whatever loses
//! events (overflow, a full disk, damage) leaves numbers that no file holds, which readers report
//! as a gap.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use crate::format::{self, FRAME_OVERHEAD, HEADER, MAX_FRAME_BYTES};

/// A full log has this many segments, and overflow drops one at a time.
const FULL_SEGMENTS: u64 = 16;
/// Each lost event ends a segment, however small.
const MAX_SEGMENTS: usize = 4096;

#[derive(Clone, Copy)]
pub struct Segment {
    pub first: u64,
    pub bytes: u64,
    pub written: SystemTime,
}

pub struct Segments {
    directory: PathBuf,
    segment_bytes: u64,
    /// Oldest first.
    pub kept: VecDeque<Segment>,
    /// The newest segment, while the next number continues it.
    open: Option<File>,
    /// The next event's number.
    pub end: u64,
}

impl Segments {
    /// Also says whether a torn tail was cut off.
    pub fn open(directory: &Path, max_bytes: u64) -> io::Result<(Self, bool)> {
        let mut kept = Vec::new();
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            let name = entry.file_name();
            if let Some(first) = name.to_str().and_then(|it| it.strip_suffix(".log")?.parse().ok())
            {
                let metadata = entry.metadata()?;
                kept.push(Segment { first, bytes: metadata.len(), written: metadata.modified()? });
            }
        }
        kept.sort_by_key(|segment| segment.first);
        let mut segments = Self {
            directory: directory.into(),
            segment_bytes: max_bytes / FULL_SEGMENTS,
            kept: kept.into(),
            open: None,
            end: 0,
        };
        let torn = segments.continue_newest()?;
        Ok((segments, torn))
    }

    fn continue_newest(&mut self) -> io::Result<bool> {
        let Some(newest) = self.kept.back_mut() else { return Ok(false) };
        let path = path(&self.directory, newest.first);
        let contents = fs::read(&path)?;
        (self.end, newest.bytes) = (newest.first, HEADER.len() as u64);
        for payload in format::payloads(format::body(&contents, &path)?) {
            self.end += 1;
            newest.bytes += (FRAME_OVERHEAD + payload.len()) as u64;
        }
        let file = File::options().write(true).open(path)?;
        let torn = newest.bytes != contents.len() as u64;
        if torn {
            file.set_len(newest.bytes)?;
            file.write_all_at(HEADER, 0)?;
        }
        self.open = Some(file);
        Ok(torn)
    }

    /// The event takes a number even if it cannot be written.
    pub fn append(&mut self, frame: &[u8]) -> io::Result<()> {
        let open = self.open.take();
        let written = self.write(open, frame);
        self.end += 1;
        self.open = Some(written?);
        Ok(())
    }

    fn write(&mut self, open: Option<File>, frame: &[u8]) -> io::Result<File> {
        if frame.len() > MAX_FRAME_BYTES {
            return Err(io::Error::other(format!("it is over {MAX_FRAME_BYTES} bytes")));
        }
        match (open, self.kept.back_mut()) {
            (Some(file), Some(newest)) if newest.bytes < self.segment_bytes => {
                file.write_all_at(frame, newest.bytes)?;
                newest.bytes += frame.len() as u64;
                newest.written = SystemTime::now();
                Ok(file)
            }
            _ => self.begin_segment(frame),
        }
    }

    fn begin_segment(&mut self, frame: &[u8]) -> io::Result<File> {
        let contents = [&HEADER[..], frame].concat();
        let new = path(&self.directory, self.end);
        let file = File::create(&new)?;
        file.write_all_at(&contents, 0).inspect_err(|_| _ = fs::remove_file(&new))?;
        let bytes = contents.len() as u64;
        self.kept.push_back(Segment { first: self.end, bytes, written: SystemTime::now() });
        self.trim();
        Ok(file)
    }

    /// Leaves room for the newest segment, which has just begun, to fill.
    fn trim(&mut self) {
        let enough = self.segment_bytes * (FULL_SEGMENTS - 1);
        let mut older: u64 = self.kept.iter().rev().skip(1).map(|segment| segment.bytes).sum();
        while self.kept.len() > 1
            && (older - self.kept[0].bytes >= enough || self.kept.len() > MAX_SEGMENTS)
            && let Some(oldest) = self.kept.pop_front()
        {
            older -= oldest.bytes;
            if let Err(error) = fs::remove_file(path(&self.directory, oldest.first)) {
                tracing::warn!(%error, "cannot remove old events");
            }
        }
    }

    /// The segment that would hold event `number`, and the number at which the next one begins.
    pub fn around(&self, number: u64) -> (Option<Segment>, u64) {
        let following = self.kept.partition_point(|segment| segment.first <= number);
        let holder = following.checked_sub(1).map(|index| self.kept[index]);
        (holder, self.kept.get(following).map_or(self.end, |segment| segment.first))
    }
}

pub fn path(directory: &Path, first: u64) -> PathBuf {
    directory.join(format!("{first:020}.log"))
}
