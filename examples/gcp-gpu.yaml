# A new project has no GPU quota. `raylift doctor` on this file prints the commands that ask for it.
cluster_name: gpus
provider:
  type: gcp
  project_id: my-project
  availability_zone: us-central1-a
  fallback_zones: [us-central1-b, us-central1-c]
  # Workers may then read and write the project's buckets, and change nothing else.
  worker_service_account: true
max_workers: 2
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-4
      disks:
        - boot: true
          initializeParams:
            diskSizeGb: 100
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64
  l4:
    resources: {CPU: 8, GPU: 1}
    node_config:
      # This machine type comes with one NVIDIA L4, and the image with its driver.
      machineType: g2-standard-8
      disks:
        - boot: true
          initializeParams:
            diskSizeGb: 100
            diskType: zones/us-central1-a/diskTypes/pd-balanced
            sourceImage: projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accelerator-2404-amd64-with-nvidia-580
head_node_type: head
raylift:
  environment:
    requirements: [torch]
  autostop: {action: delete, idle_minutes: 30}
