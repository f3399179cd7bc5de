# PostgreSQL, the service, a Ray head and its workers. docs/clusters.md lists the variables.
name: cas

x-ray-environment: &ray-environment
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a random secret}

x-ray-node: &ray-node
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: cpu
    args:
      TORCH_INDEX: ${TORCH_INDEX:-}
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  shm_size: 256m
  environment: *ray-environment
  volumes:
    - home:/var/lib/cas
  healthcheck:
    test: [CMD, python, -c, "import socket; socket.create_connection((socket.gethostname(), 6379), 3)"]
    interval: 10s
    start_period: 60s

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: cas
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a random secret}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=cas]
      interval: 10s
      start_period: 30s

  head:
    <<: *ray-node
    command: [python, /opt/cas/ray_node.py, --cpus=0, --gpus=0]

  worker:
    <<: *ray-node
    command: [python, /opt/cas/ray_node.py, "--join=head:6379", "--cpus=${CAS_WORKER_CPUS:-2}"]
    depends_on:
      head: {condition: service_healthy}

  # A search's driver must run beside a Ray node, so the service has one that takes no trials.
  api:
    <<: *ray-node
    command: >-
      python /opt/cas/ray_node.py --join=head:6379 --cpus=0 --gpus=0
      cas serve --host=0.0.0.0 --port=8000 --data-root=/data --ray-address=head:6379
      --max-searches=1
    environment:
      <<: *ray-environment
      CAS_TOKEN: ${CAS_TOKEN:?set it to a random secret}
      CAS_STORAGE: postgresql://cas@postgres/cas
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a random secret}
      CAS_DATA_DIR: /data
    ports:
      - 127.0.0.1:${CAS_PORT:-8000}:8000
    volumes:
      - home:/var/lib/cas
      - ${CAS_TEXT:-text}:/data:ro
    depends_on:
      postgres: {condition: service_healthy}
      head: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health', timeout=3)"]
      interval: 10s
      start_period: 60s

volumes:
  database:
  home:
  text:
