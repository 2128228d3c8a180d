//! End-to-end tests against real VMs, and their harness.
