{{- $name := include "omnitriton.name" . }}
{{- $labels := include "omnitriton.labels" (list . "server") }}
{{- $server := .Values.server }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
data:
  deploy.yaml: {{ toYaml .Values.deploy | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-server
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ $server.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $server.startSeconds 600 }}
  strategy:
    rollingUpdate: {{ toJson $server.rollingUpdate }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/deploy: {{ toYaml .Values.deploy | sha256sum | quote }}
    spec:
      {{- include "omnitriton.pod" . | nindent 6 }}
      {{- with $server.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson $server.nodeSelector }}
      tolerations: {{ toJson $server.tolerations }}
      containers:
        - name: server
          {{- include "omnitriton.container" . | nindent 10 }}
          args:
            - omnitriton
            - serve
            {{- range .Values.models }}
            - {{ quote . }}
            {{- end }}
            - --host=0.0.0.0
            - --deploy-config=/etc/omnitriton/deploy.yaml
            - --drain-seconds={{ .Values.drainSeconds }}
          env:
            {{- include "omnitriton.key" . | indent 12 }}
            {{- with $server.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: triton-http, containerPort: 8000}
            - {name: triton-grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # Triton's own health endpoints stay at 200 when a stage dies.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 6
            failureThreshold: {{ div $server.startSeconds 5 | max 1 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 6
          resources: {{ toJson $server.resources }}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
            - {name: cache, mountPath: /cache}
            - {name: voices, mountPath: /data}
            - {name: deploy, mountPath: /etc/omnitriton, readOnly: true}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $server.sharedMemory }}}
        - name: tmp
          emptyDir: {}
        - name: deploy
          configMap: {name: {{ $name }}}
        {{- range $volume, $claim := dict "cache" $server.cacheClaim "voices" (include "omnitriton.voicesClaim" .) }}
        - name: {{ $volume }}
          {{- if $claim }}
          persistentVolumeClaim: {claimName: {{ quote $claim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- end }}
---
# Headless: its name gives the address of every ready server.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-server
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: triton-http, port: 8000}
    - {name: triton-grpc, port: 8001}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-server
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- if and .Values.voices.storageClass (not .Values.voices.claim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "omnitriton.voicesClaim" . }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteMany]
  storageClassName: {{ quote .Values.voices.storageClass }}
  resources:
    requests: {storage: {{ .Values.voices.size }}}
{{- end }}
