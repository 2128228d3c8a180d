//! Pages of a list that is ordered by time. A token names the last entry of its page, so entries
//! that come and go between calls shift nothing.

use prost::Message;

use crate::{Reason, time::Timestamp};

const DEFAULT_SIZE: usize = 100;
const MAX_SIZE: u32 = 1000;
/// Below gRPC's usual limit of 4 MiB on a message.
const MAX_BYTES: usize = 3 << 20;

pub struct Page<'a> {
    pub size: u32,
    pub token: &'a str,
    pub oldest_first: bool,
}

impl Page<'_> {
    /// This page of `entries`, and the next page's token, which is empty after the last.
    pub fn of<T: Message>(
        &self,
        mut entries: Vec<T>,
        time_and_id: impl Fn(&T) -> (Option<Timestamp>, &str),
    ) -> tonic::Result<(Vec<T>, String)> {
        let size = self.most()?;
        let position = |entry: &T| {
            let (time, id) = time_and_id(entry);
            let time = time.unwrap_or_default();
            let nanos = i128::from(time.seconds) * 1_000_000_000 + i128::from(time.nanos);
            (if self.oldest_first { nanos } else { -nanos }, id.to_owned())
        };
        if let Some(last) = self.last_position()? {
            entries.retain(|entry| position(entry) > last);
        }
        entries.sort_by_cached_key(position);

        let mut bytes = 0;
        let fitting = entries.iter().take(size).take_while(|entry| {
            bytes += entry.encoded_len();
            bytes <= MAX_BYTES
        });
        let count = fitting.count().max(1);
        if entries.len() <= count {
            return Ok((entries, String::new()));
        }
        entries.truncate(count);
        let (nanos, id) = position(&entries[count - 1]);
        Ok((entries, format!("{id}.{nanos}")))
    }

    /// How many entries the page can hold.
    pub fn most(&self) -> tonic::Result<usize> {
        match self.size {
            0 => Ok(DEFAULT_SIZE),
            size @ ..=MAX_SIZE => Ok(size as usize),
            _ => Err(Reason::InvalidArgument.error(format!("a page holds at most {MAX_SIZE}"))),
        }
    }

    /// The time of the last page's last entry, in nanoseconds, for a caller that has an index.
    pub fn resumes_at(&self) -> tonic::Result<Option<i128>> {
        let sign = if self.oldest_first { 1 } else { -1 };
        Ok(self.last_position()?.map(|(nanos, _)| nanos.saturating_mul(sign)))
    }

    fn last_position(&self) -> tonic::Result<Option<(i128, String)>> {
        if self.token.is_empty() {
            return Ok(None);
        }
        let position = self
            .token
            .split_once('.')
            .and_then(|(id, nanos)| Some((nanos.parse().ok()?, id.into())));
        let foreign = || Reason::InvalidArgument.error("the page token did not come from a list");
        position.map(Some).ok_or_else(foreign)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::Sandbox;

    fn pages(all: &[Sandbox], size: u32, oldest_first: bool) -> Vec<String> {
        let (mut pages, mut token) = (Vec::new(), String::new());
        loop {
            let page = Page { size, token: &token, oldest_first };
            let (found, next) = page.of(all.to_vec(), |it| (it.started_at, &it.id)).unwrap();
            pages.push(found.iter().map(|it| it.id.as_str()).collect());
            token = next;
            if token.is_empty() {
                return pages;
            }
        }
    }

    fn sandboxes(template_bytes: usize) -> Vec<Sandbox> {
        let sandbox = |(id, seconds): (&str, i64)| Sandbox {
            id: id.into(),
            started_at: Some(Timestamp { seconds, nanos: 0 }),
            template: "t".repeat(template_bytes),
            ..Sandbox::default()
        };
        [("a", 2), ("b", 1), ("c", 2), ("d", 3)].map(sandbox).into()
    }

    #[test]
    fn pages_cover_ties_once_in_either_order() {
        assert_eq!(pages(&sandboxes(0), 2, false), ["da", "cb"]);
        assert_eq!(pages(&sandboxes(0), 3, true), ["bac", "d"]);
    }

    #[test]
    fn large_entries_make_short_pages() {
        assert_eq!(pages(&sandboxes(1 << 20), 0, true), ["ba", "cd"]);
    }
}
