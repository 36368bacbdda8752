{{- if and .Values.metrics.alerts.enabled (ne .Values.mode "remove") -}}
{{- $name := include "consul-redirect.name" . -}}
{{- $namespaces := include "consul-redirect.ruleNamespaces" . | fromJsonArray -}}
{{- $agents := printf "kube_pod_info{namespace=~%q, created_by_kind=\"DaemonSet\", node!=\"\"}" (join "|" $namespaces) -}}
{{- /* Only our own ServiceMonitor gives a job name that tells this release's loaders from another's. */ -}}
{{- $own := ternary (printf "{job=%q}" $name) "" (.Values.metrics.serviceMonitor.enabled | default false) -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "consul-redirect.labels" . | nindent 4 }}
    {{- with .Values.metrics.alerts.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "alerts.yaml" | replace "JOB" $name | replace "{OWN}" $own
    | replace "AGENTS" (.Values.metrics.alerts.agents | default $agents | replace "\n" " ") | trim | nindent 2 }}
{{- end }}
