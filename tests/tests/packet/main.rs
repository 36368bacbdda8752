//! The packet path: UDP, callers outside the node, and `--datapath packet`.
//!
//! Each scenario runs on a bridged and a routed node, with tcx and with clsact, and covers IPv4 and
//! IPv6. Every node masquerades, filters by reverse path and drops INVALID packets; see [`site`].
//! The quick tier takes two of those four nodes.

use lab::packet::{call, kernel, site, traffic};

mod patched;
mod raw;
mod tun;

mod admission;
mod churn;
mod consul;
mod doctor;
mod examples;
mod expiry;
mod faults;
mod flows;
mod inside;
mod interfaces;
mod lifecycle;
mod limits;
mod malformed;
mod neighbours;
mod outcomes;
mod policy;
mod reach;
mod replacement;
mod reporting;
mod scale;
mod service;
mod switching;
mod wire;
