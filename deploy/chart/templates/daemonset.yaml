{{- $name := include "consul-redirect.name" . -}}
{{- /* `helm upgrade --reuse-values` brings the earlier chart's defaults, which may lack this one. */ -}}
{{- $cniResults := ternary .Values.cniResults "/var/lib/cni/results" (hasKey .Values "cniResults") -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "consul-redirect.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "consul-redirect.selector" . | nindent 6 }}
      app.kubernetes.io/component: loader
  {{- if eq .Values.mode "remove" }}
  {{- include "consul-redirect.removal" (dict "root" . "unselected" false) | nindent 2 }}
  {{- else }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "consul-redirect.podLabels" . | nindent 8 }}
        app.kubernetes.io/component: loader
        consul-redirect/mode: {{ .Values.mode }}
      annotations:
        {{- include "consul-redirect.podAnnotations" . | nindent 8 }}
        kubectl.kubernetes.io/default-container: loader
        # Loaders would reload the rules anyway. A rollout is what makes bad ones fail the upgrade.
        checksum/rules: {{ toJson .Values.rules | sha256sum }}
        {{- if .Values.metrics.enabled }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ .Values.port | quote }}
        {{- end }}
        {{- if and (not .Values.privileged) (semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version) }}
        container.apparmor.security.beta.kubernetes.io/loader: unconfined
        {{- end }}
    spec:
      {{- include "consul-redirect.podSpec" . | nindent 6 }}
      {{- include "consul-redirect.loaderNodes" . | nindent 6 }}
      serviceAccountName: {{ $name }}
      tolerations:
        - operator: Exists
      {{- if .Values.mountBpffs }}
      initContainers:
        - name: mount-bpffs
          args: [mount-bpffs]
          {{- include "consul-redirect.container" . | nindent 10 }}
          securityContext:
            readOnlyRootFilesystem: true
            runAsUser: 0
            privileged: true
          volumeMounts:
            # The mount has to reach the node, or the pins would go with this pod.
            - name: bpffs
              mountPath: /sys/fs/bpf
              mountPropagation: Bidirectional
      {{- end }}
      containers:
        # No ports: on the host network a container port becomes a hostPort.
        - name: loader
          args:
            {{- include "consul-redirect.loaderArgs" . | nindent 12 }}
          # Not flags, which an earlier image would refuse.
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: POD_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.uid
            - name: REPORT_TO
              value: {{ .Release.Namespace }}/{{ $name }}
            {{- with .Values.startupTaint }}
            - name: LIFT_TAINT
              value: {{ . | quote }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- include "consul-redirect.container" . | nindent 10 }}
          {{- include "consul-redirect.bpfSecurity" . | nindent 10 }}
          # The startup probe is the quick one, so that a rollout does not wait for the others' periods.
          startupProbe:
            httpGet: {host: 127.0.0.1, port: {{ .Values.port }}, path: /healthz}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: {{ .Values.port }}, path: /healthz}
            periodSeconds: 20
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: {{ .Values.port }}, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            {{- include "consul-redirect.bpfMounts" . | nindent 12 }}
            {{- if $cniResults }}
            - name: cni-results
              mountPath: /var/lib/cni/results
              readOnly: true
            {{- end }}
            - name: rules
              mountPath: /etc/consul-redirect
              readOnly: true
      volumes:
        {{- include "consul-redirect.bpfVolumes" . | nindent 8 }}
        {{- with $cniResults }}
        # On a new node, the runtime makes it only for the first pod with a network of its own.
        - name: cni-results
          hostPath:
            path: {{ . | quote }}
            type: DirectoryOrCreate
        {{- end }}
        - name: rules
          configMap:
            name: {{ $name }}
  {{- end }}
