cluster_name: lab
provider:
  type: anyscale
  project: my-project
  # Anyscale's own image. `environment: NAME` takes one of yours.
  python_version: "3.11"
  ray_version: "2.40.0"
  autosuspend_minutes: 30
available_node_types:
  head:
    node_config: {instance_type: m5.2xlarge}
    resources: {CPU: 0}
  worker:
    node_config: {instance_type: m5.4xlarge, use_spot: true}
    min_workers: 1
    max_workers: 4
head_node_type: head
