//! The transactional record store.
