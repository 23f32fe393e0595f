name: gcp
version: 0.2.0
description: Virtual machines and TPU slices on Google Cloud
reach: ssh
billed: true
# An insert whose sender was killed may still be on its way.
list_lag_ms: 1000
requests:
  http: &google
    - https://compute.googleapis.com
    - https://tpu.googleapis.com
    - https://iam.googleapis.com
    - https://cloudresourcemanager.googleapis.com
    - https://cloudbilling.googleapis.com
    - https://oslogin.googleapis.com
    - https://tunnel.cloudproxy.app
    - ${config:provider.endpoints.oslogin}
    - ${config:provider.endpoints.iap_tunnel}
    - ${config:provider.endpoints.cloudbilling}
    - ${config:provider.endpoints.compute}
    - ${config:provider.endpoints.tpu}
    - ${config:provider.endpoints.iam}
    - ${config:provider.endpoints.cloudresourcemanager}
  credentials:
    google: {kind: google, hosts: *google, prefix: "Bearer ", config: provider.gcp_credentials}
  env: [RAY_TRIM_AUTOSCALER_SSH_KEYS, GOOGLE_CLOUD_PROJECT]
# Files written for Ray count on these limits, node types and ports. An edit here would replace live
# machines, so `src/images.rs` exchanges the retired image when it creates one.
defaults:
  max_workers: 2
  auth: {ssh_user: ubuntu}
  head_node_type: ray_head_default
  available_node_types:
    ray_head_default:
      resources: {CPU: 2}
      node_config:
        machineType: n1-standard-2
        disks: &disks
          - {boot: true, autoDelete: true, type: PERSISTENT, initializeParams: {
              diskSizeGb: 50, sourceImage: projects/deeplearning-platform-release/global/images/family/common-cpu}}
    ray_worker_small:
      resources: {CPU: 2}
      node_config: {machineType: n1-standard-2, disks: *disks, scheduling: [{preemptible: true}]}
  setup_commands:
    - '[ ! -d /opt/conda/bin ] || grep -qs /opt/conda/bin ~/.bashrc || echo ''PATH=/opt/conda/bin:$PATH'' >>~/.bashrc'
    - command -v ray || pip install 'ray[default]==2.61.0'
  head_setup_commands:
    - ray --version || true
  head_start_ray_commands:
    - ray stop
    - ulimit -n 65536; ray start --head --port=6379 --object-manager-port=8076 --no-monitor
  worker_start_ray_commands:
    - ray stop
    - ulimit -n 65536; ray start --address="$RAY_HEAD_IP:6379" --object-manager-port=8076
