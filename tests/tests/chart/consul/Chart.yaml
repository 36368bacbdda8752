apiVersion: v2
name: consul
description: A stand-in with the labels and ports of the official Consul chart
version: 0.0.0
