apiVersion: v2
name: omnitriton
description: Models that hear, see, speak and draw, on Triton Inference Server, behind an OpenAI-compatible gateway
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
