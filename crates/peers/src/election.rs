//! One holder for a key. The key is bound to the holder's session, and the others watch it.

use std::time::Duration;

use coppice_proto::internal::Registration;
use coppice_records::{Guard, Key, Mirror, Records, Revision, Session, Transaction, keys};
use tokio::time::sleep;
use tonic::Result;

use crate::{RETRY_AFTER, until};

/// How long a dead leader stays in office. It is the least that etcd grants by default.
const LEADER_TTL: Duration = Duration::from_secs(2);

pub struct Candidate {
    records: Records,
    key: Key<Registration>,
    holder: Mirror<Registration>,
    me: Registration,
    ttl: Duration,
    /// The session and revision of its latest term. An outage can leave that term's key in place.
    last: Option<(Session, Revision)>,
}

/// One stretch of holding the key.
pub struct Term<'a> {
    candidate: &'a Candidate,
    session: &'a Session,
    revision: Revision,
}

impl Candidate {
    /// A scheduler that wants to lead.
    pub async fn new(records: &Records, me: Registration) -> Result<Self> {
        Self::for_key(records, keys::leader(), me, LEADER_TTL).await
    }

    pub(crate) async fn for_key(
        records: &Records,
        key: Key<Registration>,
        me: Registration,
        ttl: Duration,
    ) -> Result<Self> {
        let holder = records.mirror(&key).await?;
        Ok(Self { records: records.clone(), key, holder, me, ttl, last: None })
    }

    /// Waits until nobody else holds the key, and takes it.
    pub async fn win(&mut self) -> Term<'_> {
        let won = loop {
            let mine = self.last.as_ref().map(|(_, revision)| *revision);
            until(&self.holder, &self.key, |holder| holder.is_none() || holder == mine).await;
            let holder = self.holder.get(&self.key).map(|it| it.revision);
            match self.claim(Some(Guard::at(&self.key, holder.and(mine)))).await {
                Ok(Some(won)) => break won,
                Ok(None) => {}
                Err(error) => {
                    tracing::debug!(key = self.key.as_str(), error = error.message(), "no claim");
                }
            }
            sleep(RETRY_AFTER).await;
        };
        self.begin(won)
    }

    /// Gives the key up, so that another can take it at once.
    pub async fn withdraw(self) {
        if let Some((session, _)) = self.last {
            session.end().await;
        }
    }

    pub(crate) async fn claim(&self, guard: Option<Guard>) -> Result<Option<(Session, Revision)>> {
        let session = self.records.session(self.ttl).await?;
        let put = Transaction::new().put_for(&session, &self.key, &self.me);
        let revision = self.records.commit(guard.into_iter().fold(put, Transaction::when)).await?;
        Ok(revision.map(|revision| (session, revision)))
    }

    pub(crate) fn begin(&mut self, won: (Session, Revision)) -> Term<'_> {
        self.last = Some(won);
        let (session, revision) = self.last.as_ref().expect("it was just set");
        Term { candidate: self, session, revision: *revision }
    }
}

impl Term<'_> {
    /// Returns before the key can expire, or as soon as another is seen to have taken it.
    pub async fn over(&self) {
        let Candidate { holder, key, .. } = self.candidate;
        let replaced = async {
            // Until then, the mirror may not have seen this term begin.
            while holder.caught_up().await.is_err() {
                sleep(RETRY_AFTER).await;
            }
            until(holder, key, |holder| holder != Some(self.revision)).await;
        };
        tokio::select! {
            () = self.session.lost() => {}
            () = replaced => {}
        }
    }

    /// Holds only during this term.
    pub fn guard(&self) -> Guard {
        Guard::at(&self.candidate.key, Some(self.revision))
    }
}
