//! The commands that say what the node does with a call, and why.

pub mod doctor;
pub mod status;
mod table;
