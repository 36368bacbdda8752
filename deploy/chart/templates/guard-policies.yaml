{{- if include "consul-redirect.validates" . -}}
{{- $strips := ne (include "consul-redirect.stripping" .) "never" -}}
{{- $release := printf "release %s in namespace %s" .Release.Name .Release.Namespace -}}
{{- $agents := "request.namespace + '/' + object.metadata.name" -}}
{{- /* CEL: 53/UDP for the port 53:8600/UDP. */ -}}
{{- $key := "port.find('^[0-9]*') + port.find('/.*')" -}}
{{ include "consul-redirect.policy" (dict "root" . "suffix" "agents" "kind" "Validating") }}
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [apps]
        apiVersions: [v1]
        resources: [daemonsets]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: new-template
      expression: oldObject == null || object.spec.template != oldObject.spec.template
    - name: may-be-agent
      expression: >-
        request.namespace in {{ include "consul-redirect.ruleNamespaces" . }}
        || object.spec.template.?metadata.?annotations[?'consul-redirect/host-ports'].hasValue()
  variables:
    {{- include "consul-redirect.ruleVariables" (dict "root" . "pod" "object.spec.template") | nindent 4 }}
    # The hostPorts that its pods would have.
    - name: kept
      expression: >-
        (object.spec.template.spec.containers + object.spec.template.spec.?initContainers.orValue([]))
        .map(container, container.?ports.orValue([]).filter(port, has(port.hostPort)
        {{- if $strips }}
        && !({{ include "consul-redirect.isStrippedCel" "object.spec.template.spec" | indent 8 | trim }})
        {{- end }})
        .map(port, {{ include "consul-redirect.portCel" . }}).join(','))
        .join(',').split(',').filter(port, port != '')
    - name: unserved
      expression: >-
        variables.record.filter(port, !variables.rules.exists(rule,
        rule.selects && rule.enforces && {{ $key }} in rule.ports))
    # One that was stripped, or has a rule's port, is missed by the selectors, unless it is another release's.
    - name: isAgent
      expression: >-
        variables.rules.exists(rule, rule.selects)
        || (namespaceObject.metadata.?labels[?'consul-redirect/release'].orValue({{ toJson .Release.Name }}) == {{ toJson .Release.Name }}
        && (variables.record.size() > 0
        || variables.kept.exists(port, variables.rules.exists(rule, {{ $key }} in rule.ports))))
  validations:
    - expression: >-
        !variables.isAgent || variables.kept.size() == 0
        || !(namespaceObject.metadata.?labels[?'pod-security.kubernetes.io/enforce'].orValue('') in ['baseline', 'restricted'])
      reason: Forbidden
      messageExpression: >-
        'Pod Security would reject the pods of DaemonSet ' + {{ $agents }} + ', as nothing strips their hostPort '
        + variables.kept.join(', ') + '.
        {{- if $strips }}
        First add that to a rule that selects them by labels and does not observe, in {{ $release }}.
        {{- else }}
        Repeat the command with the post-renderer strip-host-ports.
        {{- end }}
        To go back to hostPort, first label the namespace pod-security.kubernetes.io/enforce=privileged'
    - expression: "!variables.isAgent || variables.unserved.size() == 0"
      reason: Forbidden
      messageExpression: >-
        'DaemonSet ' + {{ $agents }} + ' is stripped of hostPort ' + variables.unserved.join(', ') + ', which no rule would serve.
        First add that to a rule that selects its pods and does not observe, in {{ $release }}.
        If another release serves it, label the namespace consul-redirect/release with the name of that one'
---
{{ include "consul-redirect.policy" (dict "root" . "suffix" "namespace" "kind" "Validating") }}
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [namespaces]
        resourceNames: [{{ .Release.Namespace | quote }}]
        operations: [DELETE]
  validations:
    - expression: "false"
      reason: Forbidden
      message: >-
        this namespace has the loaders that lead calls to the agents in
        {{ include "consul-redirect.ruleNamespaces" . | fromJsonArray | join ", " }}. Without them, no new agent would be
        reached. First run `helm uninstall {{ .Release.Name }} -n {{ .Release.Namespace }}`, or remove what you applied
{{- end }}
