{{- /* One check in front of every change. A Job cannot tell which command started it, so each has its own. */ -}}
{{- $checks := include "consul-redirect.checks" . | fromYaml -}}
{{- $stripping := include "consul-redirect.stripping" . -}}
{{- if $checks.preflight }}
{{- range list
  (dict "component" "preflight" "events" "pre-install,pre-upgrade" "action" "upgrade")
  (dict "component" "rollback" "events" "pre-rollback" "action" "rollback")
  (dict "component" "predelete" "events" "pre-delete" "action" "uninstall") }}
{{- $hook := merge (dict "root" $ "command" "release" "rules" (and (ne .action "uninstall") (ne $.Values.mode "remove"))) . }}
{{- $args := list (printf "--action=%s" .action) }}
{{- if $hook.rules }}
  {{- $args = concat $args
    (list (printf "--strip-host-ports=%s" $stripping))
    (list (include "consul-redirect.loaderNodes" $ | fromYaml | toJson | printf "--nodes=%s"))
    (ternary $checks.stripArgs list (eq $stripping "always"))
    (list "--") (include "consul-redirect.loaderArgs" $ | fromYamlArray) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  namespace: {{ $.Release.Namespace | quote }}
  {{- include "consul-redirect.hookMetadata" $hook | nindent 2 }}
data:
  {{- include "consul-redirect.rules" $ | nindent 2 }}
{{- end }}
---
{{ include "consul-redirect.check" (set $hook "args" $args) }}
{{- end }}
{{- end }}
