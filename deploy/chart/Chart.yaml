apiVersion: v2
name: consul-redirect
description: Delivers traffic for a node's IP to that node's Consul agent pod, with eBPF in place of hostPort
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.21.0-0"
keywords: [consul, ebpf, hostport]
