name: slurm
version: 0.2.0
description: Nodes as Slurm jobs
reach: ssh
quiet_list_interval_s: 30
requests:
  gateways: [provider.login_host]
  # For Slurm's commands on a login node itself, and on the head.
  process: [bash]
defaults:
  # The start hook gives each node its own directory and its other ports.
  head_start_ray_commands:
    - ray start --head --port="$RAY_GCS_PORT" --dashboard-port="$RAY_DASHBOARD_PORT" --no-monitor
  worker_start_ray_commands:
    - ray start --address="$RAY_HEAD_IP:$RAY_GCS_PORT"
