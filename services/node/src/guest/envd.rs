//! Talking to envd, which may be dead, slow or an impostor.

use std::{fmt::Display, time::Duration};

use bytes::Bytes;
use coppice_proto::{
    Link, Reason,
    internal::{
        ActivityRequest, FreezeRequest, GuestDefaults, HandshakeRequest, SandboxRecord,
        UnpackRequest, envd_client::EnvdClient,
    },
    time,
    v1::{EndCause, ExecRequest, commands_client::CommandsClient},
};
use futures::{Stream, StreamExt, stream};
use tonic::{Result, Status};

use super::Guest;

/// Far above what a guest needs on an overloaded, emulated node.
pub(super) const PATIENCE: Duration = Duration::from_secs(120);
/// The owner serves nobody while it asks whether its guest is idle.
const IDLE_PATIENCE: Duration = Duration::from_secs(2);
const MAX_MESSAGE_CHARS: usize = 1024;
/// Starts a shell, and from it a program found through `PATH`, as nearly every command does.
const WARM_UP: &str = "sh -c :; :";

/// Who a guest is to be.
#[derive(Default)]
pub struct Identity {
    pub sandbox_id: String,
    pub template: String,
    pub defaults: Option<GuestDefaults>,
    /// Its commands so far only warmed it up.
    pub forget_commands: bool,
}

impl Identity {
    pub fn of(record: &SandboxRecord, forget_commands: bool) -> Self {
        Self {
            sandbox_id: record.id().into(),
            template: record.sandbox.as_ref().map(|it| it.template.clone()).unwrap_or_default(),
            defaults: record.defaults.clone(),
            forget_commands,
        }
    }
}

impl Guest {
    pub(super) async fn link(&mut self) -> Result<Link> {
        let line = self.line.clone();
        self.patiently(line.link()).await
    }

    /// A VM that dies resets no connection, so only its exit tells.
    async fn patiently<T>(&mut self, call: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            answer = tokio::time::timeout(PATIENCE, call) => {
                answer.map_err(unresponsive)?.map_err(distrust)
            }
            cause = self.machine.exited() => Err(match cause {
                EndCause::Lost => Reason::Internal.error("the VM died before it answered"),
                _ => unresponsive("its kernel stopped"),
            }),
        }
    }

    #[tracing::instrument(target = "phase", name = "handshake", skip_all)]
    pub async fn handshake(&mut self, identity: Identity) -> Result<()> {
        let mut envd = EnvdClient::new(self.link().await?);
        let Identity { sandbox_id, template, defaults, forget_commands } = identity;
        let entropy = Bytes::copy_from_slice(&rand::random::<[u8; 64]>());
        let now = Some(time::now());
        let again = std::mem::replace(&mut self.had_handshake, true);
        let request = HandshakeRequest {
            sandbox_id,
            template,
            now,
            entropy,
            defaults,
            forget_commands,
            again,
        };
        self.patiently(envd.handshake(request)).await.map(drop)
    }

    /// Runs a command that does nothing, so that the first real one finds its pages in place.
    pub async fn warm_up(&mut self, defaults: Option<GuestDefaults>) -> Result<()> {
        self.handshake(Identity { sandbox_id: "coppice".into(), defaults, ..Identity::default() })
            .await?;
        let mut commands = CommandsClient::new(self.link().await?);
        let timeout = Some(time::span(PATIENCE / 4));
        let nothing = ExecRequest { script: WARM_UP.into(), timeout, ..ExecRequest::default() };
        let outcome = self.patiently(async {
            let mut events = commands.exec(nothing).await?.into_inner();
            while events.message().await?.is_some() {}
            Ok(())
        });
        // An image may lack a shell or its own user, and still be of use.
        match outcome.await {
            Err(error)
                if matches!(
                    Reason::of(&error),
                    Some(Reason::GuestUnresponsive | Reason::Internal)
                ) =>
            {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// How long no command has run. Zero if one does, or if the guest does not say.
    pub async fn idle_for(&mut self) -> Duration {
        let asking = async {
            let mut envd = EnvdClient::new(self.link().await.ok()?);
            envd.activity(ActivityRequest {}).await.ok()?.into_inner().idle_for
        };
        let answer = tokio::time::timeout(IDLE_PATIENCE, asking).await;
        answer.ok().flatten().map_or(Duration::ZERO, time::duration)
    }

    /// Has a builder unpack a tar onto its disk.
    pub async fn unpack(
        &mut self,
        tar: impl Stream<Item = Bytes> + Send + 'static,
        oci_layer: bool,
    ) -> Result<()> {
        let mut envd = EnvdClient::new(self.link().await?);
        // The first message carries the kind of tar, also of an empty one.
        let parts = stream::iter([Bytes::new()])
            .chain(tar)
            .map(move |data| UnpackRequest { data, oci_layer });
        let stopping = self.node.stopping.clone();
        tokio::select! {
            unpacked = envd.unpack(parts) => unpacked.map(drop).map_err(distrust),
            _ = self.machine.exited() => Err(unresponsive("the builder VM stopped")),
            () = stopping.cancelled() => self.node.must_be_open(),
        }
    }

    pub(super) async fn set_frozen(&mut self, frozen: bool) -> Result<()> {
        let mut envd = EnvdClient::new(self.link().await?);
        self.patiently(envd.freeze(FreezeRequest { frozen })).await.map(drop)
    }
}

/// A guest may speak of its own files and commands. It may not pose as Coppice, say, by claiming
/// that a key is wrong or that a retry is safe.
pub fn distrust(status: Status) -> Status {
    use Reason::*;
    let message: String = status.message().chars().take(MAX_MESSAGE_CHARS).collect();
    match Reason::of(&status) {
        Some(
            reason @ (InvalidArgument | CommandNotFound | UserNotFound | FileNotFound | FileExists
            | GuestRefused | GuestFull | GuestUnresponsive | PortClosed
            | IdempotencyConflict),
        ) => reason.error(message),
        _ => unresponsive(message),
    }
}

fn unresponsive(cause: impl Display) -> Status {
    Reason::GuestUnresponsive.error(format!("the guest's agent gave no proper answer: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_cannot_pose_as_coppice() {
        for claim in [Reason::Unauthenticated, Reason::Unavailable, Reason::SandboxNotFound] {
            assert_eq!(Reason::of(&distrust(claim.error(""))), Some(Reason::GuestUnresponsive));
        }
        let mut flood = Reason::FileNotFound.error("x".repeat(1 << 20));
        flood.metadata_mut().insert("set-cookie", "a".parse().unwrap());
        let passed = distrust(flood);
        assert_eq!(Reason::of(&passed), Some(Reason::FileNotFound));
        assert_eq!(passed.message().len(), MAX_MESSAGE_CHARS);
        assert!(!passed.metadata().contains_key("set-cookie"));
    }
}
