{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "omnitriton.name" . }}-server
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "omnitriton.name" . }}-server}
  minReplicas: {{ .Values.server.replicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: omnitriton_waiting_streams}
        target: {type: AverageValue, averageValue: {{ quote .Values.autoscaling.waitingStreams }}}
  behavior:
    # A fleet that is just large enough has nobody waiting, so it shrinks by one pod at a time.
    scaleDown:
      stabilizationWindowSeconds: {{ .Values.autoscaling.scaleDownSeconds }}
      policies:
        - {type: Pods, value: 1, periodSeconds: {{ min .Values.autoscaling.scaleDownSeconds 1800 | max 1 }}}
{{- end }}
