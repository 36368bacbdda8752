//! Plain data that the other modules pass to each other.

pub mod checkpoint;
pub mod plan;
pub mod sandbox;
pub mod view;
