//! What a cluster promises beyond what `coppiced` does. `tests/e2e` runs through one as well.
mod events;
mod failover;
mod gateways;
mod nodes;
mod outages;
mod storage;
mod support;
mod trust;
mod watching;
