//! All that the CLI says goes through here, so that labels, names and a guest's messages cannot
//! steer the terminal. Only the output of commands, of `cp` to `-` and of `env` is raw.

use std::{
    collections::BTreeMap,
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

/// Columns that line up, under a heading.
pub fn columns<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Vec<String> {
    let rows = [heading.map(String::from)].into_iter().chain(rows);
    let rows: Vec<_> = rows.map(|row| row.map(printable)).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or_default()
    });
    let padded = |(cell, width): (&String, usize)| {
        format!("{cell}{}", " ".repeat(width - cell.chars().count() + 2))
    };
    let joined = |row: &[String; N]| row.iter().zip(widths).map(padded).collect::<String>();
    rows.iter().map(|row| joined(row).trim_end().into()).collect()
}

/// A row for `cut` and `awk`.
pub fn tabbed<const N: usize>(row: [String; N]) -> io::Result<()> {
    writeln!(io::stdout(), "{}", row.map(printable).join("\t"))
}

/// JSON escapes only some of what steers a terminal.
pub fn json(value: &serde_json::Value) -> String {
    escaped(value, |letter| format!("\\u{:04x}", u32::from(letter)))
}

/// One word for a POSIX shell.
pub fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

pub fn or_dash(text: impl Into<String>) -> String {
    Some(text.into()).filter(|text| !text.is_empty()).unwrap_or_else(|| "-".into())
}

pub fn labels(labels: &BTreeMap<String, String>) -> String {
    labels.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
}

/// `EVENT_KIND_ROLLED_BACK` without `EVENT_KIND_` is `rolled-back`.
pub fn variant(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).to_lowercase().replace('_', "-")
}

pub fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).to_string()
}

pub fn span(span: Option<time::Span>) -> String {
    humantime::format_duration(time::duration(span.unwrap_or_default())).to_string()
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

fn printable(text: impl Display) -> String {
    escaped(text, |letter| letter.escape_default().to_string())
}

/// Escapes control characters, and those that break or reorder a line.
fn escaped(text: impl Display, escape: impl Fn(char) -> String) -> String {
    let mut shown = String::new();
    for letter in text.to_string().chars() {
        if letter.is_control()
            || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            shown += &escape(letter);
        } else {
            shown.push(letter);
        }
    }
    shown
}

#[test]
fn escapes_are_shown_and_other_text_is_kept() {
    assert_eq!(printable("\x1b[2J\r\n\u{9b}\u{202e}"), r"\u{1b}[2J\r\n\u{9b}\u{202e}");
    assert_eq!(json(&"\x1b\u{9b}\u{202e}木".into()), r#""\u001b\u009b\u202e木""#);
    assert_eq!(printable("naïve 'नमस्ते' \\ 木"), "naïve 'नमस्ते' \\ 木");
}
