{{- /* In every mode, since `helm test` passes for a release that has no test. */ -}}
{{- $checks := include "consul-redirect.checks" . | fromYaml -}}
{{- $args := concat (list "--wait" (printf "--timeout=%d" (int $checks.timeoutSeconds))) $checks.stripArgs -}}
{{ include "consul-redirect.check" (dict "root" . "component" "test" "events" "test" "command" "strip" "args" $args) }}
