//! The socket path: TCP from a node's own pods and processes.

mod control;
