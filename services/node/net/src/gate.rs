//! Judges one sandbox's flows: the rules, plus the lookups that they need.

use std::io;
use std::net::SocketAddrV4;
use std::pin::pin;
use std::sync::Arc;

use futures::{StreamExt, stream};
use tokio::sync::watch;

use crate::dns::Resolver;
use crate::egress::Node;
use crate::kernel;
use crate::rules::{Claim, Domain, Perimeter, Policy};

const LOOKUPS_PER_FLOW: usize = 16;

pub struct Gate {
    pub node: Arc<Node>,
    pub resolver: Resolver,
    policy: watch::Sender<Arc<Policy>>,
}

impl Gate {
    pub fn closed(node: Arc<Node>) -> Self {
        let resolver = Resolver::new(node.directory.clone());
        Self { node, resolver, policy: watch::Sender::new(Policy::off().into()) }
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.borrow().clone()
    }

    pub fn set_policy(&self, policy: Policy) {
        self.policy.send_replace(policy.into());
    }

    pub fn has_flows(&self) -> bool {
        self.policy.receiver_count() > 0
    }

    /// A flow to `destination`, if that is inside the perimeter. Policy has yet to judge it.
    pub async fn flow(&self, destination: SocketAddrV4, claim: Claim) -> io::Result<Flow<'_>> {
        let target = Perimeter::on_host(destination);
        if !self.inside_perimeter(target).await {
            return Err(refused());
        }
        let (policy, names) = (self.policy.subscribe(), self.resolver.names_of(*destination.ip()));
        Ok(Flow { gate: self, policy, destination, target, names, claim })
    }

    pub async fn inside_perimeter(&self, target: SocketAddrV4) -> bool {
        let perimeter = &self.node.perimeter;
        let ours = self.node.cluster.read().contains(target.ip());
        if perimeter.opens(target, !ours && kernel::leaves_host(*target.ip())) {
            return true;
        }
        let names = perimeter.names(target.port()).cloned().collect();
        !self.those_at(target, names).await.is_empty()
    }

    /// Those of `names` that resolve to the address of `place` now.
    async fn those_at(&self, place: SocketAddrV4, names: Vec<Domain>) -> Vec<Domain> {
        let lookups = stream::iter(names).map(|name| async move {
            self.resolver.addresses(&name).await.contains(place.ip()).then_some(name)
        });
        lookups.buffer_unordered(LOOKUPS_PER_FLOW).filter_map(std::future::ready).collect().await
    }
}

/// What is known of one connection, kept so that a new policy can judge it again.
pub struct Flow<'a> {
    gate: &'a Gate,
    policy: watch::Receiver<Arc<Policy>>,
    /// As the guest sees it.
    pub destination: SocketAddrV4,
    /// What the host dials.
    pub target: SocketAddrV4,
    /// Known to have resolved to the destination, at some time in the flow's life or shortly before.
    names: Vec<Domain>,
    pub claim: Claim,
}

impl Flow<'_> {
    /// Fails unless the current policy permits the flow.
    pub async fn judge(&mut self) -> io::Result<()> {
        let policy = self.policy.borrow_and_update().clone();
        let address = *self.destination.ip();
        if policy.by_address(address).is_none() && !policy.allows_by_name(&self.names, &self.claim)
        {
            // The guest may hold an answer that this node never saw.
            let claimed = match &self.claim {
                Claim::Name(name) if policy.resolves(name) => Some(name),
                _ => None,
            };
            let candidates = policy.listed_names().chain(claimed);
            let unknown = candidates.filter(|name| !self.names.contains(name)).cloned().collect();
            self.names.extend(self.gate.those_at(self.destination, unknown).await);
        }
        policy.permits(address, &self.names, &self.claim).then_some(()).ok_or_else(refused)
    }

    /// Runs `work` for as long as policy permits the flow. It stands still while a new one is tried.
    pub async fn during<T>(&mut self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                Ok(()) = self.policy.changed() => self.judge().await?,
                result = &mut work => return result,
            }
        }
    }
}

pub fn refused() -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, "refused by network policy")
}
