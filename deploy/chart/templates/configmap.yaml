apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "consul-redirect.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "consul-redirect.labels" . | nindent 4 }}
  # What the next hook must know of the release in force. Helm keeps its own record in a Secret.
  annotations:
    consul-redirect/revision: {{ .Release.Revision | quote }}
    consul-redirect/strip-host-ports: {{ include "consul-redirect.stripping" . }}
data:
  {{- include "consul-redirect.rules" . | nindent 2 }}
