# A head and two workers, on hosts that you can reach with SSH.
cluster_name: rack
provider:
  type: onprem
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: ubuntu
  # Without this, ssh uses your agent and ~/.ssh/config.
  # ssh_private_key: ~/.ssh/id_ed25519
setup_commands:
  - test -x ~/ray/bin/python || python3 -m venv ~/ray
  - ~/ray/bin/pip install --quiet 'ray[default]==2.61.0'
  - grep -qs ray/bin ~/.bashrc || echo 'export PATH=~/ray/bin:$PATH' >> ~/.bashrc
