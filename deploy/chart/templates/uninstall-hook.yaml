{{- define "consul-redirect.hookAccount" -}}
name: {{ include "consul-redirect.name" . }}-uninstall
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "consul-redirect.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-weight: "-1"
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}

{{- if .Values.uninstallHook.enabled }}
{{- $name := include "consul-redirect.name" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "consul-redirect.hookAccount" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "consul-redirect.hookAccount" . | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [{{ $name }}]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "consul-redirect.hookAccount" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}-uninstall
subjects:
  - kind: ServiceAccount
    name: {{ $name }}-uninstall
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-uninstall
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "consul-redirect.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    # A failed Job stays: its log names the nodes that are not clean.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  # Ends a pod that cannot start, as when its image is missing. It must not run after Helm has given up.
  activeDeadlineSeconds: {{ add (.Values.uninstallHook.timeoutSeconds | default 180) 30 }}
  template:
    metadata:
      labels:
        {{- include "consul-redirect.podLabels" . | nindent 8 }}
        app.kubernetes.io/component: uninstall
      annotations:
        {{- include "consul-redirect.podAnnotations" . | nindent 8 }}
    spec:
      {{- include "consul-redirect.podSpec" . | nindent 6 }}
      {{- include "consul-redirect.affinity" (dict "root" .) | nindent 6 }}
      serviceAccountName: {{ $name }}-uninstall
      restartPolicy: Never
      tolerations:
        {{- toYaml (.Values.uninstallHook.tolerations | default list) | nindent 8 }}
      containers:
        - name: uninstall-cluster
          args:
            - uninstall-cluster
            - --namespace={{ .Release.Namespace }}
            - --daemon-set={{ $name }}
            - --timeout={{ .Values.uninstallHook.timeoutSeconds }}
            - {{ include "consul-redirect.removal" (dict "root" . "unselected" false) | fromYaml | toJson | printf "--spec=%s" | quote }}
          {{- with .Values.extraEnv }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- include "consul-redirect.container" . | nindent 10 }}
          {{- include "consul-redirect.noPrivileges" . | nindent 10 }}
{{- end }}
