//! What a user of `coppiced` can rely on, checked on real VMs of either hypervisor.
