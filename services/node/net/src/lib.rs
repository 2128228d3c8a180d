//! A sandbox's network namespace and its way out.
