{{- if and .Values.nodeSelector .Values.cleanUnselectedNodes (ne .Values.mode "remove") -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "consul-redirect.name" . }}-unselected
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "consul-redirect.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "consul-redirect.selector" . | nindent 6 }}
      app.kubernetes.io/component: unselected
  {{- include "consul-redirect.removal" (dict "root" . "unselected" true) | nindent 2 }}
{{- end }}
