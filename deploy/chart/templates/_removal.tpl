{{/*
The part of a DaemonSet's spec that runs the removal: for mode=remove, for unselected nodes, and for the
uninstall hook. `uninstall` is an init container, so a pod is Ready only once its node is clean, and the
kubelet tries again for as long as a loader still holds the pins.
*/}}
{{- define "consul-redirect.removal" -}}
{{- $root := .root -}}
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    # A node that is down must not hold up the others.
    maxUnavailable: 100%
template:
  metadata:
    labels:
      {{- include "consul-redirect.podLabels" $root | nindent 6 }}
      app.kubernetes.io/component: {{ ternary "unselected" "loader" (eq .unselected true) }}
      consul-redirect/mode: remove
    annotations:
      {{- include "consul-redirect.podAnnotations" $root | nindent 6 }}
      {{- if and (not $root.Values.privileged) (semverCompare "<1.30.0-0" $root.Capabilities.KubeVersion.Version) }}
      container.apparmor.security.beta.kubernetes.io/uninstall: unconfined
      {{- end }}
  spec:
    {{- include "consul-redirect.podSpec" $root | nindent 4 }}
    {{- include "consul-redirect.affinity" . | nindent 4 }}
    serviceAccountName: {{ include "consul-redirect.name" $root }}
    automountServiceAccountToken: false
    tolerations:
      - operator: Exists
    initContainers:
      - name: uninstall
        args: [uninstall, {{ printf "--pin-dir=%s" $root.Values.pinDir | quote }}]
        {{- include "consul-redirect.container" $root | nindent 8 }}
        {{- include "consul-redirect.bpfSecurity" $root | nindent 8 }}
        volumeMounts:
          {{- include "consul-redirect.bpfMounts" $root | nindent 10 }}
    containers:
      - name: idle
        args: [idle]
        {{- include "consul-redirect.container" $root | nindent 8 }}
        {{- include "consul-redirect.noPrivileges" $root | nindent 8 }}
    volumes:
      {{- include "consul-redirect.bpfVolumes" $root | nindent 6 }}
{{- end }}
