# Takes hostPort off the Consul client DaemonSet, for Flux, Argo CD and kustomize.
#
# The Consul chart declares six or seven ports, and only the first five can have a hostPort. Each is set
# and then removed, because removing a field that is not there is an error. A strategic-merge patch will
# not do: one that names `protocol: TCP` matches nothing, as the chart omits that field.
- {op: add, path: /spec/template/spec/containers/0/ports/0/hostPort, value: 1}
- {op: remove, path: /spec/template/spec/containers/0/ports/0/hostPort}
- {op: add, path: /spec/template/spec/containers/0/ports/1/hostPort, value: 1}
- {op: remove, path: /spec/template/spec/containers/0/ports/1/hostPort}
- {op: add, path: /spec/template/spec/containers/0/ports/2/hostPort, value: 1}
- {op: remove, path: /spec/template/spec/containers/0/ports/2/hostPort}
- {op: add, path: /spec/template/spec/containers/0/ports/3/hostPort, value: 1}
- {op: remove, path: /spec/template/spec/containers/0/ports/3/hostPort}
- {op: add, path: /spec/template/spec/containers/0/ports/4/hostPort, value: 1}
- {op: remove, path: /spec/template/spec/containers/0/ports/4/hostPort}
