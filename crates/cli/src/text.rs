//! All that the CLI says goes through here, so that labels, names and a guest's messages cannot
//! steer the terminal. Only the output of `exec` and `env` is raw.

use std::{
    fmt::Display,
    io::{self, Write},
    time::SystemTime,
};

use coppice_client::{time, v1};

/// A line of the result, on stdout.
pub fn line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable(text))
}

/// A remark or an error, on stderr.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "coppice: {}", printable(text));
}

/// `quiet` prints the first column alone, with no heading.
pub fn table<const N: usize>(
    quiet: bool,
    heading: [&str; N],
    mut rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    if quiet {
        return rows.try_for_each(|row| line(&row[0]));
    }
    let rows = [heading.map(String::from)].into_iter().chain(rows);
    let rows: Vec<_> = rows.map(|row| row.map(printable)).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or_default()
    });
    rows.iter().try_for_each(|row| {
        let padded = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell}{}", " ".repeat(width - cell.chars().count() + 2)));
        line(padded.collect::<String>().trim_end())
    })
}

pub fn size(resources: Option<v1::Resources>) -> String {
    let v1::Resources { cpus, memory_mib, .. } = resources.unwrap_or_default();
    format!("{cpus} CPU, {memory_mib} MiB")
}

/// Such as `5m ago` or `in 2h`.
pub fn when(time: Option<time::Timestamp>) -> String {
    let rough = |seconds| match seconds {
        0..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    };
    match time.map(|time| SystemTime::now().duration_since(time::system(Some(time)))) {
        Some(Ok(past)) => format!("{} ago", rough(past.as_secs())),
        Some(Err(future)) => format!("in {}", rough(future.duration().as_secs())),
        None => "never".into(),
    }
}

/// Escapes control characters, and those that break or reorder a line.
fn printable(text: impl Display) -> String {
    let mut shown = String::new();
    for letter in text.to_string().chars() {
        if letter.is_control()
            || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            shown.extend(letter.escape_default());
        } else {
            shown.push(letter);
        }
    }
    shown
}

#[test]
fn escapes_are_shown_and_other_text_is_kept() {
    assert_eq!(printable("\x1b[2J\r\n\u{9b}\u{202e}"), r"\u{1b}[2J\r\n\u{9b}\u{202e}");
    assert_eq!(printable("naïve 'नमस्ते' \\ 木"), "naïve 'नमस्ते' \\ 木");
}
