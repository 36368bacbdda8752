{{- /* Pods that a rollout has not replaced yet reload this file, and they may have no --observe flag. */ -}}
{{- $rules := deepCopy .Values.rules -}}
{{- if ne .Values.mode "redirect" }}
  {{- range $rules }}
    {{- $_ := set . "observe" true }}
  {{- end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "consul-redirect.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "consul-redirect.labels" . | nindent 4 }}
data:
  rules.yaml: |
    {{- dict "rules" $rules | toYaml | nindent 4 }}
