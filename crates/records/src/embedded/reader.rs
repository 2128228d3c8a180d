use coppice_proto::OrInternal;
use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable};
use tonic::{Result, async_trait};

use super::{META, RECORDS};
use crate::{
    Revision,
    store::{Entry, Reader, Update},
};

type Table = ReadOnlyTable<&'static str, (Revision, &'static [u8])>;

/// The records as they were at one revision, or why they could not be opened.
pub struct Moment(Result<(Revision, Table)>);

impl Moment {
    pub fn of(database: &Database) -> Self {
        let open = || -> Result<_, redb::Error> {
            let reading = database.begin_read()?;
            let revision = reading.open_table(META)?.get("revision")?.map_or(0, |it| it.value());
            Ok((revision, reading.open_table(RECORDS)?))
        };
        Self(open().or_internal("reading records"))
    }

    pub fn revision(&self) -> Result<Revision> {
        Ok(self.opened()?.0)
    }

    pub fn everything(&self, prefix: &str) -> Result<Update> {
        Ok(Update::complete(self.revision()?, self.under(prefix)?))
    }

    fn opened(&self) -> Result<&(Revision, Table)> {
        self.0.as_ref().map_err(Clone::clone)
    }

    fn under(&self, prefix: &str) -> Result<Vec<(String, Entry)>> {
        let mut found = Vec::new();
        for row in self.opened()?.1.range(prefix..).or_internal("listing records")? {
            let (key, row) = row.or_internal("listing records")?;
            if !key.value().starts_with(prefix) {
                break;
            }
            found.push((key.value().into(), entry(row.value())));
        }
        Ok(found)
    }
}

#[async_trait]
impl Reader for Moment {
    async fn get(&self, key: &str) -> Result<Option<Entry>> {
        let found = self.opened()?.1.get(key).or_internal("reading a record")?;
        Ok(found.map(|row| entry(row.value())))
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, Entry)>> {
        self.under(prefix)
    }
}

fn entry((revision, value): (Revision, &[u8])) -> Entry {
    Entry { value: value.into(), revision }
}
