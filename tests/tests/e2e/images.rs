//! Sandboxes from OCI images. Each conversion boots a builder, so these run on QEMU alone.

mod heavy {
    mod archives;
    mod registries;
    mod sizes;
    mod tree;
}
