{{- /* The start of a policy on the loaders' writes. RBAC cannot keep a loader to its node; its token names that node. */ -}}
{{- define "consul-redirect.loaderPolicy" -}}
{{ include "consul-redirect.policy" (merge (dict "kind" "Validating") .) }}
  failurePolicy: Fail
  matchConditions:
    - name: loader
      expression: request.userInfo.username == 'system:serviceaccount:{{ .root.Release.Namespace }}:{{ include "consul-redirect.name" .root }}'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
{{- end }}

{{- if include "consul-redirect.validates" . -}}
{{ include "consul-redirect.loaderPolicy" (dict "root" . "suffix" "own-lease") }}
  matchConstraints:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}
    resourceRules:
      - apiGroups: [coordination.k8s.io]
        apiVersions: [v1]
        resources: [leases]
        operations: [CREATE, UPDATE]
  validations:
    - message: a loader may write only the Lease of its own node
      expression: >-
        object.metadata.name == '{{ include "consul-redirect.name" . }}-' + variables.node
        && object.spec.?holderIdentity.orValue('') == variables.node
{{- with .Values.startupTaint }}
---
{{ include "consul-redirect.loaderPolicy" (dict "root" $ "suffix" "own-taint") }}
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes]
        operations: [UPDATE]
  validations:
    - message: a loader may change only its own Node
      expression: object.metadata.name == variables.node
    - message: a loader may only remove the taint {{ . }}
      expression: >-
        object.spec.?taints.orValue([]).all(taint, taint in oldObject.spec.?taints.orValue([]))
        && oldObject.spec.?taints.orValue([]).all(taint,
          taint.key == '{{ . }}' || taint in object.spec.?taints.orValue([]))
    {{- /* Field by field in both directions, so that the fields of later Kubernetes versions are covered too. */}}
    {{- range $part, $free := dict "spec" "taints" "metadata" "managedFields" }}
    - message: a loader may change nothing else in a Node's {{ $part }}
      expression: >-
        [dyn(object.{{ $part }}), dyn(oldObject.{{ $part }})].all(fields, fields.all(field,
          field == '{{ $free }}' || dyn(object.{{ $part }})[?field] == dyn(oldObject.{{ $part }})[?field]))
    {{- end }}
{{- end }}
{{- end }}
