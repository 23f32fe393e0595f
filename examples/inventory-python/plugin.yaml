name: inventory
version: 0.1.0
description: SSH hosts that a lease service lends
reach: ssh
requests:
  # With one address for everyone, write it here in place of the reference.
  http: ["${config:provider.url}"]
  credentials:
    api:
      hosts: ["${config:provider.url}"]
      prefix: "Bearer "
      config: provider.token
defaults:
  head_start_ray_commands:
    - ray start --head --port=6379
  worker_start_ray_commands:
    - ray start --address="$RAY_HEAD_IP:6379"
