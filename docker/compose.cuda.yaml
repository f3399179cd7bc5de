# Add after compose.yaml. One worker container takes every GPU, so do not scale it.

x-cuda: &cuda
  build:
    target: cuda

services:
  head: *cuda
  api: *cuda
  worker:
    <<: *cuda
    command: [python, /opt/cas/ray_node.py, "--join=head:6379"]
    # NCCL passes gradients through shared and pinned memory.
    shm_size: 1g
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
