//! Docker's quotes. Variables are left for the server, which knows the image's.

use anyhow::{Result, ensure};
use coppice_client::variables;

/// At blanks outside quotes. The quotes stay.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut escaped) = (None, false);
    let separates = |letter: char| {
        match quote {
            _ if std::mem::take(&mut escaped) => {}
            Some(open) if letter == open => quote = None,
            Some('\'') => {}
            _ if letter == escape => escaped = true,
            None if letter == '"' || letter == '\'' => quote = Some(letter),
            None => return letter.is_whitespace(),
            Some(_) => {}
        }
        false
    };
    text.split(separates).filter(|word| !word.is_empty()).collect()
}

/// Takes out quotes and escapes, and gives the form that a step's values have.
pub fn unquote(word: &str, escape: char) -> Result<String> {
    let plain = |letter: char| variables::escape(&letter.to_string());
    let (mut letters, mut quote, mut value) = (word.chars().peekable(), None, String::new());
    // Whether the last thing was an unbraced variable, whose name a quote ends.
    let mut in_name = false;
    while let Some(letter) = letters.next() {
        let is_name = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
        let literal = match quote {
            Some(open) if letter == open => {
                quote = None;
                continue;
            }
            Some('\'') => letter,
            None if letter == '"' || letter == '\'' => {
                quote = Some(letter);
                continue;
            }
            None if letter == escape => letters.next().unwrap_or(escape),
            Some(_) if letter == escape => {
                letters.next_if(|&next| ['"', '$', escape].contains(&next)).unwrap_or(escape)
            }
            _ if letter == '$' => {
                value.push('$');
                value.extend(std::iter::from_fn(|| letters.next_if(|&it| is_name(it))));
                in_name = letters.peek() != Some(&'{');
                continue;
            }
            _ => letter,
        };
        if std::mem::take(&mut in_name) && (is_name(literal) || literal == '{') {
            value.push('\\');
        }
        value += &plain(literal);
    }
    ensure!(quote.is_none(), "a quote is not closed");
    Ok(value)
}
