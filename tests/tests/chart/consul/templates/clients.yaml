{{- if .Values.clients }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: consul{{ if ne .Values.like "v0.34" }}-client{{ end }}
  namespace: {{ .Release.Namespace }}
  labels:
    app: {{ .Values.app }}
    chart: consul-helm
    {{- if ne .Values.like "v0.34" }}
    component: client
    {{- end }}
spec:
  selector:
    matchLabels: {app: {{ .Values.app }}, component: client}
  template:
    metadata:
      labels:
        app: {{ .Values.app }}
        chart: consul-helm
        component: client
        hasDNS: "true"
      annotations:
        note: "hostPort: 8500 in a string – ünïcödé before the ports"
    spec:
      hostNetwork: {{ .Values.hostNetwork }}
      volumes:
        - name: gossip-key
          secret: {secretName: gossip-key, defaultMode: 0440}
      containers:
        - name: consul
          image: consul
          command:
            - /bin/sh
            - -ec
            - |
              # hostPort: 8500
              exec consul agent \
                -client=0.0.0.0
          ports:
            {{- if .Values.http }}
            - containerPort: 8500
              hostPort: 8500 # goes: 8500/TCP
              name: http
            {{- end }}
            {{- if .Values.https }}
            - containerPort: 8501
              hostPort: 8501 # goes: 8501/TCP
              name: https
            {{- end }}
            - containerPort: 8502
              hostPort: 8502 # goes: 8502/TCP
              name: grpc
            {{- range list "TCP" "UDP" }}
            - containerPort: 8301
              {{- if $.Values.gossip }}
              hostPort: 8301 # goes: 8301/{{ . }}
              {{- end }}
              protocol: {{ quote . }}
              name: serflan-{{ lower . }}
            {{- end }}
            - {containerPort: 8600, name: dns-tcp, protocol: TCP}
            - {containerPort: 8600, name: dns-udp, protocol: UDP}
{{- end }}
