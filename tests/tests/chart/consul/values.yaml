# Which version of the official chart to resemble: v0.34, v0.49 or v2.0.
like: v2.0
app: consul
clients: true
hostNetwork: false
http: true
https: false
gossip: false
mesh: false
