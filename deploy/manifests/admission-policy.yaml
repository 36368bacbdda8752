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
