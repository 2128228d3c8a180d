//! Chooses the node for each sandbox.
