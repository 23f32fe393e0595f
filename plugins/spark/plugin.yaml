name: spark
version: 0.2.0
description: A head beside a Spark driver, and workers as Spark tasks
reach: local
worker_reach: none
launch_keys: [temp_root_dir, collect_log_to_path, global]
fill_key: every_slot
placement_keys: [every_slot]
requests:
  http: ["tree://bridge"]
  process: [spark-submit, sh, ray]
  env: [HOME, PATH, PYTHONUSERBASE, PYSPARK_PYTHON, PYSPARK_DRIVER_PYTHON, RAYLIFT_PYTHON, SPARK_HOME]
defaults:
  idle_timeout_minutes: 1
  # Each node's own `ray` adds its size, options, ports and directory.
  head_start_ray_commands:
    - ray start --head --port="$RAY_GCS_PORT" --dashboard-port="$RAY_DASHBOARD_PORT" --no-monitor
  worker_start_ray_commands:
    - ray start --address="$RAY_HEAD_IP:$RAY_GCS_PORT"
