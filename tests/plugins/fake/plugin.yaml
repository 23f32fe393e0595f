name: fake
version: 1.0.0
reach: none
list_lag_ms: 150
requests:
  http: ["${config:provider.url}", "${config:provider.gcs}"]
  credentials:
    api: {hosts: ["${config:provider.url}"], prefix: "Bearer ", config: provider.token, env: FAKE_TOKEN}
defaults:
  head_start_ray_commands: [ray start --head]
  worker_start_ray_commands: ["ray start --address=$RAY_HEAD_IP:6379"]
