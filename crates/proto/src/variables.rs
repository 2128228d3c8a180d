//! Variables in a build's steps, with the meaning that Docker gives them.

use std::{iter::Peekable, str::Chars};

use tonic::Result;

use crate::Reason;

/// Values can double at every step, so they need a bound of their own.
const MAX_BYTES: usize = 128 << 10;
const MAX_DEPTH: usize = 16;

type Lookup<'a> = &'a mut dyn FnMut(&str) -> Option<String>;

/// Text that `expand` gives back as `text`.
pub fn escape(text: &str) -> String {
    text.replace('\\', r"\\").replace('$', r"\$")
}

pub fn expand(text: &str, mut lookup: impl FnMut(&str) -> Option<String>) -> Result<String> {
    word(&mut text.chars().peekable(), 0, &mut lookup)
}

/// Inside braces, it reads through the closing one.
fn word(letters: &mut Peekable<Chars>, depth: usize, lookup: Lookup) -> Result<String> {
    let mut expanded = String::new();
    while expanded.len() <= MAX_BYTES {
        match letters.next() {
            None if depth > 0 => return Err(invalid("a `${` has no closing `}`")),
            None => return Ok(expanded),
            Some('}') if depth > 0 => return Ok(expanded),
            Some('\\') => expanded.push(letters.next().unwrap_or('\\')),
            Some('$') if letters.next_if_eq(&'{').is_some() => {
                expanded += &braced(letters, depth + 1, lookup)?;
            }
            Some('$') => match name(letters).as_str() {
                "" => expanded.push('$'),
                name => expanded += &lookup(name).unwrap_or_default(),
            },
            Some(letter) => expanded.push(letter),
        }
    }
    Err(invalid(format!("a value expands to more than {MAX_BYTES} bytes")))
}

fn braced(letters: &mut Peekable<Chars>, depth: usize, lookup: Lookup) -> Result<String> {
    if depth > MAX_DEPTH {
        return Err(invalid(format!("`${{` is nested more than {MAX_DEPTH} deep")));
    }
    let name = name(letters);
    let colon = letters.next_if_eq(&':').is_some();
    let value = lookup(&name).filter(|value| !(colon && value.is_empty()));
    match letters.next() {
        _ if name.is_empty() => Err(invalid("a `${` names no variable")),
        Some('}') if !colon => Ok(value.unwrap_or_default()),
        Some('-') => word(letters, depth, lookup).map(|word| value.unwrap_or(word)),
        Some('+') => word(letters, depth, lookup).map(|word| value.map_or(String::new(), |_| word)),
        Some(other) => {
            Err(invalid(format!("the `{other}` form of `${{{name:.64}}}` is not supported")))
        }
        None => Err(invalid("a `${` has no closing `}`")),
    }
}

fn name(letters: &mut Peekable<Chars>) -> String {
    std::iter::from_fn(|| letters.next_if(|it| it.is_ascii_alphanumeric() || *it == '_')).collect()
}

fn invalid(message: impl Into<String>) -> tonic::Status {
    Reason::InvalidArgument.error(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(text: &str) -> Result<String> {
        let known = [("A", "a$B"), ("EMPTY", "")];
        expand(text, |name| known.iter().find(|it| it.0 == name).map(|it| it.1.into()))
    }

    #[test]
    fn variables_expand_once_and_commands_never() {
        for (text, expected) in [
            ("$A/${A}x/$Ax", "a$B/a$Bx/"),
            ("${EMPTY:-${A}}|${EMPTY-d}|${NO-d}", "a$B||d"),
            ("${A:+x}|${EMPTY:+x}|${EMPTY+x}|${NO+x}", "x||x|"),
            (r"\$A \\ $(id) `id` $ }", r"$A \ $(id) `id` $ }"),
            (&escape(r"\$A ${"), r"\$A ${"),
        ] {
            assert_eq!(expanded(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn other_forms_and_endless_ones_are_refused() {
        for text in ["${A#x}", "${A", "${A:-x", "${}", &"${A:-".repeat(9999), &"$A".repeat(99_999)]
        {
            assert!(expanded(text).is_err(), "{text:.20}");
        }
    }
}
