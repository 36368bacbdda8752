apiVersion: v2
name: consul
description: Consul agents with the labels and hostPorts of the official chart's clients
version: 0.1.0
