//! From each earlier release to the binary under test, under load on both paths.
//!
//! Each scenario runs on a bridged and a routed node, with tcx and with clsact, and covers IPv4 and
//! IPv6. The `cluster` target does the same with the chart, on real kubelets.

mod callers;
mod installation;

mod clearing;
mod forward;
