# docker compose -f deploy/compose.yaml up
# On a GPU: MODEL=Qwen/Qwen3-TTS-12Hz-1.7B-Base docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up
name: omnitriton
services:
  omnitriton:
    image: omnitriton
    build:
      context: ..
      dockerfile: Dockerfile.triton
      args: [TRITON_TAG]
    command: omnitriton serve --host 0.0.0.0 ${MODEL:-}
    environment: [HF_TOKEN, OMNITRITON_API_KEY]
    ports:
      - ${ADDRESS:-127.0.0.1}:8080:8080
      - 127.0.0.1:8000-8002:8000-8002 # Triton's own ports check no key
    volumes: [cache:/cache, voices:/data]
    shm_size: 8gb
    stop_grace_period: 330s # --drain-seconds, and time for Triton to stop
    restart: unless-stopped
volumes:
  cache:
  voices:
