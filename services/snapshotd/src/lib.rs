//! The catalogue of snapshots, layer storage and collection.
