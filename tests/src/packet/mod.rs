//! What scenarios on the packet path share: their nodes, their calls and what the kernel holds.

pub mod call;
pub mod kernel;
pub mod site;
pub mod traffic;
