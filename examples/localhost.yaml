# A head and two workers, as processes on this computer.
cluster_name: demo
provider:
  type: localhost
available_node_types:
  head:
    resources: {CPU: 1}
  worker:
    resources: {CPU: 1}
    min_workers: 2
    max_workers: 4
head_node_type: head
