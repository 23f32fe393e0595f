name: onprem
version: 0.2.0
description: Nodes on SSH hosts that you already have
aliases: [local]
reach: ssh
placement_keys: [hosts]
requests:
  ssh:
    - provider.head_ip
    - provider.external_head_ip
    - provider.worker_ips
    - available_node_types.*.node_config.hosts
  http: ["http://${config:provider.coordinator_address}"]
defaults:
  head_start_ray_commands:
    - ray stop
    - ulimit -c unlimited; ray start --head --port=6379 --no-monitor
  worker_start_ray_commands:
    - ray stop
    - ray start --address="$RAY_HEAD_IP:6379"
