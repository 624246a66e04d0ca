# docker compose --profile cpu up      or      docker compose --profile gpu up
x-triton: &triton
  build: .
  image: moe-infinity-triton
  command:
    - --model=${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}
    - --no-gateway # it has a service of its own
  environment:
    - HF_TOKEN
    - MOE_API_KEY
  shm_size: 1gb # the Python backend passes tensors through it, and Docker's 64 MB is too little
  init: true
  restart: unless-stopped # moe-serve exits if the engine dies
  stop_grace_period: 30s
  ports:
    - 127.0.0.1:8000:8000
    - 127.0.0.1:8001:8001
    - 127.0.0.1:8002:8002
  volumes:
    - hub:/data/hub
    - store:/data/cache/moe-infinity/stores # the default place; GGUF needs no store
  networks:
    default:
      aliases: [triton]
  healthcheck:
    test: [CMD, curl, --fail, --silent, http://localhost:8000/v2/health/ready]
    interval: 10s
    timeout: 5s
    retries: 3
    start_period: 30m # the first start downloads the model and packs it

services:
  triton-cpu:
    <<: *triton
    profiles: [cpu]

  triton-gpu:
    <<: *triton
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  openai:
    profiles: [cpu, gpu]
    build: .
    image: moe-infinity-triton-gateway
    entrypoint: [python3, -m, moe_server.gateway]
    command: [--url=triton:8001, --host=0.0.0.0, --port=9000, --allowed-host=openai]
    environment:
      - MOE_API_KEY
    restart: unless-stopped
    ports:
      - 127.0.0.1:9000:9000
    healthcheck:
      test: [CMD, curl, --fail, --silent, http://localhost:9000/health]
      interval: 10s
      start_period: 30m

volumes:
  hub:
  store:
