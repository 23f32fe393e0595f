cluster_name: lab
provider:
  type: kubernetes
  # The context and the namespace are your current ones, unless you name others here.
  image: rayproject/ray:2.61.0
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      limits: {cpu: 2, memory: 8Gi}
  worker:
    resources: {CPU: 4}
    node_config:
      limits: {memory: 16Gi}
    min_workers: 1
    max_workers: 4
head_node_type: head
