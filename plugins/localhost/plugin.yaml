name: localhost
version: 0.1.0
description: Nodes as supervised processes on this computer
reach: local
launch_keys: [ray_version, dashboard_port]
requests:
  process: [ray, python3]
  env: [HOME, PATH, PYTHONPATH, PYTHONUSERBASE, RAYLIFT_PYTHON]
defaults:
  # The start hook gives each node its own directories and ports.
  head_start_ray_commands:
    - ray start --head --port="$RAY_GCS_PORT" --dashboard-port="$RAY_DASHBOARD_PORT" --no-monitor
  worker_start_ray_commands:
    - ray start --address="$RAY_HEAD_IP:$RAY_GCS_PORT" --include-log-monitor=false
