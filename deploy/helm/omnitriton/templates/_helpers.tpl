{{- define "omnitriton.name" -}}
{{ ternary .Release.Name (printf "%s-omnitriton" .Release.Name) (contains "omnitriton" .Release.Name) | trunc 55 | trimSuffix "-" }}
{{- end }}

{{/* It takes a list of the root and a component. */}}
{{- define "omnitriton.labels" -}}
app.kubernetes.io/name: omnitriton
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "omnitriton.voicesClaim" -}}
{{ .Values.voices.claim | default (ternary "" (printf "%s-voices" (include "omnitriton.name" .)) (empty .Values.voices.storageClass)) }}
{{- end }}

{{- define "omnitriton.pod" -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
automountServiceAccountToken: false
# A Service named omnitriton would set OMNITRITON_ variables.
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add .Values.drainSeconds 30 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "omnitriton.container" -}}
image: {{ .Values.image | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
# `serve` restarts a Triton that fails, so /health is no reason to kill a pod.
livenessProbe:
  tcpSocket: {port: http}
  failureThreshold: 6
# Routing lags behind a pod's deletion.
lifecycle:
  preStop:
    exec: {command: [sleep, "5"]}
{{- end }}

{{- define "omnitriton.key" -}}
{{- with .Values.apiKeySecret }}
- name: OMNITRITON_API_KEY
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: key}
{{- end }}
{{- end }}
