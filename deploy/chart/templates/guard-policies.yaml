{{- /* CEL, inside a string: more advice if the variable of this name lists Consul's gossip. */ -}}
{{- define "consul-redirect.gossipAdvice" -}}
' + (variables.isConsul && variables.{{ . }}.exists(port, port.startsWith('8301/'))
? 'Gossip needs both TCP and UDP, and allowFrom for the servers, the nodes and the pods.' : '') + '
{{- end }}

{{- if include "consul-redirect.validates" . -}}
{{- $strips := ne (include "consul-redirect.stripping" .) "never" -}}
{{- $release := printf "release %s in namespace %s" .Release.Name .Release.Namespace -}}
{{- $agents := "request.namespace + '/' + object.metadata.name" -}}
{{- /* CEL: 8600 and 53/UDP, for the port 53:8600/UDP. */ -}}
{{- $target := "port.find('[0-9]*/').replace('/', '')" -}}
{{- $key := "port.find('^[0-9]*') + port.find('/.*')" -}}
{{- $halfDone := "Helm and kubectl apply the other objects of a chart all the same, so do not leave it half changed" -}}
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
    - name: ports
      expression: >-
        (object.spec.template.spec.containers + object.spec.template.spec.?initContainers.orValue([]))
        .map(container, container.?ports.orValue([]))
    - name: isRestricted
      expression: namespaceObject.metadata.?labels[?'pod-security.kubernetes.io/enforce'].orValue('') in ['baseline', 'restricted']
    # The hostPorts that the admission policy would leave.
    - name: kept
      expression: >-
        variables.ports.map(ports, ports.filter(port, has(port.hostPort)
        {{- if $strips }}
        && !({{ include "consul-redirect.isStrippedCel" "object.spec.template.spec" | indent 8 | trim }})
        {{- end }})
        .map(port, {{ include "consul-redirect.portCel" . }}).join(','))
        .join(',').split(',').filter(port, port != '')
    - name: unserved
      expression: >-
        variables.record.filter(port, !variables.rules.exists(rule,
        rule.selects && rule.enforces && {{ $key }} in rule.ports
        && (rule.ports[{{ $key }}] in ['*', {{ $target }}]
        || variables.ports.exists(ports, ports.exists(own,
        own.?name.orValue('') == rule.ports[{{ $key }}] && string(own.containerPort) == {{ $target }})))))
    # One that was stripped, or has a rule's port, is missed by the selectors, unless it is another release's.
    - name: isAgent
      expression: >-
        variables.rules.exists(rule, rule.selects)
        || (namespaceObject.metadata.?labels[?'consul-redirect/release'].orValue({{ toJson .Release.Name }}) == {{ toJson .Release.Name }}
        && (variables.record.size() > 0
        || variables.kept.exists(port, variables.rules.exists(rule, {{ $key }} in rule.ports))))
    - name: isNew
      expression: oldObject == null && variables.rules.exists(rule, rule.selects && rule.enforces)
  validations:
    - expression: "!variables.isAgent || variables.kept.size() == 0 || !variables.isRestricted"
      reason: Forbidden
      messageExpression: >-
        'Pod Security would reject the pods of DaemonSet ' + {{ $agents }} + ', as nothing strips their hostPort '
        + variables.kept.join(', ') + '.
        {{- if $strips }}
        First add that to a rule that selects them by labels and does not observe, in {{ $release }}.
        {{- include "consul-redirect.gossipAdvice" "kept" | nindent 8 }}
        {{- else }}
        Upgrade with the post-renderer strip-host-ports, or roll back to a revision that was made with it.
        {{- end }}
        To go back to hostPort, first label the namespace pod-security.kubernetes.io/enforce=privileged.
        {{ $halfDone }}'
    - expression: "!variables.isAgent || variables.unserved.size() == 0"
      reason: Forbidden
      messageExpression: >-
        'DaemonSet ' + {{ $agents }} + ' is stripped of hostPort ' + variables.unserved.join(', ') + ', which no rule would serve.
        First add that to a rule that selects its pods and does not observe, in {{ $release }}.
        {{- include "consul-redirect.gossipAdvice" "unserved" | nindent 8 }}
        If another release serves it, label the namespace consul-redirect/release with the name of that one.
        {{ $halfDone }}'
    # The hook has judged every DaemonSet but one that is new.
    - expression: >-
        !variables.isNew || authorizer.serviceAccount({{ toJson .Release.Namespace }}, {{ include "consul-redirect.name" . | toJson }})
        .group('').resource('pods').namespace(request.namespace).check('watch').allowed()
      reason: Forbidden
      messageExpression: >-
        'no call would reach DaemonSet ' + {{ $agents }} + ', as the loaders may not watch its pods. Their Role goes when a
        namespace is deleted. To bring it back, first upgrade {{ $release }} with --reuse-values, or apply its manifests again'
    {{- with .Values.nodeSelector }}
    - expression: >-
        !variables.isNew || (variables.record.size() == 0
        {{- if $strips }}
        && (variables.kept.size() > 0 || !variables.ports.exists(ports, ports.exists(port, has(port.hostPort)))
        {{- if ne (include "consul-redirect.stripping" $) "always" }} || !variables.isRestricted{{ end }})
        {{- end }}) || (true
        {{- range $label, $value := . }}
        && object.spec.template.spec.?nodeSelector[?{{ toJson $label }}].orValue('') == {{ toString $value | toJson }}
        {{- end }})
      reason: Forbidden
      messageExpression: >-
        'the pods of DaemonSet ' + {{ $agents }} + ' would have no hostPort, and may run where no loader does.
        Give them the nodeSelector of {{ $release }}, or take that out of its values'
    {{- end }}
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
