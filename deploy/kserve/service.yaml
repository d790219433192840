apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: speech
  annotations:
    # A plain Deployment. Knative refuses the grace period that draining needs, and cuts long streams.
    serving.kserve.io/deploymentMode: RawDeployment
spec:
  predictor:
    terminationGracePeriodSeconds: 330
    model:
      modelFormat: {name: omnitriton}
      storageUri: hf://Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice
