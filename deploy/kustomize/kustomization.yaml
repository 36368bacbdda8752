apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: strip-host-ports.yaml
    target:
      kind: DaemonSet
      # Not component=client, which the DaemonSet of chart 0.34 lacks. The chart's other DaemonSet is the CNI's.
      labelSelector: app=consul,component notin (cni)
