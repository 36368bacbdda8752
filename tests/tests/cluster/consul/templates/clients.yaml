{{- $tls := .Values.global.tls -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: consul-client
  namespace: {{ .Release.Namespace }}
  labels: {app: consul, chart: consul-helm, component: client}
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
          command: [/bin/consul, agent, -log-level=warn]
          args:
            - -node=$(NODE)
            - -bind=$(POD_IP)
            - -client=0.0.0.0
            - -hcl=disable_update_check=true
            # Tells a caller who answered.
            - -hcl=http_config { response_headers { Pod = "$(POD_IP)" } }
            {{- if .Values.client.exposeGossipPorts }}
            - -advertise=$(HOST_IP)
            {{- end }}
            {{- if $tls.enabled }}
            - -hcl=ports { https = 8501 }
            - -hcl=cert_file = "/tls/tls.crt"
            - -hcl=key_file = "/tls/tls.key"
            {{- end }}
            {{- if .Values.config }}
            - -config-file=/config/client.json
            {{- else }}
            - -dev
            {{- end }}
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          ports:
            {{- if not (and $tls.enabled $tls.httpsOnly) }}
            - containerPort: 8500
              hostPort: 8500
              name: http
            {{- end }}
            {{- if or .Values.config $tls.enabled }}
            - containerPort: 8501
              hostPort: 8501
              name: https
            {{- end }}
            - containerPort: 8502
              hostPort: 8502
              name: grpc
            {{- range list "TCP" "UDP" }}
            - containerPort: 8301
              {{- if $.Values.client.exposeGossipPorts }}
              hostPort: 8301
              {{- end }}
              protocol: {{ . }}
              name: serflan-{{ lower . }}
            {{- end }}
            - {containerPort: 8600, name: dns-udp, protocol: UDP}
          readinessProbe:
            httpGet: {port: 8500, path: /v1/status/leader}
            periodSeconds: 1
            timeoutSeconds: 10
          volumeMounts:
            {{- if .Values.binary }}
            - {name: binary, mountPath: /bin/consul, readOnly: true}
            {{- end }}
            {{- if $tls.enabled }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if .Values.config }}
            - {name: config, mountPath: /config, readOnly: true}
            - {name: data, mountPath: /data}
            {{- end }}
      volumes:
        {{- with .Values.binary }}
        - name: binary
          hostPath: {path: {{ quote . }}, type: File}
        {{- end }}
        {{- if $tls.enabled }}
        - name: tls
          secret: {secretName: consul-tls}
        {{- end }}
        {{- with .Values.config }}
        - name: config
          hostPath: {path: {{ quote . }}, type: Directory}
        - name: data
          hostPath: {path: /var/lib/consul, type: DirectoryOrCreate}
        {{- end }}
