cluster_name: lab
provider:
  type: aws
  region: us-west-2
  # `down` terminates the instances. With `true` it only stops them, and their disks are still billed.
  cache_stopped_nodes: false
max_workers: 2
available_node_types:
  # With no `ImageId`, each type gets a current Ubuntu, with NVIDIA's drivers where it has a GPU.
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.large
  gpu:
    node_config:
      InstanceType: g4dn.xlarge
      # InstanceMarketOptions: {MarketType: spot}
head_node_type: head
raylift:
  # Every node gets the same Python, Ray and packages. The versions default to those on your machine.
  environment:
    requirements: []
  autostop: {action: delete, idle_minutes: 30}
