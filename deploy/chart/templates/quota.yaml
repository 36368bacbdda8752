{{- /* Outside kube-system, GKE admits a critical pod only to a namespace that has a quota for its class. */ -}}
{{- $isGke := contains "-gke" .Capabilities.KubeVersion.Version -}}
{{- if and (or $isGke .Values.priorityQuota) (hasPrefix "system-" .Values.priorityClassName) }}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "consul-redirect.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "consul-redirect.labels" . | nindent 4 }}
spec:
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [{{ .Values.priorityClassName | quote }}]
{{- end }}
