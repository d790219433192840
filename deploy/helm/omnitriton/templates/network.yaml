{{- if .Values.apiKeySecret }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "omnitriton.name" . }}-server
spec:
  podSelector:
    matchLabels: {{- include "omnitriton.labels" (list . "server") | nindent 6 }}
  ingress:
    - ports: [{port: 8080}, {port: 8002}]
    - ports: [{port: 8000}, {port: 8001}]
      from:
        - podSelector:
            matchLabels: {{- include "omnitriton.labels" (list . "gateway") | nindent 14 }}
        {{- with .Values.tritonClients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
