//! What a user of `coppiced` can rely on, checked on real VMs of either hypervisor.
mod catalogue;
mod commands;
mod discovery;
mod errors;
mod files;
mod fork;
mod import;
mod lifetime;
mod pause;
mod ports;
mod races;
mod restart;
mod snapshots;
mod support;
mod tenants;
