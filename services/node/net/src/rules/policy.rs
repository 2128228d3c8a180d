use std::net::Ipv4Addr;

use coppice_proto::v1;
use ipnet::{IpNet, Ipv4Net};

use super::{Domain, RuleError, parse_block};

pub const MAX_ENTRIES: usize = 256;

/// What one sandbox may reach, of all that the operator lets any reach.
#[derive(Clone, Debug)]
pub struct Policy {
    allow: List,
    deny: List,
}

/// The server name that a client put in its first message.
#[derive(Clone, Debug, PartialEq)]
pub enum Claim {
    None,
    Name(Domain),
    /// The protocol carries a name, which could not be read.
    Hidden,
}

impl TryFrom<&v1::Network> for Policy {
    type Error = RuleError;

    fn try_from(network: &v1::Network) -> Result<Self, RuleError> {
        let allow = List::parse("allow_out", &network.allow_out)?;
        Ok(Self { allow, deny: List::parse("deny_out", &network.deny_out)? })
    }
}

impl Policy {
    pub(crate) fn off() -> Self {
        let deny = List { blocks: vec![Ipv4Net::default()], ..List::default() };
        Self { allow: List::default(), deny }
    }

    pub(crate) fn is_off(&self) -> bool {
        self.deny.has_every_address() && self.allow.blocks.is_empty() && !self.allow.has_names()
    }

    /// Whether the name may be looked up. A lookup carries data out, so it is a flow like others.
    pub(crate) fn resolves(&self, name: &Domain) -> bool {
        self.allow.has_name(name)
            || self.allow.has_every_address()
            || !(self.deny.has_name(name) || self.deny.has_every_address())
    }

    /// The verdict on `address`, if no name could change it.
    pub(crate) fn by_address(&self, address: Ipv4Addr) -> Option<bool> {
        if self.allow.has_address(address) {
            Some(true)
        } else if self.deny.has_address(address) {
            (!self.allow.has_names()).then_some(false)
        } else {
            (!self.deny.has_names()).then_some(true)
        }
    }

    /// `names` are known to resolve to `address`. The claim is only the guest's word: it can
    /// choose among the names of an address, and can close it, but gives it no new name.
    pub(crate) fn permits(&self, address: Ipv4Addr, names: &[Domain], claim: &Claim) -> bool {
        if let Some(verdict) = self.by_address(address) {
            return verdict;
        }
        if self.allows_by_name(names, claim) {
            return true;
        }
        let denied_by_name = match claim {
            Claim::Name(name) if self.deny.has_name(name) => true,
            Claim::Name(name) if names.contains(name) => false,
            _ => names.iter().any(|name| self.deny.has_name(name)),
        };
        !denied_by_name && !self.deny.has_address(address)
    }

    /// Once true, this stays true whatever other names the address turns out to have.
    pub(crate) fn allows_by_name(&self, names: &[Domain], claim: &Claim) -> bool {
        names.iter().any(|name| self.allow.has_name(name))
            && match claim {
                Claim::None => true,
                Claim::Name(name) => self.allow.has_name(name),
                Claim::Hidden => false,
            }
    }

    /// The names that are listed in full, and so can be looked up without the guest's help.
    pub(crate) fn listed_names(&self) -> impl Iterator<Item = &Domain> {
        self.allow.names.iter().chain(&self.deny.names)
    }
}

#[derive(Clone, Debug, Default)]
struct List {
    /// Merged, so that two halves make a whole.
    blocks: Vec<Ipv4Net>,
    names: Vec<Domain>,
    parents: Vec<Domain>,
    every_name: bool,
}

impl List {
    fn parse(list: &'static str, entries: &[String]) -> Result<Self, RuleError> {
        if entries.len() > MAX_ENTRIES {
            return Err(RuleError::TooMany { list, count: entries.len() });
        }
        let mut parsed = Self::default();
        for entry in entries {
            parsed.add(entry).ok_or_else(|| RuleError::Entry {
                list,
                entry: entry.chars().take(Domain::MAX_BYTES).collect(),
            })?;
        }
        parsed.blocks = Ipv4Net::aggregate(&parsed.blocks);
        Ok(parsed)
    }

    fn add(&mut self, entry: &str) -> Option<()> {
        if entry.len() > Domain::MAX_BYTES + "*..".len() {
            return None;
        }
        match (parse_block(entry), entry.strip_prefix("*.")) {
            (Some(IpNet::V4(block)), _) => self.blocks.push(block),
            // Guests have no IPv6, so there is nothing for such a rule to match.
            (Some(IpNet::V6(_)), _) => {}
            (None, Some(parent)) => self.parents.push(Domain::parse(parent)?),
            (None, None) if entry == "*" => self.every_name = true,
            (None, None) => self.names.push(Domain::parse(entry)?),
        }
        Some(())
    }

    fn has_address(&self, address: Ipv4Addr) -> bool {
        self.blocks.iter().any(|block| block.contains(&address))
    }

    fn has_every_address(&self) -> bool {
        self.blocks.iter().any(|block| block.prefix_len() == 0)
    }

    fn has_name(&self, name: &Domain) -> bool {
        self.every_name
            || self.names.contains(name)
            || self.parents.iter().any(|parent| name.is_under(parent))
    }

    fn has_names(&self) -> bool {
        self.every_name || !self.names.is_empty() || !self.parents.is_empty()
    }
}
