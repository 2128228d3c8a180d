//! Owns the sandboxes of one machine.
