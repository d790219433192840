# KServe routes to one port, which is the gateway's here. Set `image` to your build of Dockerfile.triton.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: omnitriton
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8002"
  supportedModelFormats:
    - {name: omnitriton, version: "1", autoSelect: true, priority: 1}
  containers:
    - name: kserve-container
      image: omnitriton:0.1.0
      args: [omnitriton, serve, /mnt/models, --host, 0.0.0.0, --served-model-name, "{{.Name}}"]
      ports:
        - {containerPort: 8080, protocol: TCP}
      startupProbe:
        httpGet: {path: /health, port: 8080}
        periodSeconds: 5
        timeoutSeconds: 6
        failureThreshold: 360
      readinessProbe:
        httpGet: {path: /health, port: 8080}
        periodSeconds: 5
        timeoutSeconds: 6
      resources:
        requests: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
        limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "1"}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: 8Gi}
