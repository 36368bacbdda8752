//! What gets shipped: the Helm chart, plain manifests, `strip-host-ports` and the release archives.

mod admission;
mod alerts;
mod dist;
mod guide;
mod hook;
mod install;
mod platforms;
mod post_render;
mod render;
mod rights;
mod strip;
mod strip_patches;
mod strip_yaml;
mod support;
mod upgrade;
