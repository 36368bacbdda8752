//! What gets shipped: the Helm chart, plain manifests, `strip-host-ports` and the release archives.

mod dist;
mod hook;
mod install;
mod post_render;
mod render;
mod strip;
mod support;
mod upgrade;
