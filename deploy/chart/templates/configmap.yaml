apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "consul-redirect.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "consul-redirect.labels" . | nindent 4 }}
data:
  rules.yaml: |
    {{- dict "rules" .Values.rules | toYaml | nindent 4 }}
