use std::{fs, path::PathBuf};

const SHOWN_LINES: usize = 80;

/// What a server logs from some moment on.
#[derive(Clone)]
pub(crate) struct Log {
    path: PathBuf,
    start: usize,
}

impl Log {
    pub(crate) fn from_now(path: PathBuf) -> Self {
        let start = fs::metadata(&path).map_or(0, |file| file.len() as usize);
        Self { path, start }
    }

    pub(crate) fn text(&self) -> String {
        let bytes = fs::read(&self.path).unwrap_or_default();
        String::from_utf8_lossy(bytes.get(self.start..).unwrap_or_default()).into()
    }

    pub(crate) fn tail(&self) -> String {
        let text = self.text();
        let lines: Vec<_> = text.lines().collect();
        let shown = &lines[lines.len().saturating_sub(SHOWN_LINES)..];
        format!("---- coppiced's log ----\n{}\n", shown.join("\n"))
    }
}
