# A head and two workers, on hosts that you can reach with SSH. They need neither Python nor Ray.
cluster_name: rack
provider:
  type: onprem
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: ubuntu
  # Without this, ssh uses your agent and ~/.ssh/config.
  # ssh_private_key: ~/.ssh/id_ed25519

# The second worker joins when there is work for it, and leaves when it has been idle.
min_workers: 1
max_workers: 2
idle_timeout_minutes: 5

raylift:
  # Every node gets the same Python, Ray and packages. The versions default to those on your machine.
  environment:
    requirements: []
  # Give the hosts back after two hours without work.
  autostop: {action: delete, idle_minutes: 120}
