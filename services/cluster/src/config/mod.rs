//! One TOML file for every program, with overrides from the environment.

mod sources;
mod tables;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, env, path::Path};

use anyhow::{Result, anyhow, bail};
use figment::{
    Figment,
    error::{Error, Kind},
    providers::Serialized,
    value::{Dict, Value},
};
use serde::de::DeserializeOwned;

pub use tables::{Cluster, Gateway, NameServer, Node, Parsed, Scheduler, Snapshotd};

const DEFAULT_FILE: &str = "/etc/coppice/coppice.toml";

pub trait Table: DeserializeOwned {
    const NAME: &str;
}

/// Reads a table, and drops what it read.
type Trial = fn(&Value) -> Result<(), Box<Error>>;

macro_rules! tables {
    ($($name:literal => $table:ty,)*) => {
        $(impl Table for $table {
            const NAME: &str = $name;
        })*
        const TABLES: &[(&str, Trial)] = &[$(($name, |value| extract::<$table>(value).map(drop)),)*];
    };
}

tables! {
    "cluster" => Cluster,
    "etcd" => coppice_records_etcd::Config,
    "gateway" => Gateway,
    "kafka" => coppice_events_kafka::Config,
    "node" => Node,
    "s3" => coppice_snapshotd_s3::Config,
    "scheduler" => Scheduler,
    "snapshotd" => Snapshotd,
    "telemetry" => coppice_telemetry::Config,
}

/// Not `Debug`, because it holds secrets.
pub struct Config {
    tables: Dict,
    file: String,
    /// The names of the variables that were applied, by dotted key.
    variables: BTreeMap<String, String>,
}

impl Config {
    pub fn load(file: Option<&Path>) -> Result<Self> {
        let file = file.or(Some(Path::new(DEFAULT_FILE)).filter(|default| default.exists()));
        let variables = env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.to_string_lossy().into_owned()))
        });
        Self::from_sources(file, variables)
    }

    /// A program may lack the secrets of other programs' tables, so only their keys are checked.
    fn from_sources(
        file: Option<&Path>,
        variables: impl Iterator<Item = (String, String)>,
    ) -> Result<Self> {
        let mut tables = file.map(sources::read_toml).transpose()?.unwrap_or_default();
        let variables = sources::apply_variables(&mut tables, variables)?;
        let file = file.map_or("the configuration".into(), |file| file.display().to_string());
        let config = Self { tables, file, variables };
        for (name, value) in &config.tables {
            let Some((_, trial)) = TABLES.iter().find(|(known, _)| known == name) else {
                let known: Vec<_> = TABLES.iter().map(|(name, _)| *name).collect();
                let (source, known) = (config.source_of(name), known.join(", "));
                bail!("{source}: unknown table `{name}`; the tables are {known}");
            };
            match trial(&sources::with_files(value, name, &|_| Ok(String::new()))?) {
                Err(error) if matches!(error.kind, Kind::UnknownField(..)) => {
                    return Err(config.explain(name, *error));
                }
                _ => {}
            }
        }
        Ok(config)
    }

    pub fn has<T: Table>(&self) -> bool {
        self.tables.contains_key(T::NAME)
    }

    pub fn table<T: Table>(&self) -> Result<T> {
        extract(&self.resolved(T::NAME)?).map_err(|error| self.explain(T::NAME, *error))
    }

    pub fn check(&self) -> Result<()> {
        for (name, trial) in TABLES.iter().filter(|(name, _)| self.tables.contains_key(name)) {
            trial(&self.resolved(name)?).map_err(|error| self.explain(name, *error))?;
        }
        self.table::<coppice_events_kafka::Config>()?.check()?;
        self.table::<Gateway>()?.settings().map(drop)
    }

    /// Where etcd, Kafka and the trace collector are, without reading any secret.
    pub fn endpoints(&self) -> Vec<String> {
        let all = Value::from(self.tables.clone());
        let found =
            ["etcd.endpoints", "kafka.brokers", "telemetry.otlp_endpoint"].into_iter().filter_map(
                |key| sources::with_files(all.find_ref(key)?, key, &sources::read_value).ok(),
            );
        let each = found.flat_map(|value| value.as_array().map_or(vec![value.clone()], Vec::from));
        each.filter_map(Value::into_string).collect()
    }

    fn resolved(&self, table: &str) -> Result<Value> {
        let empty = Value::from(Dict::new());
        sources::with_files(self.tables.get(table).unwrap_or(&empty), table, &sources::read_value)
    }

    fn source_of(&self, key: &str) -> &str {
        let within =
            |inner: &str, outer: &str| format!("{inner}.").starts_with(&format!("{outer}."));
        let set_by = self.variables.iter().find(|(set, _)| within(key, set) || within(set, key));
        set_by.map_or(&self.file, |(_, name)| name)
    }

    /// Leaves out a value of the wrong type, which may be a secret.
    fn explain(&self, table: &str, error: Error) -> anyhow::Error {
        let key = [vec![table.into()], error.path.clone()].concat().join(".");
        let source = self.source_of(&key);
        match &error.kind {
            Kind::UnknownField(_, known) => {
                anyhow!("{source}: unknown key `{key}`; the keys there are {}", known.join(", "))
            }
            Kind::MissingField(field) => anyhow!("{}: `{key}.{field}` must be set", self.file),
            Kind::InvalidType(_, expected) | Kind::InvalidValue(_, expected) => {
                let expected = match expected.as_str() {
                    "a sequence" => r#"a list, like ["a", "b"]"#,
                    "u16" | "u32" | "u64" | "usize" => "a whole number, in range",
                    "f64" => "a number",
                    table if table == "map" || table.starts_with("struct ") => "a table",
                    other => other,
                };
                anyhow!("{source}: `{key}` must be {expected}")
            }
            other => anyhow!("{source}: `{key}`: {other}"),
        }
    }
}

/// Variables are all text, so text may stand for a number or a truth value.
fn extract<T: DeserializeOwned>(table: &Value) -> Result<T, Box<Error>> {
    Figment::from(Serialized::defaults(table)).extract_lossy().map_err(Box::new)
}
