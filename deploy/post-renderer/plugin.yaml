apiVersion: v1
type: postrenderer/v1
name: strip-host-ports
version: 0.3.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: ${HELM_PLUGIN_DIR}/strip-host-ports
