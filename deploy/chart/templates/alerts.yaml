{{- if and .Values.metrics.alerts.enabled (ne .Values.mode "remove") -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "consul-redirect.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "consul-redirect.labels" . | nindent 4 }}
    {{- with .Values.metrics.alerts.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "alerts.yaml" | replace "JOB" (include "consul-redirect.name" .) | trim | nindent 2 }}
{{- end }}
