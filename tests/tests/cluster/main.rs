//! The release's image and chart on real kubelets, installed by Helm beside real Consul agents.

mod callers;
mod migration;
mod nodes;
mod site;
mod upgrade;
mod way_out;
