//! Stacks of immutable block layers in the overlaybd format.
