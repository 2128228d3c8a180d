//! Passes calls for a guest on to the next hop.
