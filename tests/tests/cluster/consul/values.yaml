# These have the official chart's meaning. With TLS, the Secret consul-tls must have the certificates.
global:
  tls: {enabled: false, httpsOnly: true}
client:
  exposeGossipPorts: false

image: localhost/consul:lab
# Where the nodes have Consul's binary, for an image that lacks it. Pod Security forbids this and `config`.
binary: ""
# A directory on the nodes with client.json. Without one, each agent is a cluster in development mode.
config: ""
