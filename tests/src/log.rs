use std::{fs, path::PathBuf};

/// Of all its files together.
const SHOWN_LINES: usize = 160;

/// What some programs log from some moment on.
#[derive(Clone)]
pub(crate) struct Log(Vec<Source>);

#[derive(Clone)]
struct Source {
    name: String,
    path: PathBuf,
    start: usize,
}

impl Log {
    /// Takes each program's name and file.
    pub(crate) fn from_now(files: impl IntoIterator<Item = (String, PathBuf)>) -> Self {
        let source = |(name, path): (String, PathBuf)| {
            let start = fs::metadata(&path).map_or(0, |file| file.len() as usize);
            Source { name, path, start }
        };
        Self(files.into_iter().map(source).collect())
    }

    /// With what came before that moment.
    pub(crate) fn whole(&self) -> String {
        self.0.iter().map(|source| source.text_from(0)).collect()
    }

    pub(crate) fn tail(&self) -> String {
        let tail = |source: &Source| {
            let text = source.text_from(source.start);
            let lines: Vec<_> = text.lines().collect();
            let shown = &lines[lines.len().saturating_sub(SHOWN_LINES / self.0.len())..];
            format!("---- {}'s log ----\n{}\n", source.name, shown.join("\n"))
        };
        self.0.iter().map(tail).collect()
    }
}

impl Source {
    fn text_from(&self, start: usize) -> String {
        let bytes = fs::read(&self.path).unwrap_or_default();
        String::from_utf8_lossy(bytes.get(start..).unwrap_or_default()).into()
    }
}
