//! Cuts a Dockerfile into instructions. The crates that do this misread `RUN cat <<EOF`, which
//! task images are full of.

use anyhow::{Context, Result, bail, ensure};

use super::words;

pub struct Dockerfile {
    pub escape: char,
    pub instructions: Vec<Instruction>,
}

pub struct Instruction {
    pub line: usize,
    /// In upper case.
    pub keyword: String,
    /// Each with its dashes.
    pub flags: Vec<String>,
    /// After the flags, with continued lines joined.
    pub rest: String,
    pub heredocs: Vec<Heredoc>,
}

pub struct Heredoc {
    /// As written, such as `<<-"EOF"`.
    pub marker: String,
    pub name: String,
    pub body: String,
    pub expands: bool,
}

pub fn parse(text: &str) -> Result<Dockerfile> {
    let text = plain(text)?;
    let escape = escape_directive(text)?;
    let is_blank = |line: &str| line.trim().is_empty() || line.trim_start().starts_with('#');
    let (mut lines, mut instructions) = ((1..).zip(text.lines()), Vec::new());
    while let Some((line, mut part)) = lines.find(|(_, line)| !is_blank(line)) {
        let mut whole = String::new();
        while let Some(continued) = part.trim_end().strip_suffix(escape) {
            whole += continued;
            part = lines.find(|(_, line)| !is_blank(line)).map_or("", |(_, next)| next);
        }
        whole += part;
        let mut instruction = Instruction::new(line, whole.trim());
        if ["RUN", "COPY", "ADD"].contains(&&*instruction.keyword) && instruction.json().is_none() {
            for marker in heredoc_markers(&instruction.rest) {
                let heredoc = heredoc(marker, &mut lines.by_ref().map(|(_, line)| line));
                instruction.heredocs.push(heredoc.with_context(|| format!("line {line}"))?);
            }
        }
        instructions.push(instruction);
    }
    Ok(Dockerfile { escape, instructions })
}

/// Without its byte-order mark.
pub fn plain(text: &str) -> Result<&str> {
    // Docker would take the whole file for one line, and that often for a comment.
    let old_mac = text.trim_end().contains('\r') && !text.contains('\n');
    ensure!(!old_mac, "its lines end in CR alone; save it with LF or CRLF");
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}

fn escape_directive(text: &str) -> Result<char> {
    let directives = text.lines().map_while(|line| line.trim().strip_prefix('#')?.split_once('='));
    let mut escapes = directives.filter(|(name, _)| name.trim().eq_ignore_ascii_case("escape"));
    match escapes.next().map(|(_, value)| value.trim()) {
        None | Some("\\") => Ok('\\'),
        Some("`") => Ok('`'),
        Some(other) => bail!("the escape directive takes \\ or `, not {other}"),
    }
}

impl Instruction {
    pub fn new(line: usize, text: &str) -> Self {
        let (keyword, mut rest) = first_word(text);
        let mut flags = Vec::new();
        while rest.starts_with("--") {
            let (flag, after) = first_word(rest);
            flags.push(flag.into());
            rest = after;
        }
        let keyword = keyword.to_ascii_uppercase();
        Self { line, keyword, flags, rest: rest.into(), heredocs: Vec::new() }
    }

    pub fn json(&self) -> Option<Vec<String>> {
        serde_json::from_str(&self.rest).ok()
    }
}

pub fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace)
        .map_or((text, ""), |(first, rest)| (first, rest.trim_start()))
}

fn heredoc_markers(text: &str) -> Vec<String> {
    let mut words = words::split(text, '\\').into_iter();
    let mut markers = Vec::new();
    while let Some(word) = words.next() {
        match word.trim_start_matches(|it: char| it.is_ascii_digit()).strip_prefix("<<") {
            // Where `<<` shifts a number, as in `$((1 << 4))`, no name follows.
            Some("" | "-") => {
                let is_name = |it: &&str| it.trim_matches(['"', '\'']).chars().all(is_in_name);
                let name = words.next().filter(is_name).filter(|it| it.parse::<u64>().is_err());
                markers.extend(name.map(|name| format!("{word}{name}")));
            }
            Some(name) if !name.contains(['<', ')']) => markers.push(word.into()),
            _ => {}
        }
    }
    markers
}

fn is_in_name(letter: char) -> bool {
    letter.is_alphanumeric() || "_-.".contains(letter)
}

fn heredoc<'a>(marker: String, lines: &mut impl Iterator<Item = &'a str>) -> Result<Heredoc> {
    let written = marker.split_once("<<").map_or("", |(_, name)| name);
    let strips_tabs = written.starts_with('-');
    let name = written.strip_prefix('-').unwrap_or(written);
    let name = name.split(['>', '|', ';', '&']).next().unwrap_or_default();
    let (expands, name) = (!name.contains(['"', '\'', '\\']), name.replace(['"', '\'', '\\'], ""));
    let mut body = String::new();
    for line in lines.map(|line| if strips_tabs { line.trim_start_matches('\t') } else { line }) {
        if line == name {
            return Ok(Heredoc { marker, name, body, expands });
        }
        body.extend([line, "\n"]);
    }
    bail!("a here-document needs a last line of {name} alone, with no spaces around it")
}
