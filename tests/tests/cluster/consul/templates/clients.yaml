apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: consul-client
  labels: {app: consul, component: client}
spec:
  selector:
    matchLabels: {app: consul, component: client}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 100%}
  template:
    metadata:
      labels: {app: consul, component: client, chart: consul-helm, release: {{ .Release.Name }}}
    spec:
      containers:
        - name: consul
          image: {{ .Values.image }}
          command: [/consul, agent, -dev, -log-level=warn]
          args:
            - -node=$(NODE)
            - -bind=$(POD_IP)
            - -client=0.0.0.0
            - -hcl=disable_update_check=true
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - containerPort: 8500
              hostPort: 8500
              name: http
            - containerPort: 8502
              hostPort: 8502
              name: grpc
            - {containerPort: 8600, name: dns-udp, protocol: UDP}
          readinessProbe:
            httpGet: {port: http, path: /v1/status/leader}
            periodSeconds: 1
            timeoutSeconds: 10
          volumeMounts:
            - {name: binary, mountPath: /consul, readOnly: true}
      volumes:
        - name: binary
          hostPath: {path: {{ quote .Values.binary }}, type: File}
