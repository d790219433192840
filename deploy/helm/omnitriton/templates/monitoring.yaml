{{- if .Values.podMonitor.enabled }}
{{- range $component, $port := dict "server" "metrics" "gateway" "http" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "omnitriton.name" $ }}-{{ $component }}
  labels: {{ toJson $.Values.podMonitor.labels }}
spec:
  selector:
    matchLabels: {{- include "omnitriton.labels" (list $ $component) | nindent 6 }}
  podMetricsEndpoints:
    - port: {{ $port }}
      {{- if and $.Values.apiKeySecret (eq $component "gateway") }}
      authorization:
        credentials: {name: {{ quote $.Values.apiKeySecret }}, key: key}
      {{- end }}
{{- end }}
{{- end }}
