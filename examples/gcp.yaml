cluster_name: lab
provider:
  type: gcp
  project_id: my-project
  availability_zone: us-west1-a
  fallback_zones: [us-west1-b]
max_workers: 4
available_node_types:
  head:
    resources: {CPU: 0}
    node_config: &machine
      machineType: n2-standard-4
      disks:
        - boot: true
          autoDelete: true
          initializeParams:
            diskSizeGb: 50
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64
  spot:
    resources: {CPU: 4}
    node_config:
      <<: *machine
      scheduling: {provisioningModel: SPOT, instanceTerminationAction: DELETE}
head_node_type: head
raylift:
  # Every node gets the same Python, Ray and packages. The versions default to those on your machine.
  environment:
    requirements: []
  autostop: {action: delete, idle_minutes: 30}
