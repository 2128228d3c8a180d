//! E2B's HTTP protocols, translated onto the native API.
