cluster_name: trial
provider:
  type: cloud
  url: ${env:SERVICE_URL}
  # The controller on the head gets only a credential that the file gives.
  login:
    client_id: raylift
    client_secret: ${secret:SERVICE_SECRET}
auth:
  ssh_user: ${env:SSH_USER}
  ssh_private_key: ${env:SSH_KEY}
available_node_types:
  head: {resources: {CPU: 0}, max_workers: 0}
  worker: {resources: {CPU: 1}, min_workers: 0, max_workers: 2}
head_node_type: head
