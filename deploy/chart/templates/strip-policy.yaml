{{- $stripping := include "consul-redirect.stripping" . -}}
{{- /*
Under `never` it stays, and matches nothing. Helm uninstalls the objects of its last revision, even one that
the hook refused, and would leave behind a policy that only the revision in force has.
*/ -}}
{{- if and (include "consul-redirect.mutatingApi" .) (or (ne $stripping "never") (include "consul-redirect.validates" .)) -}}
{{ include "consul-redirect.policy" (dict "root" . "suffix" "strip" "kind" "Mutating") }}
  # A pod that keeps its hostPort is served by it, or rejected as it would be without this policy.
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ include "consul-redirect.ruleNamespaces" . }}}
        {{- if ne $stripping "always" }}
        - {key: pod-security.kubernetes.io/enforce, operator: In, values: [baseline, restricted]}
        {{- end }}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
  matchConditions:
    - name: strip-host-ports
      {{- /* The kubelet runs a static pod as its file has it, whatever becomes of its mirror. */}}
      expression: >-
        {{ ternary "false" "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()" (eq $stripping "never") }}
  variables:
    {{- include "consul-redirect.ruleVariables" (dict "root" . "pod" "object") | nindent 4 }}
    # Each is the path of a hostPort, and its name. Joining and splitting stands in for flatten().
    - name: stripped
      expression: >-
        [
        {{- range $index, $list := list "containers" "initContainers" }}{{ if $index }},{{ end }}
        object.spec.?{{ $list }}.orValue([]).transformList(i, container, container.?ports.orValue([]).transformList(j, port,
        has(port.hostPort)
        && {{ include "consul-redirect.isStrippedCel" "object.spec" | indent 8 | trim }},
        '/spec/{{ $list }}/' + string(i) + '/ports/' + string(j) + '/hostPort='
        + {{ include "consul-redirect.portCel" $ }}).join(' ')).join(' ')
        {{- end }}
        ].join(' ').split(' ').filter(item, item != '').map(item, item.split('='))
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          variables.stripped.size() == 0 ? [] :
          variables.stripped.map(item, JSONPatch{op: 'remove', path: item[0]})
          + (has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}])
          + [JSONPatch{op: 'add', path: '/metadata/annotations/consul-redirect~1host-ports',
          value: (variables.record + variables.stripped.map(item, item[1]).filter(port, !(port in variables.record))).join(',')}]
{{- end }}
