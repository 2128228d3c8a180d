//! Where values come from. No message here quotes a value, since any may be a secret.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};
use figment::{
    providers::{Format, Toml},
    value::{Dict, Value},
};

const PREFIX: &str = "COPPICE_";
const SEPARATOR: &str = "__";
const LARGEST_FILE: usize = 1 << 20;

pub fn read_toml(path: &Path) -> Result<Dict> {
    let text = read_text(path)?;
    Toml::from_str(&text).map_err(|error| {
        let before = &text.as_bytes()[..error.span().unwrap_or_default().start];
        let line = before.iter().filter(|byte| **byte == b'\n').count() + 1;
        let cause = error.message().replace('\n', "; ");
        anyhow!("{}: line {line} is not valid TOML: {cause}", path.display())
    })
}

pub fn read_value(path: &Path) -> Result<String> {
    Ok(read_text(path)?.trim_end_matches(['\r', '\n']).into())
}

fn read_text(path: &Path) -> Result<String> {
    let text = File::open(path)
        .and_then(|file| io::read_to_string(file.take(LARGEST_FILE as u64 + 1)))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(text.len() <= LARGEST_FILE, "{} is larger than 1 MiB", path.display());
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Returns the names of those that it applied, by dotted key. An empty one counts as unset.
pub fn apply_variables(
    tables: &mut Dict,
    variables: impl Iterator<Item = (String, String)>,
) -> Result<BTreeMap<String, String>> {
    let mut applied = BTreeMap::new();
    for (name, text) in variables.collect::<BTreeMap<_, _>>() {
        let text = text.trim_end_matches(['\r', '\n']);
        let key = name.strip_prefix(PREFIX).filter(|key| key.contains(SEPARATOR));
        let Some(key) = key.filter(|_| !text.is_empty()) else { continue };
        let key = key.to_ascii_lowercase().replace(SEPARATOR, ".");
        if let Some(other) = key.rsplit_once('.').and_then(|(outer, _)| applied.get(outer)) {
            return Err(anyhow!("set {other} or {name}, not both"));
        }
        let parsed = Toml::from_str::<Dict>(&format!("it = {text}")).ok();
        let list = parsed.and_then(|mut it| it.remove("it")).filter(|it| it.as_array().is_some());
        set(tables, &key, list.unwrap_or_else(|| text.into()));
        applied.insert(key, name);
    }
    Ok(applied)
}

fn set(table: &mut Dict, key: &str, value: Value) {
    let Some((first, rest)) = key.split_once('.') else {
        table.insert(key, value);
        return;
    };
    let mut inner = table.remove(first).and_then(Value::into_dict).unwrap_or_default();
    set(&mut inner, rest, value);
    table.insert(first, inner);
}

/// Replaces each `{ file = "PATH" }` with what `read` gives for it.
pub fn with_files(
    value: &Value,
    key: &str,
    read: &dyn Fn(&Path) -> Result<String>,
) -> Result<Value> {
    let Some(table) = value.as_dict() else { return Ok(value.clone()) };
    if let Some(path) = table.get("file").and_then(Value::as_str)
        && table.len() == 1
        && key.contains('.')
    {
        return read(path.as_ref()).map(Value::from).with_context(|| format!("`{key}`"));
    }
    let inner = table.iter().map(|(name, value)| {
        Ok((name.clone(), with_files(value, &format!("{key}.{name}"), read)?))
    });
    inner.collect::<Result<Dict>>().map(Value::from)
}
