# Generated from deploy/chart by deploy/manifests/generate. Replace REGISTRY; see docs/install.md.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: consul-redirect-own-lease
  labels:
    app.kubernetes.io/name: consul-redirect
    app.kubernetes.io/instance: "consul-redirect"
    app.kubernetes.io/version: "0.3.0"
spec:
  failurePolicy: Fail
  matchConditions:
    - name: loader
      expression: request.userInfo.username == 'system:serviceaccount:consul-redirect:consul-redirect'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
  matchConstraints:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: "consul-redirect"
    resourceRules:
      - apiGroups: [coordination.k8s.io]
        apiVersions: [v1]
        resources: [leases]
        operations: [CREATE, UPDATE]
  validations:
    - message: a loader may write only the Lease of its own node
      expression: >-
        object.metadata.name == 'consul-redirect-' + variables.node
        && object.spec.?holderIdentity.orValue('') == variables.node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: consul-redirect-own-lease
  labels:
    app.kubernetes.io/name: consul-redirect
    app.kubernetes.io/instance: "consul-redirect"
    app.kubernetes.io/version: "0.3.0"
spec:
  policyName: consul-redirect-own-lease
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: consul-redirect-agents
  labels:
    app.kubernetes.io/name: consul-redirect
    app.kubernetes.io/instance: "consul-redirect"
    app.kubernetes.io/version: "0.3.0"
spec:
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
        request.namespace in ["consul"]
        || object.spec.template.?metadata.?annotations[?'consul-redirect/host-ports'].hasValue()
  variables:
    - name: labels
      expression: object.spec.template.?metadata.?labels.orValue({})
    - name: record
      expression: >-
        object.spec.template.?metadata.?annotations[?'consul-redirect/host-ports'].orValue('').split(',').filter(port, port != '')
    - name: rule0
      expression: >-
        {"home": dyn("consul"),
        "selects": dyn("app" in variables.labels && variables.labels["app"] in ["consul"] && "component" in variables.labels && variables.labels["component"] in ["client"]),
        "ports": dyn({"8500/TCP":"8500","8501/TCP":"8501","8502/TCP":"8502"}), "addresses": dyn(["node"]),
        "enforces": dyn(true), "strips": dyn(true)}
    - name: rules
      expression: >-
        [variables.rule0].filter(rule, rule.home == request.namespace)
    # The hostPorts that its pods would have.
    - name: kept
      expression: >-
        (object.spec.template.spec.containers + object.spec.template.spec.?initContainers.orValue([]))
        .map(container, container.?ports.orValue([]).filter(port, has(port.hostPort))
        .map(port, string(port.hostPort) + (port.hostPort == port.containerPort ? '' : ':' + string(port.containerPort)) + '/' + port.protocol).join(','))
        .join(',').split(',').filter(port, port != '')
    - name: unserved
      expression: >-
        variables.record.filter(port, !variables.rules.exists(rule,
        rule.selects && rule.enforces && port.find('^[0-9]*') + port.find('/.*') in rule.ports))
    # One that was stripped, or has a rule's port, is missed by the selectors, unless it is another release's.
    - name: isAgent
      expression: >-
        variables.rules.exists(rule, rule.selects)
        || (namespaceObject.metadata.?labels[?'consul-redirect/release'].orValue("consul-redirect") == "consul-redirect"
        && (variables.record.size() > 0
        || variables.kept.exists(port, variables.rules.exists(rule, port.find('^[0-9]*') + port.find('/.*') in rule.ports))))
  validations:
    - expression: >-
        !variables.isAgent || variables.kept.size() == 0
        || !(namespaceObject.metadata.?labels[?'pod-security.kubernetes.io/enforce'].orValue('') in ['baseline', 'restricted'])
      reason: Forbidden
      messageExpression: >-
        'Pod Security would reject the pods of DaemonSet ' + request.namespace + '/' + object.metadata.name + ', as nothing strips their hostPort '
        + variables.kept.join(', ') + '.
        Repeat the command with the post-renderer strip-host-ports.
        To go back to hostPort, first label the namespace pod-security.kubernetes.io/enforce=privileged'
    - expression: "!variables.isAgent || variables.unserved.size() == 0"
      reason: Forbidden
      messageExpression: >-
        'DaemonSet ' + request.namespace + '/' + object.metadata.name + ' is stripped of hostPort ' + variables.unserved.join(', ') + ', which no rule would serve.
        First add that to a rule that selects its pods and does not observe, in release consul-redirect in namespace consul-redirect.
        If another release serves it, label the namespace consul-redirect/release with the name of that one'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: consul-redirect-namespace
  labels:
    app.kubernetes.io/name: consul-redirect
    app.kubernetes.io/instance: "consul-redirect"
    app.kubernetes.io/version: "0.3.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [namespaces]
        resourceNames: ["consul-redirect"]
        operations: [DELETE]
  validations:
    - expression: "false"
      reason: Forbidden
      message: >-
        this namespace has the loaders that lead calls to the agents in
        consul. Without them, no new agent would be
        reached. First run `helm uninstall consul-redirect -n consul-redirect`, or remove what you applied
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: consul-redirect-agents
  labels:
    app.kubernetes.io/name: consul-redirect
    app.kubernetes.io/instance: "consul-redirect"
    app.kubernetes.io/version: "0.3.0"
spec:
  policyName: consul-redirect-agents
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: consul-redirect-namespace
  labels:
    app.kubernetes.io/name: consul-redirect
    app.kubernetes.io/instance: "consul-redirect"
    app.kubernetes.io/version: "0.3.0"
spec:
  policyName: consul-redirect-namespace
  validationActions: [Deny]
