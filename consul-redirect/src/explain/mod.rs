//! The commands that say what the node does with a call, and why.

pub mod doctor;
mod listeners;
pub mod status;
mod table;
