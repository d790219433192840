{{- $name := include "omnitriton.name" . }}
{{- $labels := include "omnitriton.labels" (list . "gateway") }}
{{- $gateway := .Values.gateway }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-gateway
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $gateway.replicas }}
  progressDeadlineSeconds: {{ add .Values.server.startSeconds 600 }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "omnitriton.pod" . | nindent 6 }}
      containers:
        - name: gateway
          {{- include "omnitriton.container" . | nindent 10 }}
          args:
            - omnitriton
            - gateway
            - --host=0.0.0.0
            - --url=dns+{{ $name }}-server.{{ .Release.Namespace }}.svc:8001
            - --drain-seconds={{ .Values.drainSeconds }}
            - --max-body-mb={{ $gateway.maxBodyMb }}
            {{- range $gateway.allowedMediaDomains }}
            - {{ print "--allowed-media-domain=" . | quote }}
            {{- end }}
            {{- range $gateway.allowedOrigins }}
            - {{ print "--allowed-origin=" . | quote }}
            {{- end }}
          env:
            # The image asks for every GPU of its node.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- include "omnitriton.key" . | indent 12 }}
          ports:
            - {name: http, containerPort: 8080}
          # Not /health: with no server up, clients should get the gateway's 503, not a refused connection.
          readinessProbe:
            httpGet: {path: /, port: http}
            periodSeconds: 5
          resources: {{ toJson $gateway.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  type: {{ $gateway.serviceType }}
  # A video job or a stored response lives in the gateway that took it.
  sessionAffinity: ClientIP
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 8080}
