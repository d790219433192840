# Your build of Dockerfile.triton.
image: omnitriton:0.1.0
imagePullSecrets: []

# The MODEL arguments of `omnitriton serve`. With none, the cascade.
models: []
# The content of a deploy file.
deploy: {}

# A Secret whose `key` is the gateway's API key. Triton's own ports check no key, so with one a NetworkPolicy closes
# them to all but the gateways and `tritonClients`, which is a list of NetworkPolicy peers.
apiKeySecret: ""
tritonClients: []

# How long a stopping pod may take to finish its open streams.
drainSeconds: 300

server:
  replicas: 1
  # Add the model's download to its start.
  startSeconds: 1800
  resources:
    requests: {cpu: 8, memory: 32Gi}
    limits: {nvidia.com/gpu: 1}
  # It counts as the pod's memory.
  sharedMemory: 8Gi
  # A claim for downloaded models and compiled kernels. Without one, each new pod fetches and compiles its own.
  cacheClaim: ""
  # Such as HF_TOKEN.
  env: []
  # The default needs a spare GPU during an upgrade. With none, swap the two numbers.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # Such as nvidia, where that is not the nodes' default container runtime.
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []

# Cloned voices, which every server has to see. Name a ReadWriteMany claim, or a class that can make one.
# With neither, a voice lives and dies with the pod that cloned it.
voices:
  claim: ""
  storageClass: ""
  size: 1Gi

gateway:
  replicas: 2
  serviceType: ClusterIP
  allowedMediaDomains: []
  # Web pages that may call it, such as https://app.example.com.
  allowedOrigins: []
  maxBodyMb: 128
  resources:
    requests: {cpu: 1, memory: 1Gi}

# It needs omnitriton_waiting_streams in the custom metrics API.
autoscaling:
  enabled: false
  maxReplicas: 4
  waitingStreams: 4
  scaleDownSeconds: 600

# For the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
