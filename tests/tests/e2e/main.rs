//! What a user of `coppiced` can rely on, checked on real VMs of either hypervisor.
mod catalogue;
mod discovery;
mod errors;
mod fork;
mod import;
mod lifetime;
mod pause;
mod races;
mod restart;
mod snapshots;
mod support;
mod tenants;
