name: cloud
version: 0.1.0
description: Virtual machines from an API with OAuth2
reach: ssh
billed: true
# The longest time for which a new machine can be missing from the API's list.
list_lag_ms: 500
requests:
  # A token endpoint on another host goes here and in `hosts` too.
  http: ["${config:provider.url}"]
  credentials:
    api:
      kind: oauth2
      hosts: ["${config:provider.url}"]
      token_url: "${config:provider.url}/oauth/token"
      scopes: [vms]
      config: provider.login
defaults:
  head_start_ray_commands:
    - ray start --head --port=6379
  worker_start_ray_commands:
    - ray start --address="$RAY_HEAD_IP:6379"
