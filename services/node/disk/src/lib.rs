//! Serves layer stacks to VMs over ublk and FUSE.
