//! Results for people, for `cut` and `awk`, or as JSON.

use std::{
    any::type_name,
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::LazyLock,
};

use anyhow::{Result, ensure};
use clap::Args;
use coppice_client::{Error, PUBLIC_DESCRIPTORS, Started};
use futures::{StreamExt, stream};
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, SerializeOptions};
use serde_json::{Value, json};

use crate::text;

const CALLS_AT_ONCE: usize = 16;

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print results as JSON, one value a line, and errors as JSON on stderr
    #[arg(long, global = true, help_heading = "Global options")]
    pub json: bool,
}

impl Format {
    /// Prints nothing unless JSON was asked for.
    pub fn value(self, value: Value) -> Result<()> {
        if self.json {
            writeln!(io::stdout(), "{}", text::json(&value))?;
        }
        Ok(())
    }

    pub fn either(self, value: Value, line: impl Display) -> Result<()> {
        if self.json { self.value(value) } else { Ok(text::line(line)?) }
    }

    /// Progress or advice, for people only.
    pub fn remark(self, remark: impl Display) {
        if !self.json {
            text::note(remark);
        }
    }

    pub fn failure(self, error: &anyhow::Error) {
        if !self.json {
            return text::note(format_args!("{error:#}"));
        }
        let _ = writeln!(io::stderr(), "{}", text::json(&json!({ "error": describe(error) })));
    }

    pub fn table<T: Message, const N: usize>(
        self,
        quiet: bool,
        heading: [&str; N],
        entries: Vec<T>,
        row: impl Fn(T) -> [String; N],
    ) -> Result<()> {
        if self.json && !quiet {
            return self.value(entries.iter().map(to_json).collect());
        }
        self.rows(quiet, heading, entries.into_iter().map(row))
    }

    /// `quiet` prints the first column alone. Only a terminal gets the heading.
    pub fn rows<const N: usize>(
        self,
        quiet: bool,
        heading: [&str; N],
        mut rows: impl Iterator<Item = [String; N]>,
    ) -> Result<()> {
        Ok(match quiet {
            true if self.json => return self.value(rows.map(|row| row[0].clone()).collect()),
            true => rows.try_for_each(|row| text::line(&row[0])),
            _ if io::stdout().is_terminal() => {
                text::columns(heading, rows).iter().try_for_each(text::line)
            }
            _ => rows.try_for_each(text::tabbed),
        }?)
    }

    /// Acts on every id, whether or not others fail.
    pub async fn each<T>(
        self,
        ids: &[String],
        act: impl AsyncFn(&str) -> coppice_client::Result<T>,
    ) -> Result<()> {
        let act = &act;
        let mut outcomes =
            stream::iter(ids).map(|id| async move { (id, act(id).await) }).buffered(CALLS_AT_ONCE);
        let mut failed = 0;
        while let Some((id, outcome)) = outcomes.next().await {
            let error = outcome.err().map(anyhow::Error::from);
            self.value(json!({ "id": id, "error": error.as_ref().map(describe) }))?;
            match error {
                Some(error) if ids.len() == 1 => return Err(error),
                Some(error) => self.remark(format_args!("{id}: {error}")),
                None => continue,
            }
            failed += 1;
        }
        ensure!(failed == 0, "{failed} of {} failed", ids.len());
        Ok(())
    }
}

fn describe(error: &anyhow::Error) -> Value {
    let call = error.downcast_ref::<Error>();
    let started = call.map(Error::started).filter(|started| *started != Started::Unknown);
    json!({
        "message": format!("{error:#}"),
        "reason": call.and_then(Error::reason).map(|reason| reason.name()),
        "retryable": call.is_some_and(Error::is_retryable),
        "started": started.map(|started| started == Started::Yes),
    })
}

/// A message of `coppice.v1` in protobuf's JSON form, with every field, named as in the `.proto`.
pub fn to_json<T: Message>(message: &T) -> Value {
    static POOL: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(PUBLIC_DESCRIPTORS).expect("valid descriptors"));
    let name = type_name::<T>().rsplit("::").next().unwrap_or_default();
    let descriptor = POOL.get_message_by_name(&format!("coppice.v1.{name}"));
    let mut dynamic = DynamicMessage::new(descriptor.expect("a message of coppice.v1"));
    dynamic.transcode_from(message).expect("the message has its own type");
    let options = SerializeOptions::new()
        .use_proto_field_name(true)
        .skip_default_fields(false)
        .stringify_64_bit_integers(false);
    // A guest can report a time that JSON's form cannot hold.
    let mut value =
        dynamic.serialize_with_options(serde_json::value::Serializer, &options).unwrap_or_default();
    // Listings end up in logs, and a sandbox's tokens grant access to it.
    value.as_object_mut().into_iter().for_each(|it| it.retain(|name, _| !name.ends_with("_token")));
    value
}

#[test]
fn json_has_the_protos_names_and_no_tokens() {
    let (id, access_token) = ("a".into(), "secret".into());
    let value =
        to_json(&coppice_client::v1::Sandbox { id, access_token, state: 2, ..<_>::default() });
    assert_eq!(
        [&value["id"], &value["state"], &value["lease_id"]],
        ["a", "SANDBOX_STATE_PAUSED", ""]
    );
    assert!(!value.to_string().contains("secret"));
}
